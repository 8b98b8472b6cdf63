"""Pure functions on one device's arrays: no Flax and no collectives."""

from k3train.ops.kda.public import chunk_kda

__all__ = ["chunk_kda"]
