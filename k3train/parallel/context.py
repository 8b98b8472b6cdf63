"""Context parallelism: rank i of the `context` axis holds the i-th contiguous piece of every row."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from k3train.config.execution import MeshConfig
from k3train.ops.matmul import einsum


def halo(x_BT: Array, width: int, mesh: MeshConfig) -> Array:
    """The `width` tokens that precede `x` in the row, which are zeros on the first rank."""
    if mesh.context == 1 or width == 0:
        return jnp.zeros((len(x_BT), width, *x_BT.shape[2:]), x_BT.dtype)
    return jax.lax.ppermute(
        x_BT[:, -width:], "context", [(rank, rank + 1) for rank in range(mesh.context - 1)]
    )


def with_halo(x_BT: Array, width: int, mesh: MeshConfig) -> Array:
    return jnp.concatenate([halo(x_BT, width, mesh), x_BT], axis=1)


def ahead(x_BT: Array, mesh: MeshConfig) -> Array:
    """Each token's successor in the row; zero for the row's last."""
    back = [(rank + 1, rank) for rank in range(mesh.context - 1)]
    edge = jax.lax.ppermute(x_BT[:, :1], "context", back) if back else jnp.zeros_like(x_BT[:, :1])
    return jnp.concatenate([x_BT[:, 1:], edge], axis=1)


def whole_row(x_BT: Array, mesh: MeshConfig) -> Array:
    return jax.lax.all_gather(x_BT, "context", axis=1, tiled=True) if mesh.context > 1 else x_BT


def first_position(length: int, mesh: MeshConfig) -> Array | int:
    """Where this rank's `length` tokens start in the row."""
    return jax.lax.axis_index("context") * length if mesh.context > 1 else 0


def mirrored(x_BT: Array, mesh: MeshConfig) -> Array:
    """`x` with its second half traded for that of the rank as far from the other end. It undoes itself.

    The tokens that each rank then has see, in all, equally much of the row.
    """
    first, second = jnp.split(x_BT, [x_BT.shape[1] // 2], axis=1)
    pairs = [(rank, mesh.context - 1 - rank) for rank in range(mesh.context)]
    return jnp.concatenate([first, jax.lax.ppermute(second, "context", pairs)], axis=1)


def mirrored_positions(length: int, mesh: MeshConfig) -> Array:
    """Where the two halves of what is `mirrored` start in the row."""
    first = first_position(length, mesh)
    return jnp.stack([first, (mesh.context - 1) * length - first + length // 2])


def incoming_state(m_BHKK: Array, z_BHKV: Array) -> Array:
    """The KDA state that reaches this rank, given each rank's `S_out = M S_in + Z`.

    The one all-gather takes two states from each rank, whatever the length of the row.
    """
    key_size = m_BHKK.shape[-1]

    def compose(earlier: Array, later: Array) -> Array:
        product = einsum("...ij,...jk->...ik", later[..., :key_size], earlier)
        return product.at[..., key_size:].add(later[..., key_size:])

    def one_head(summaries_RKW: Array) -> Array:
        outgoing = jax.lax.associative_scan(compose, summaries_RKW[:-1])[..., key_size:]
        return jnp.where(rank > 0, outgoing[jnp.maximum(rank - 1, 0)], 0)

    rank, summary = jax.lax.axis_index("context"), jnp.concatenate([m_BHKK, z_BHKV], axis=-1)
    summaries = jax.lax.all_gather(summary.reshape(-1, *summary.shape[2:]), "context", axis=1)
    # A few heads at a time: with many ranks, the scan's temporaries are several times what was gathered.
    states = jax.lax.map(jax.checkpoint(one_head), summaries, batch_size=math.gcd(len(summaries), 8))
    return states.reshape(z_BHKV.shape)
