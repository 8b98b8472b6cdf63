"""Writing a Triton kernel that is right, and fast. `gpu_kernels:LEVEL` takes one of its three levels."""

from k3train.agents.families import gpu_kernels, kernels

WORLD, problems, MAX_TURNS = gpu_kernels.GpuKernel, gpu_kernels.problems, kernels.MAX_TURNS
