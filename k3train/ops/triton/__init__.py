"""Triton kernels for NVIDIA GPUs. Importing this package needs the `triton` extra."""

import importlib.util

from k3train.errors import InputError

if importlib.util.find_spec("triton") is None:
    raise InputError("the Triton kernels need Linux and the `triton` extra: pip install 'k3train[triton]'")
