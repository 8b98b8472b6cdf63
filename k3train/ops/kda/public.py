"""KDA for users' own code: it checks its arguments, takes segment ids, and resolves `auto` by itself."""

import jax
import jax.numpy as jnp
from jax import Array

from k3train.errors import InputError
from k3train.ops.auto import choose
from k3train.ops.backends import why_not
from k3train.ops.kda.api import BACKENDS, Operands, kda
from k3train.ops.kda.trial import Kda

_IMPLS = ("auto", *BACKENDS, "pallas_interpret")


def chunk_kda(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    *,
    initial_state: Array | None = None,
    segment_ids: Array | None = None,
    impl: str = "auto",
) -> tuple[Array, Array]:
    """Kimi Delta Attention. Returns the output `[B, T, H, V]` and the float32 final state `[B, H, K, V]`.

    Args:
        q, k: `[B, T, H, K]`, already L2-normalised. The op applies the scale `K ** -0.5`.
        v: `[B, T, H, V]`. Its type is that of the output and of the matmuls.
        g: `[B, T, H, K]`, the log-decay, from -5 to 0. Lower values overflow the chunked form.
        beta: `[B, T, H]`.
        initial_state: `[B, H, K, V]`, what each row's first document starts from.
        segment_ids: `[B, T]`. The state restarts where the id changes. Id 0 is padding, which leaves
            the state alone and has output 0.
        impl: `xla`, `reference` (the per-token recurrence), `triton`, `pallas` or `pallas_interpret`. On an
            accelerator, `auto` tries its kernel against `xla` once for each shape, and keeps the faster.

    Only reverse-mode gradients are defined. Rows or heads sharded over explicit mesh axes need `shard_map`.
    A kernel needs it for any sharded input, with `check_vma=False`, and has no `vmap`.
    """
    if impl not in _IMPLS:
        raise ValueError(f"impl must be one of {', '.join(_IMPLS)}, got {impl!r}")
    q, k, v = jnp.asarray(q), jnp.asarray(k), jnp.asarray(v)
    for name, x in {"q": q, "k": k, "v": v}.items():
        if x.dtype not in (jnp.float32, jnp.bfloat16):  # A tile's decay factors overflow float16.
            raise ValueError(f"{name} must be float32 or bfloat16, got {x.dtype}")
    if q.ndim != 4 or q.shape[1] == 0:
        raise ValueError(f"q must have shape [B, T, H, K] with T > 0, got {q.shape}")
    rows, length, heads, key_size = q.shape
    state_shape = (rows, heads, key_size, v.shape[-1])
    for name, array, shape in (
        ("k", k, q.shape),
        ("v", v, (rows, length, heads, v.shape[-1])),
        ("g", g, q.shape),
        ("beta", beta, q.shape[:3]),
        ("initial_state", initial_state, state_shape),
        ("segment_ids", segment_ids, q.shape[:2]),
    ):
        if array is not None and jnp.shape(array) != shape:
            raise ValueError(f"{name} must have shape {shape} to go with q {q.shape}, got {jnp.shape(array)}")

    device = jax.local_devices()[0]
    # A CPU host may be compiling for an accelerator, so there the backend speaks for itself when lowered.
    if device.platform != "cpu" and (problem := why_not(impl, device.platform, v.dtype.name)):
        raise InputError(f"impl {impl} {problem}")
    if impl == "auto" and jax.process_count() == 1:  # Else hosts could end up with different programs.
        impl = choose(Kda(rows, length, heads, key_size, v.shape[-1]), v.dtype.name, device)

    g, beta = jnp.asarray(g, jnp.float32), jnp.asarray(beta, jnp.float32)
    state = jnp.zeros_like(g, shape=state_shape) if initial_state is None else jnp.asarray(initial_state)
    starts = jnp.zeros((rows, length), bool)
    if segment_ids is not None:
        ids = jnp.asarray(segment_ids)
        latest = jax.lax.cummax(jnp.where(ids != 0, jnp.arange(length), 0), axis=1)
        before = jnp.take_along_axis(ids, latest, axis=1)[:, :-1]
        starts = starts.at[:, 1:].set((ids[:, 1:] != before) & (ids[:, 1:] != 0) & (before != 0))
        real = (ids != 0)[..., None]
        q, k, v, g = (jnp.where(real[..., None], x, 0) for x in (q, k, v, g))
        beta = jnp.where(real, beta, 0)
    return kda(Operands(q, k, v, g, beta, starts), state.astype(jnp.float32), impl=impl)
