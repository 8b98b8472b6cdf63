# The environment's tools as they are, and nothing else.
modules: []
