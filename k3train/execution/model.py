"""K3 on a mesh. `Model`'s public methods take whole batches, and the others one device's share."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from k3train.config.model import ModelConfig
from k3train.config.optimizer import OptimizerConfig
from k3train.config.tuning import Tuning
from k3train.core.mesh import ROW_AXES, active, device_count
from k3train.core.params import fill, partition_specs
from k3train.core.stats import Stats, all_reduce, is_loss, unwrap
from k3train.errors import InputError
from k3train.execution.arguments import checked_rows
from k3train.execution.images import at_positions, placeholder_numbers, with_images
from k3train.execution.pipeline import run_stages, to_stages
from k3train.execution.stack import HIDDEN_STATE, numbered, run_layers
from k3train.execution.stream import stream_layers
from k3train.model.attn_res import DepthMix
from k3train.model.k3 import K3, final_mix
from k3train.model.setup import Setup, Tokens
from k3train.model.tuning import ROWS, frozen_paths, merged, tune
from k3train.ops.buffers import look_up
from k3train.ops.cross_entropy import reduce_logits, target_log_probs, tokens_at_once
from k3train.ops.elementwise import cheap
from k3train.ops.matmul import einsum
from k3train.parallel.weights import gather_weights, quantize_weights


class Model(K3):
    def __init__(self, cfg: ModelConfig, setup: Setup | None = None, mesh: Mesh | None = None) -> None:
        super().__init__(cfg)
        self.setup, self.mesh = setup or Setup(), mesh
        tune(self, self.setup)
        self.own_tokenizer: Any = None  # For `save`: the name that `build` saw, or what `load` found.
        for module, _ in self.sublayers():
            if self.setup.mesh.context > 1 and not module.context_parallel:
                raise InputError(
                    f"mesh.context: must be 1, as {type(module).__name__} needs whole rows. If it works on "
                    "pieces of them, set its context_parallel = True."
                )

    def __call__(
        self,
        input_ids: Array,
        *,
        segment_ids: Array | None = None,
        pixel_values: Array | None = None,
        grid_thws: Array | None = None,
        return_stats: bool = False,
    ) -> Any:
        """Float32 logits `[B, T, vocabulary]`. A document is a run of one segment id; 0 is padding.

        With images, `input_ids` holds a placeholder for each of their tokens. `grid_thws` is each item's
        frames, height and width in patches, and `pixel_values` is all their patches `[N, 3, 14, 14]`.
        With `return_stats`, also the sub-layers' statistics, such as `update_router_biases` takes.
        """
        rows = checked_rows(self.cfg, input_ids, segment_ids, pixel_values, grid_thws)
        return on_rows(_logits_and_stats, self, *rows) if return_stats else on_rows(_logits, self, *rows)[0]

    def hidden_states(
        self,
        input_ids: Array,
        *,
        segment_ids: Array | None = None,
        pixel_values: Array | None = None,
        grid_thws: Array | None = None,
    ) -> Array:
        """`[layers + 1, B, T, D]`: the mix over depth that each layer reads, and last what the head reads."""
        rows = checked_rows(self.cfg, input_ids, segment_ids, pixel_values, grid_thws)
        return jnp.moveaxis(on_rows(_hidden_states, self, *rows)[0], 2, 0)

    def with_setup(self, **changes: Any) -> "Model":
        """A copy that shares the weights."""
        model = jax.tree.map(lambda x: x, self)
        model.setup = dataclasses.replace(self.setup, **changes)
        return model

    def in_forms(self, tuning: Tuning, cfg: ModelConfig | None = None) -> "Model":
        """An unfilled model on the same mesh."""
        return Model(cfg or self.cfg, dataclasses.replace(self.setup, tuning=tuning), self.mesh)

    def frozen_paths(self) -> set[str]:
        return frozen_paths(self, self.setup.tuning)

    def whole(self, weights: Any) -> Any:
        """Some of the model's weights, gathered from the devices that store them."""
        return gather_weights(weights, self.setup.mesh, self.setup.dtype)

    def quantized(self) -> "Model":
        """A copy whose weights have the values that the forward pass uses."""
        return quantize_weights(self, self.setup.mesh, self.setup.qat)

    def arranged(self) -> "Model":
        """The model with its weights as and where the forward pass needs them. Done once a step."""
        model, mesh = self.quantized(), self.setup.mesh
        if mesh.stage > 1:
            stack = to_stages(self.cfg, model.stack, mesh)
            if mesh.keep_weights:
                stack["chunks"] = gather_weights(stack["chunks"], mesh, self.setup.dtype, staged=True)
            model.stack = nnx.data(stack)
        return self.whole(model) if mesh.keep_weights else model

    def embed(self, ids_BT: Array) -> Array:
        x_BTD = look_up(self.whole(self.embed_tokens)[...], ids_BT)
        if hasattr(self, "embed_tokens_lora_rows"):
            chosen_BTN = ids_BT[..., None] == jnp.array(self.setup.tuning.lora.token_ids)
            x_BTD += einsum("...n,nd->...d", chosen_BTN, self.whole(self.embed_tokens_lora_rows)[...])
        return x_BTD.astype(self.setup.dtype)

    def embed_images(self, batch: Any) -> tuple[Array | None, Stats]:
        """For a batch with images, the embedding of its inputs with theirs in place; else None."""
        if not hasattr(batch, "pixels"):
            return None, {}
        most = self.vision.cfg.max_patches
        return with_images(self.vision, self.embed(batch.inputs), batch.pixels, batch.grids, self.setup, most)

    def features(
        self,
        ids_BT: Array,
        segment_ids_BT: Array,
        taps: tuple[int, ...] = (),
        embedded_BTD: Array | None = None,
    ) -> tuple[Array, Stats]:
        """An `arranged` model's `final_mix`, before the final norm; and statistics by their modules' paths.

        `embedded` replaces the embedding of the ids.
        """
        cfg, tokens = self.cfg, Tokens(segment_ids_BT, self.setup)
        x_BTD = self.embed(ids_BT) if embedded_BTD is None else embedded_BTD
        leave = cheap(functools.partial(final_mix, self.whole(self.read), taps=taps))
        if self.setup.mesh.stage > 1 and not self.setup.hidden_states:
            features_BTD, stats = run_stages(cfg, self.stack, x_BTD, tokens, leave)
        elif self.setup.streams and not self.setup.hidden_states:
            depth, stats = stream_layers(cfg, self.stack, x_BTD, tokens)
            features_BTD = leave(depth)
        else:
            depth, stats = run_layers(cfg, cfg.layers, numbered(cfg, self.stack), x_BTD, tokens)
            features_BTD = leave(depth)
        return features_BTD, {f"stack.{kind}.{name}": x for kind in stats for name, x in stats[kind].items()}

    def _head(self, features_BTD: Array, read: DepthMix | None) -> tuple[Array, Array]:
        # Else the whole head's gradient waits out the backward pass before it is sharded.
        features_BTD, head = jax.lax.optimization_barrier((features_BTD, self.lm_head))
        read, head = self.whole((read or self.read, head))
        head_DV = head[...]
        if hasattr(self, "lm_head_lora_rows"):
            rows_DN = self.whole(self.lm_head_lora_rows)[...]
            head_DV = merged({"": head_DV, ROWS: rows_DN}, self.setup.tuning, "lm_head")
        return read.normalize(features_BTD), head_DV

    @property
    def _chunk(self) -> int:
        return tokens_at_once(self.cfg.vocab_size, self.setup.platform)

    def logits(self, features_BTD: Array, read: DepthMix | None = None) -> Array:
        """`read` has the final norm, for features that are not the stack's."""
        return einsum("btd,dv->btv", *self._head(features_BTD, read), self.setup.dtype)

    def log_probs(self, features_BTD: Array, targets_BT: Array, read: DepthMix | None = None) -> Array:
        hidden_BTD, head_DV = self._head(features_BTD, read)
        flat = target_log_probs(
            hidden_BTD.reshape(-1, len(head_DV)), head_DV, targets_BT.ravel(), self._chunk
        )
        return flat.reshape(targets_BT.shape)

    def reduce_logits(self, function: Callable, features_BTD: Array, targets_BT: Array) -> Any:
        """`function(logits_SV, targets_S)` on chunks of tokens, with each `[S]` result joined to `[B, T]`."""
        hidden_BTD, head_DV = self._head(features_BTD, None)
        found = reduce_logits(
            function, hidden_BTD.reshape(-1, len(head_DV)), head_DV, targets_BT.ravel(), self._chunk
        )
        return jax.tree.map(lambda x: x.reshape(targets_BT.shape), found)


def stored_specs(model: Any) -> Any:
    """The model's tree, with the PartitionSpec of each Variable."""
    return fill(model, partition_specs(model, model.setup.mesh))


def on_shards(function: Callable, model: Any, in_specs: tuple, out_specs: Any) -> Callable:
    """Runs `function(model, *inputs)` on each device's shards. `in_specs` are those of the inputs.

    `model` may be any tree of a model's weights that has its `setup` and `mesh`.
    """
    if model.mesh is None:
        return function
    in_specs = stored_specs(model), *in_specs
    return jax.shard_map(function, mesh=model.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)


@functools.partial(jax.jit, static_argnums=0)
def on_rows(
    local: Callable, model: Model, ids_BT: Array, segment_ids_BT: Array, images: tuple = (), *more_BT: Array
) -> tuple[Array, Any]:
    """The one padded forward pass: any number of rows of any length, padded until the mesh divides them.

    `local(model, ids, segment_ids, embedded, *more)` gives an array `[B, T, ...]`, and anything that all
    devices share. `embedded` is None unless there are `images`, which may be padded.
    """
    layout, (rows, length) = model.setup.mesh, ids_BT.shape
    if model.mesh is not None:
        whole = NamedSharding(model.mesh, PartitionSpec())
        ids_BT, segment_ids_BT, images, more_BT = jax.reshard(
            (ids_BT, segment_ids_BT, images, more_BT), whole
        )
    # Layers compare ids, so an id that comes back later in the row must become a new one.
    changes_BT = segment_ids_BT != jnp.pad(segment_ids_BT, [(0, 0), (1, 0)])[:, :-1]
    segment_ids_BT = jnp.cumsum(changes_BT, axis=1, dtype=jnp.int32) * (segment_ids_BT != 0)
    numbers_BT = (
        placeholder_numbers(model.vision.cfg, ids_BT, segment_ids_BT != 0, *images) if images else None
    )
    inputs = ids_BT * (segment_ids_BT != 0), segment_ids_BT, numbers_BT, *more_BT

    def run(model: Model, inputs: tuple, images: tuple) -> tuple[Array, Any]:
        ids_BT, segment_ids_BT, numbers_BT, *more_BT = inputs
        x_BTD = None
        if images:
            placed = at_positions(model.vision.cfg, numbers_BT, *images)
            x_BTD, _ = with_images(model.vision, model.embed(ids_BT), *placed, model.setup, len(images[0]))
            x_BTD = jnp.where(numbers_BT[..., None] < 0, jnp.nan, x_BTD)
        return local(model, ids_BT, segment_ids_BT, x_BTD, *more_BT)

    if model.mesh is None:
        return run(model, inputs, images)
    row_axes = (*ROW_AXES, "stage")
    piece = max(-(-length // layout.context), model.cfg.short_conv_kernel_size)
    padding = [(0, -rows % device_count(layout, row_axes)), (0, piece * layout.context - length)]
    split = PartitionSpec(row_axes, "context")
    inputs = jax.tree.map(lambda x: jax.reshard(jnp.pad(x, padding), whole.update(spec=split)), inputs)
    found, shared = on_shards(run, model, (split, whole.spec), (split, whole.spec))(model, inputs, images)
    return found if found.shape[:2] == (rows, length) else jax.reshard(found, whole)[:rows, :length], shared


def _logits(model: Model, ids_BT: Array, segment_ids_BT: Array, x_BTD: Array | None) -> tuple[Array, None]:
    model = model.arranged()
    return model.logits(model.features(ids_BT, segment_ids_BT, embedded_BTD=x_BTD)[0]), None


def _logits_and_stats(model: Model, ids_BT: Array, segment_ids_BT: Array, x_BTD: Array | None) -> tuple:
    model = model.with_setup(balance_bins=model.setup.balance_bins or OptimizerConfig.balance_bins).arranged()
    features_BTD, stats = model.features(ids_BT, segment_ids_BT, embedded_BTD=x_BTD)
    stats = {name: x if is_loss(name) else jax.lax.stop_gradient(x) for name, x in stats.items()}
    return model.logits(features_BTD), unwrap(all_reduce(stats, active(model.setup.mesh)))


def _hidden_states(model: Model, ids_BT: Array, segment_ids_BT: Array, x_BTD: Array | None) -> tuple:
    """Every device runs all layers, so that `stage` only splits the rows and the stored weights."""
    model = model.with_setup(hidden_states=True).quantized()
    features_BTD, stats = model.features(ids_BT, segment_ids_BT, embedded_BTD=x_BTD)
    stacks = {kind: iter(stats[f"stack.{kind}.{HIDDEN_STATE}"].value) for kind in dict(model.cfg.layers)}
    states = [next(stacks[kind]) for kind, _ in model.cfg.layers]
    return jnp.stack([*states, model.whole(model.read).normalize(features_BTD)], axis=2), None
