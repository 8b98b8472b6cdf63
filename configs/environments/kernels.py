"""Writing a kernel that is right, and fast. `kernels:LEVEL` takes one of its three levels."""

from k3train.agents.families import kernels

WORLD, problems, MAX_TURNS = kernels.Kernel, kernels.problems, kernels.MAX_TURNS
