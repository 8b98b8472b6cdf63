"""How a model runs: the layer loop, recomputation, offloading, pipeline stages and the mesh."""
