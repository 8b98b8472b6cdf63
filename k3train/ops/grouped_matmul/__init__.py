"""The experts' matmul."""
