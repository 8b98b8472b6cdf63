"""The reference vectors, and the measure of error that goes with them."""

import functools
import pathlib

import numpy as np
from safetensors.numpy import load_file

REFERENCE = pathlib.Path(__file__).parent / "reference"


@functools.cache
def _load(name):
    return load_file(REFERENCE / name)


def vectors(prefix="", file="ops.safetensors"):
    return {key.removeprefix(prefix): value for key, value in _load(file).items() if key.startswith(prefix)}


def error(got, want):
    """`max|got - want| / max|want|`; where `want` is all zeros, only an exact match is small."""
    got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
    assert got.shape == want.shape
    return np.abs(got - want).max(initial=0) / np.abs(want).max(initial=1e-300)
