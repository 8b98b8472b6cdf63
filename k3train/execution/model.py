"""The Kimi K3 model."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from k3train.config.model import ModelConfig
from k3train.core.mesh import ROW_AXES, device_count
from k3train.core.params import ParamSpec, fill, param, partition_specs
from k3train.core.stats import Stats
from k3train.execution.images import Vision, at_positions, checked_images, placeholder_numbers
from k3train.execution.pipeline import deal_layers, run_stages
from k3train.execution.stack import Depth, build_stack, decode_layers, numbered, run_layers
from k3train.model.attn_res import DepthMix
from k3train.model.layers import cheap
from k3train.model.mtp import MTP
from k3train.model.setup import Past, Setup, Tokens
from k3train.ops.buffers import look_up
from k3train.ops.cross_entropy import reduce_logits, target_log_probs
from k3train.ops.matmul import einsum
from k3train.parallel.weights import gather_weights, quantize_weights


class Model(nnx.Module):
    """Call it for logits. Its other methods work on one device's share, inside `shard_map`."""

    def __init__(self, cfg: ModelConfig, setup: Setup | None = None, mesh: Mesh | None = None) -> None:
        self.cfg, self.setup, self.mesh = cfg, setup or Setup(), mesh
        vocabulary, width, std = cfg.vocab_size, cfg.hidden_size, cfg.initializer_range
        self.embed_tokens = param(ParamSpec((vocabulary, width), ("vocab", "embed"), "normal", std))
        self.stack = nnx.data(build_stack(cfg))
        self.read = DepthMix(cfg)
        self.lm_head = param(ParamSpec((width, vocabulary), ("embed", "vocab"), "normal", std))
        if cfg.mtp_layers:
            self.mtp = MTP(cfg)
        if cfg.vision:
            self.vision = Vision(cfg.vision, width)

    def quantized(self) -> "Model":
        """A copy whose weights have the values that the forward pass uses."""
        model, qat = jax.tree.map(lambda x: x, self), self.setup.qat
        return quantize_weights(model, self.setup.mesh, qat.weight_rule) if qat else model

    def arranged(self) -> "Model":
        """The model with its weights as and where the forward pass needs them. Done once a step."""
        model = self.quantized()
        if self.setup.mesh.stage > 1:
            model.stack = nnx.data(deal_layers(self.cfg, model.stack, self.setup.mesh))
        elif self.setup.platform == "cpu" and self.setup.compute.remat == "none":
            # The backward pass keeps them all anyway, and CPU devices idle at every collective.
            model.stack = nnx.data(gather_weights(model.stack, self.setup.mesh, self.setup.dtype))
        return model

    def embed(self, ids_BT: Array) -> Array:
        embedding = gather_weights(self.embed_tokens, self.setup.mesh, self.setup.dtype)
        return look_up(embedding[...], ids_BT).astype(self.setup.dtype)

    def embed_images(self, batch: Any) -> tuple[Array | None, Stats]:
        """For a batch with images, the embedding of its inputs with theirs in place; else None."""
        if not hasattr(batch, "pixels"):
            return None, {}
        most = self.vision.cfg.max_patches
        return self.vision(self.embed(batch.inputs), batch.pixels, batch.grids, self.setup, most)

    def _ends(
        self, ids_BT: Array, taps: tuple[int, ...], embedded_BTD: Array | None = None
    ) -> tuple[Array, Callable[[Depth], Array]]:
        """What enters the stack, and the mix over depth that leaves it."""
        read = gather_weights(self.read, self.setup.mesh, self.setup.dtype)

        @cheap
        def leave(depth: Depth) -> Array:
            mixed_BTD = read.mix(*depth, jnp.ones(self.cfg.num_blocks + 1, bool))[0]
            sums = [depth.bank_NBTD[tap] if tap < self.cfg.num_blocks else depth.partial_BTD for tap in taps]
            return jnp.concatenate([*sums, mixed_BTD], axis=-1)

        return self.embed(ids_BT) if embedded_BTD is None else embedded_BTD, leave

    def decode(
        self,
        ids_BT: Array,
        real_BT: Array,
        past: Past,
        taps: tuple[int, ...] = (),
        embedded_BTD: Array | None = None,
    ) -> tuple[Array, Past]:
        """`features` of the tokens that follow `past`, for a model whose stacks are cut into lists."""
        x_BTD, leave = self._ends(ids_BT, taps, embedded_BTD)
        tokens = Tokens(real_BT.astype(jnp.int32), self.setup)
        depth, memories = decode_layers(self.cfg, self.stack, x_BTD, tokens, past)
        return leave(depth), Past(past.length_B + real_BT.sum(1), memories)

    def features(
        self,
        ids_BT: Array,
        segment_ids_BT: Array,
        taps: tuple[int, ...] = (),
        embedded_BTD: Array | None = None,
    ) -> tuple[Array, Stats]:
        """The last mix over depth, before the final norm; and statistics under their modules' paths.

        The sums of the AttnRes blocks `taps`, counted from 1, come before it along the last axis.
        `embedded` replaces the embedding of the ids.
        """
        cfg, tokens = self.cfg, Tokens(segment_ids_BT, self.setup)
        x_BTD, leave = self._ends(ids_BT, taps, embedded_BTD)
        if self.setup.mesh.stage > 1:
            features_BTD, stats = run_stages(cfg, self.stack, x_BTD, tokens, leave)
        else:
            depth, stats = run_layers(cfg, cfg.layers, numbered(cfg, self.stack), x_BTD, tokens)
            features_BTD = leave(depth)
        return features_BTD, {f"stack.{kind}.{name}": x for kind in stats for name, x in stats[kind].items()}

    def _head(self, features_BTD: Array, read: DepthMix | None) -> tuple[Array, Array]:
        # Else the whole head's gradient waits out the backward pass before it is sharded.
        features_BTD, head = jax.lax.optimization_barrier((features_BTD, self.lm_head))
        read, head = gather_weights((read or self.read, head), self.setup.mesh, self.setup.dtype)
        return read.normalize(features_BTD), head[...]

    def logits(self, features_BTD: Array, read: DepthMix | None = None) -> Array:
        """`read` has the final norm, for features that are not the stack's."""
        return einsum("btd,dv->btv", *self._head(features_BTD, read), self.setup.dtype)

    def log_probs(self, features_BTD: Array, targets_BT: Array, read: DepthMix | None = None) -> Array:
        hidden_BTD, head_DV = self._head(features_BTD, read)
        flat = target_log_probs(hidden_BTD.reshape(-1, len(head_DV)), head_DV, targets_BT.ravel())
        return flat.reshape(targets_BT.shape)

    def reduce_logits(self, function: Callable, features_BTD: Array, targets_BT: Array) -> Any:
        """`function(logits_SV, targets_S)` on chunks of tokens, with each `[S]` result joined to `[B, T]`."""
        hidden_BTD, head_DV = self._head(features_BTD, None)
        found = reduce_logits(function, hidden_BTD.reshape(-1, len(head_DV)), head_DV, targets_BT.ravel())
        return jax.tree.map(lambda x: x.reshape(targets_BT.shape), found)

    def __call__(
        self,
        input_ids: Array,
        *,
        segment_ids: Array | None = None,
        pixel_values: Array | None = None,
        grid_thws: Array | None = None,
    ) -> Array:
        """Float32 logits `[B, T, vocabulary]`. A document is a run of one segment id; 0 is padding.

        With images, `input_ids` holds a placeholder for each of their tokens. `grid_thws` is each item's
        frames, height and width in patches, and `pixel_values` is all their patches `[N, 3, 14, 14]`.
        """
        known = _known_ids(input_ids, segment_ids, self.cfg.vocab_size)
        input_ids = jnp.asarray(input_ids)
        segment_ids = jnp.ones_like(input_ids) if segment_ids is None else jnp.asarray(segment_ids)
        if input_ids.ndim != 2 or not input_ids.size or not jnp.issubdtype(input_ids.dtype, jnp.integer):
            raise ValueError(f"input_ids must be integers [B, T], got {input_ids.dtype} {input_ids.shape}")
        if segment_ids.shape != input_ids.shape:
            raise ValueError(f"segment_ids {segment_ids.shape} must match input_ids {input_ids.shape}")
        images = checked_images(self.cfg.vision, known, pixel_values, grid_thws)
        return _on_rows(_local_logits, self, input_ids.astype(jnp.int32), segment_ids, *images)


def stored_specs(model: Model) -> Any:
    """The model's tree, with the PartitionSpec of each Variable."""
    return fill(model, partition_specs(model, model.setup.mesh))


def on_shards(function: Callable, model: Model, in_specs: tuple, out_specs: Any) -> Callable:
    """Runs `function(model, *inputs)` on each device's shards. `in_specs` are those of the inputs."""
    if model.mesh is None:
        return function
    in_specs = stored_specs(model), *in_specs
    return jax.shard_map(function, mesh=model.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)


def _known_ids(input_ids: Any, segment_ids: Any, vocabulary: int) -> np.ndarray | None:
    """Those that are not padding, checked. Under `jit` None, and one out of range makes its row NaN."""
    given = jax.tree.leaves((input_ids, segment_ids))
    if any(isinstance(x, jax.core.Tracer) or not getattr(x, "is_fully_addressable", True) for x in given):
        return None
    ids = np.asarray(input_ids)
    ids = ids[np.asarray(segment_ids) != 0] if np.shape(segment_ids) == ids.shape else ids
    if ((ids < 0) | (ids >= vocabulary)).any():
        raise ValueError(f"input_ids must be from 0 to {vocabulary - 1}, except in padding")
    return ids


def _local_embedding(model: Model, ids_BT: Array, _: Array, number_BT: Array, *images: Array) -> Array:
    placed = at_positions(model.vision.cfg, number_BT, *images)
    x_BTD, _stats = model.vision(model.embed(ids_BT), *placed, model.setup, len(images[0]))
    return jnp.where(number_BT[..., None] < 0, jnp.nan, x_BTD)


def _local_logits(model: Model, ids_BT: Array, segment_ids_BT: Array, *images: Array) -> Array:
    model = model.arranged()
    x_BTD = _local_embedding(model, ids_BT, segment_ids_BT, *images) if images else None
    return model.logits(model.features(ids_BT, segment_ids_BT, embedded_BTD=x_BTD)[0])


@functools.partial(jax.jit, static_argnums=0)
def _on_rows(local: Callable, model: Model, ids_BT: Array, segment_ids_BT: Array, *images: Array) -> Array:
    """`local` on a user's rows, padded until the mesh divides them."""
    layout, (rows, length) = model.setup.mesh, ids_BT.shape
    if model.mesh is not None:
        whole = NamedSharding(model.mesh, PartitionSpec())
        ids_BT, segment_ids_BT, images = jax.reshard((ids_BT, segment_ids_BT, images), whole)
    # Layers compare ids, so an id that comes back later in the row must become a new one.
    changes_BT = segment_ids_BT != jnp.pad(segment_ids_BT, [(0, 0), (1, 0)])[:, :-1]
    segment_ids_BT = jnp.cumsum(changes_BT, axis=1, dtype=jnp.int32) * (segment_ids_BT != 0)
    inputs = [ids_BT * (segment_ids_BT != 0), segment_ids_BT]
    if images:
        inputs.append(placeholder_numbers(model.vision.cfg, ids_BT, segment_ids_BT != 0, *images))
    if model.mesh is None:
        return local(model, *inputs, *images)

    row_axes = (*ROW_AXES, "stage")
    piece = max(-(-length // layout.context), model.cfg.short_conv_kernel_size)
    padding = [(0, -rows % device_count(layout, row_axes)), (0, piece * layout.context - length)]
    split = PartitionSpec(row_axes, "context")
    inputs = [jax.reshard(jnp.pad(x, padding), whole.update(spec=split)) for x in inputs]
    specs = (split,) * len(inputs) + (whole.spec,) * len(images)
    found = on_shards(local, model, specs, split)(model, *inputs, *images)
    return found if found.shape[:2] == (rows, length) else jax.reshard(found, whole)[:rows, :length]


embed_with_images = functools.partial(_on_rows, _local_embedding)
"""`(model, ids, segment_ids, pixel_values, grid_thws)`: what enters the stack. The images may be padded."""
