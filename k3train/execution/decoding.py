"""A model taken apart into its layers, which decode one at a time.

A loop over stacked layers would copy out every weight and every cache for each token, and one program of all
the layers would take as long to compile as the model is deep.
"""

import dataclasses
import functools
from typing import Any

import jax
from flax import nnx
from jax import Array
from jax.sharding import Mesh

from k3train.core.mesh import in_turn
from k3train.core.params import map_params
from k3train.execution.model import Model, on_shards, stored_specs
from k3train.execution.scans import Block
from k3train.execution.stack import Carry, run_block
from k3train.model.attn_res import Depth
from k3train.model.setup import Setup, Tokens
from k3train.model.sublayer import Cache, Sublayer
from k3train.model.tuning import unfolded
from k3train.ops.blocks import block_at
from k3train.parallel.weights import gather_weights, quantize_weights


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Layer:
    """Its methods see one device's rows. They take and give a cache for each of its sub-layers."""

    modules: list[Sublayer]
    kinds: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    setup: Setup = dataclasses.field(metadata={"static": True})
    mesh: Mesh | None = dataclasses.field(metadata={"static": True})

    def empty_cache(self, rows: int, capacity: int) -> list[Cache]:
        return [module.empty_cache(rows, capacity, self.setup.dtype) for module in self.modules]

    def decode(self, number: Array, depth: Depth, tokens: Tokens, caches: list[Cache]) -> tuple[Depth, list]:
        """If the tokens are `speculative`, each cache comes as the pair that `Sublayer.speculate` gives."""
        carry = Carry(depth, dict(zip(self.kinds, caches, strict=True)))
        shares = [(module, number) for module in self.modules]
        carry, _ = run_block(self.modules[0].cfg, tokens, None, Block(self.kinds), carry, shares)
        return carry.depth, [carry.caches[kind] for kind in self.kinds]

    def rewind(self, notes: list, caches: list[Cache], kept: Tokens) -> list[Cache]:
        modules = gather_weights(self.modules, self.setup.mesh, self.setup.dtype)
        modules = [unfolded(module, self.setup) for module in modules]
        return [x.rewind(pair, kept) for x, *pair in zip(modules, notes, caches, strict=True)]


@jax.jit
def _prepared(part: Any, places: tuple[Array, ...] = ()) -> Any:
    """A copy with all done that need not be done for each token: unstacking, quantising and casting.

    For a `Layer` of stacks, `places` says where in each stack its own weights are.
    """
    setup = part.setup

    def pick(part: Any, places: tuple[Array, ...]) -> Any:
        if not places:
            return part
        pairs = zip(part.modules, places, strict=True)
        own = [jax.tree.map(functools.partial(block_at, index=at), module) for module, at in pairs]
        return dataclasses.replace(part, modules=own)

    def local(part: Any, places: tuple[Array, ...]) -> Any:
        part = quantize_weights(pick(part, places), setup.mesh, setup.qat)
        return map_params(lambda spec, x: x if spec.precise else x.astype(setup.dtype), part)

    specs = stored_specs(jax.eval_shape(pick, part, places))
    return on_shards(local, part, (jax.sharding.PartitionSpec(),), specs)(part, places)


def taken_apart(model: Model) -> tuple[Model, list[Layer]]:
    """Copies of the model without its stack, and of its layers."""
    plain: Any = {"remat": "none", "scan_layers": False, "offload_activations": False}
    ends = model.with_setup(compute=dataclasses.replace(model.setup.compute, **plain))
    ends.stack, layers = nnx.data({}), []
    for number, kinds in enumerate(model.cfg.layers):
        stacks = Layer([model.stack[kind] for kind in kinds], kinds, ends.setup, model.mesh)
        places = tuple(model.cfg.layers_of(kind).index(number) for kind in kinds)
        layers.append(in_turn(model.mesh, _prepared(stacks, places)))
    return _prepared(ends), layers
