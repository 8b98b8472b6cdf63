"""The mesh, the specs of parameters, and statistics."""
