"""Takes each token to its experts and brings the results back, on one device or across the `expert` axis."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from k3train.config.execution import MeshConfig
from k3train.core.mesh import near_sizes
from k3train.ops import mx
from k3train.ops.buffers import ALWAYS_SAVED, saved_as
from k3train.ops.grouped_matmul.network import run_network
from k3train.ops.grouped_matmul.tile_loop import run_on_cpu
from k3train.ops.grouped_matmul.tiles import move_rows, number_by_expert, row_at, sort_into_tiles, tile_size
from k3train.ops.situ import SituGlu
from k3train.parallel import gathered, moonep
from k3train.parallel.exchange import Slices, exchange, packed_slices


def dispatch_of(mesh: MeshConfig) -> str:
    """`mesh.dispatch`, resolved. With one rank it is `local`."""
    if mesh.expert == 1 or mesh.dispatch != "auto":
        return mesh.dispatch if mesh.expert > 1 else "local"
    return "moonep" if near_sizes(mesh)["expert"] == mesh.expert else "gather"


def held_experts(own: int, mesh: MeshConfig) -> int:
    """A rank's own experts, and its slots for borrowed ones."""
    borrowed = {"moonep": own, "gather": gathered.loans_of(own, mesh) * near_sizes(mesh)["expert"]}
    return own + borrowed.get(dispatch_of(mesh), 0)


def _run_local(
    x_SL: Array,
    scales_SK: Array,
    experts_SK: Array,
    held: int,
    weights: tuple[Array, ...],
    tile: int,
    run: Callable[..., Array],
) -> Array:
    """`[S, K, L]`: each row through each of its experts, and scaled. `run` is a `run_network`."""
    tiles = sort_into_tiles(experts_SK, held, tile)
    x_NTL = move_rows(x_SL, tiles.token_of_slot_NT, tiles.slot_SK)
    scales_NT1 = move_rows(scales_SK.reshape(-1, 1), tiles.row_of_slot_NT, tiles.slot_SK.reshape(-1, 1))
    y_NTL = run(x_NTL, weights, scales_NT1, tiles)
    return move_rows(y_NTL.reshape(-1, y_NTL.shape[-1]), tiles.slot_SK, tiles.row_of_slot_NT.reshape(-1, 1))


def _loans(alloc_ER: Array, slots_ER: Array, rank: Array) -> tuple[Array, tuple[Slices, Slices]]:
    """Which of this rank's experts to stage for sending, and where they go.

    Each receiver gets a copy of its own, because slices that overlap would lose gradient. Unused
    places in the staging buffer name an expert past the end.
    """
    experts, ranks = alloc_ER.shape
    own, room = experts // ranks, moonep.most_loans(experts // ranks, ranks)
    lent = ((alloc_ER > 0) & ~moonep.homes(experts, ranks)).reshape(ranks, own, ranks)
    slices = packed_slices(lent.sum(1, dtype=jnp.int32), rank)
    position = slices[0].input_offsets + slots_ER.reshape(lent.shape)[rank] - own
    staged = jnp.full(room, own, jnp.int32).at[jnp.where(lent[rank], position, room)]
    return staged.set(jnp.arange(own, dtype=jnp.int32)[:, None], mode="drop"), slices


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def _with_borrowed(w: Array, staged: Array, slices: Any, dtype: jnp.dtype, platform: str) -> Array:
    """This rank's experts, then as many slots for borrowed ones. Weights travel as `dtype`."""
    narrow = w.astype(dtype)
    borrowed = exchange(narrow[staged], slices, (len(staged), len(w)), platform)
    return jnp.concatenate([narrow, borrowed]).astype(w.dtype)


def _return_gradients(
    dtype: jnp.dtype, platform: str, loans: Any, gradient: Array
) -> tuple[Array, None, None]:
    """In float32, to each borrowed expert's home, straight from the slots."""
    (staged, (there, back)), own = loans, len(gradient) // 2
    back = back._replace(input_offsets=back.input_offsets + own)
    returned = exchange(gradient, (back, there), (2 * own, len(staged)), platform)
    return gradient[:own].at[staged].add(returned, mode="drop"), None, None


_with_borrowed.defvjp(lambda w, *rest: (_with_borrowed(w, *rest), rest[:2]), _return_gradients)


def _borrow(loans: Any, platform: str, x: Array, w: Array) -> tuple[Array, Array]:
    """`x`, and the matrices of this rank's own experts and of those that it borrows.

    A matrix is borrowed only once its input exists. In the backward pass, that sends its gradients home
    before those of earlier matrices are made, so that their buffers take turns.
    """
    x, w = jax.lax.optimization_barrier((x, w))
    return x, _with_borrowed(w, *loans, x.dtype, platform)


def _route(
    experts_SK: Array, number_SK: Array, counts_RE: Array, alloc_ER: Array, rank: Array
) -> tuple[Array, Array]:
    """Each pair's place in this rank's send buffer, and `[source, E, destination]` counts for all ranks.

    An expert's pairs are numbered by source rank, then local order, and dealt to the ranks in that order. The
    buffer is sorted by destination, then by expert.
    """
    sent_to, taken_to = jnp.cumsum(counts_RE, axis=0), jnp.cumsum(alloc_ER, axis=1)
    sent_from = sent_to - counts_RE
    first_RER = jnp.maximum(sent_from[..., None], taken_to - alloc_ER)
    flows_RER = jnp.maximum(jnp.minimum(sent_to[..., None], taken_to) - first_RER, 0)
    number_SK += sent_from[rank, experts_SK]
    destination_SK = (taken_to[experts_SK] <= number_SK[..., None]).sum(-1)
    sent_RE = flows_RER[rank].T
    shift_RE = jnp.cumsum(sent_RE).reshape(sent_RE.shape) - sent_RE - first_RER[rank].T
    return number_SK + shift_RE[destination_SK, experts_SK], flows_RER


def _exchanged(
    x_SL: Array,
    scales_SK: Array,
    experts_SK: Array,
    weights: tuple[Array, ...],
    run: Callable[..., Array],
    mesh: MeshConfig,
    platform: str,
) -> Array:
    """`_run_local` when each token-expert pair travels to the rank that computes it."""
    (tokens, k), own, ranks = experts_SK.shape, len(weights[0]), mesh.expert
    rank, balanced = jax.lax.axis_index("expert"), dispatch_of(mesh) == "moonep"
    number_SK, counts_E = number_by_expert(experts_SK, own * ranks)
    counts_RE = saved_as(ALWAYS_SAVED, jax.lax.all_gather(counts_E, "expert"))
    alloc_ER = saved_as(ALWAYS_SAVED, (moonep.allocate if balanced else moonep.allocate_at_home)(counts_RE))
    slots_ER, held = moonep.weight_slots(alloc_ER), held_experts(own, mesh)
    if balanced:
        run = functools.partial(
            run, prepare=functools.partial(_borrow, _loans(alloc_ER, slots_ER, rank), platform)
        )

    place_SK, flows_RER = _route(experts_SK, number_SK, counts_RE, alloc_ER, rank)
    order, slices = row_at(place_SK, tokens * k), packed_slices(flows_RER.sum(1), rank)
    # Without MoonEP, every token of every rank may choose this rank's experts.
    capacity = tokens * k if balanced else ranks * tokens * min(k, own)
    outgoing = (
        move_rows(x_SL, order // k, place_SK),
        move_rows(scales_SK.reshape(-1, 1), order, place_SK.reshape(-1, 1)),
    )
    rows, scales = (exchange(x, slices, (tokens * k, capacity), platform) for x in outgoing)
    # Rows arrive by source rank, then by expert.
    group = jnp.searchsorted(jnp.cumsum(flows_RER[:, :, rank]), jnp.arange(capacity), side="right")
    slot = jnp.where(group < counts_RE.size, slots_ER[group % (own * ranks), rank], held)
    tile = tile_size(tokens * k, own)
    results = _run_local(rows, scales, slot[:, None], held, weights, tile, run)[:, 0]
    returned = exchange(results, slices[::-1], (capacity, tokens * k), platform)
    return move_rows(returned, place_SK, order[:, None])


def run_experts(
    x_SL: Array,
    scales_SK: Array,
    experts_SK: Array,
    real_S: Array,
    weights: tuple[Any, ...],
    network: SituGlu,
    mesh: MeshConfig,
    platform: str,
    impl: str = "xla",
) -> Array:
    """`Σ_k scale_k expert_k(x)` for each `real` token. `weights` hold this rank's experts only.

    `network` scales the input of its last matrix. The scales' gradient then does not need that matrix's
    output, so the backward pass neither computes nor sends it again.
    """
    if isinstance(weights[0], mx.Packed):
        if mesh.expert == 1 and experts_SK.size < len(weights[0].codes_JO):  # Decoding needs only a few.
            weights = tuple(w[experts_SK.ravel()] for w in weights)
            experts_SK = jnp.arange(experts_SK.size).reshape(experts_SK.shape)
        weights = tuple(w.unpacked(x_SL.dtype) for w in weights)
    own, dispatch = len(weights[0]), dispatch_of(mesh)
    tile, run = tile_size(experts_SK.size, own), functools.partial(run_network, network, impl=impl)
    if dispatch == "gather":
        return gathered.run_gathered(x_SL, scales_SK, experts_SK, real_S, weights, network, mesh, impl)
    if dispatch != "local":
        y_SKL = _exchanged(x_SL, scales_SK, experts_SK, weights, run, mesh, platform)
    elif platform == "cpu" and impl in ("auto", "xla"):
        return run_on_cpu(network, x_SL, scales_SK, experts_SK, weights)
    else:
        y_SKL = _run_local(x_SL, scales_SK, experts_SK, own, weights, tile, run)
    return y_SKL.sum(1, dtype=jnp.float32).astype(x_SL.dtype)
