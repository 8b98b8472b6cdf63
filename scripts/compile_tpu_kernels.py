"""Compiles each TPU kernel's value and gradients at K3's shapes for absent v5p and v6e chips, as a table.

Run it as `python scripts/compile_tpu_kernels.py [WORD...]` with the `tpu` extra. Words pick the rows that
contain them all. It exits 1 if a program lacks one of its kernels, as when a ragged matmul is made dense.
"""

import functools
import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.tree_util import Partial

from k3train.checks.compile import tpus
from k3train.config.files import load_config
from k3train.core.hardware import GIB
from k3train.model.mla import expand_latent
from k3train.ops.attention.api import Mask
from k3train.ops.attention.pallas import splash_attention
from k3train.ops.grouped_matmul.pallas import COMPILER_OPTIONS, ragged_matmul
from k3train.ops.grouped_matmul.tiles import sort_into_tiles
from k3train.ops.kda.api import Operands
from k3train.ops.kda.pallas import pallas_kda
from k3train.parallel.context import incoming_state

TOKENS, CHIPS, TILE = 8192, 4, 512
CONFIG = load_config("k3", {})
MODEL = CONFIG.model
# Not those that only list the tiles of a ragged matmul.
KERNEL = re.compile(
    r'^ *(?:ROOT )?%(?!ragged-dot-metadata).*custom_call_target="tpu_custom_call"', re.MULTILINE
)


class Case(NamedTuple):
    """`op(*floats, *others)` on each chip, differentiated with respect to `floats`."""

    op: Callable
    floats: tuple[Any, ...]
    others: tuple[Any, ...]
    kernels: int

    def value_and_gradients(self, floats: Any, others: Any) -> Any:
        outputs, pull_back = jax.vjp(lambda *x: self.op(*x, *others), *floats)
        return outputs, pull_back(outputs)


def array(*shape: int, dtype: Any = jnp.bfloat16) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype)


def kda(sharded: bool) -> Case:
    heads, size = MODEL.kda_num_heads, MODEL.kda_head_dim

    def op(*arrays: Array) -> Any:
        *tokens, beta, state, starts = arrays
        # As the projections give them.
        q, k, v, g = (x.reshape(1, TOKENS, heads, size) for x in tokens)
        o, final = pallas_kda(Operands(q, k, v, g, beta, starts), incoming_state if sharded else state)
        return o.reshape(1, TOKENS, -1), final

    wide = [
        array(*shape, dtype=jnp.float32)
        for shape in ((1, TOKENS, heads * size), (1, TOKENS, heads), (1, heads, size, size))
    ]
    floats = *[array(1, TOKENS, heads * size)] * 3, *wide
    return Case(op, floats, (array(1, TOKENS, dtype=bool),), 4 if sharded else 2)


def attention(keys: int) -> Case:
    heads, rank = MODEL.num_attention_heads, MODEL.kv_lora_rank
    own, shared = MODEL.qk_nope_head_dim, MODEL.qk_rope_head_dim

    def op(q: Array, latent: Array, weights: Any, query_ids: Array, key_ids: Array) -> Any:
        offset = jax.lax.axis_index("context") * TOKENS if keys > TOKENS else 0
        return splash_attention(q, latent, Partial(expand_latent, weights), Mask(query_ids, key_ids, offset))

    weights = array(rank, heads, own), array(rank, heads, MODEL.v_head_dim)
    floats = array(1, TOKENS, heads, own + shared), array(1, keys, rank + shared), weights
    return Case(op, floats, tuple(array(1, length, dtype=jnp.int32) for length in (TOKENS, keys)), 2)


def experts(inputs: int, outputs: int) -> Case:
    held = 2 * MODEL.num_experts // CONFIG.mesh.expert  # MoonEP borrows as many as a rank owns.
    chosen = array(TOKENS, MODEL.num_experts_per_token, dtype=jnp.int32)
    tiles = jax.eval_shape(functools.partial(sort_into_tiles, experts=held, tile=TILE), chosen)
    floats = array(*tiles.row_of_slot_NT.shape, inputs), array(held, inputs, outputs, dtype=jnp.float32)
    return Case(ragged_matmul, floats, (tiles,), 3)


CASES = {
    "KDA": kda(sharded=False),
    "KDA, context shard": kda(sharded=True),
    "attention": attention(TOKENS),
    "attention, context shard of 1,048,576 keys": attention(2**20),
    "experts, up": experts(MODEL.routed_expert_hidden_size, MODEL.moe_intermediate_size),
    "experts, down": experts(MODEL.moe_intermediate_size, MODEL.routed_expert_hidden_size),
}


def compile_case(case: Case, chip: str) -> Any:
    mesh = Mesh(np.array(tpus(chip, CHIPS)), ("context",))
    # Unchecked, P() gives each chip an array of its own with the whole shape.
    step = jax.shard_map(case.value_and_gradients, mesh=mesh, in_specs=P(), out_specs=P(), check_vma=False)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        lowered = jax.jit(step, in_shardings=NamedSharding(mesh, P())).lower(case.floats, case.others)
    return lowered.compile(COMPILER_OPTIONS)


def main(*words: str) -> int:
    print("| Value and gradients | Chip | Kernels | Temporaries, GiB |\n|---|---|---|---|")
    passed = []
    for name, case in CASES.items():
        for chip in ("v5p", "v6e"):
            if all(word in f"{name} {chip}" for word in words):
                compiled = compile_case(case, chip)
                kernels = len(KERNEL.findall(compiled.as_text()))
                temporaries = compiled.memory_analysis().temp_size_in_bytes / GIB
                print(f"| {name} | {chip} | {kernels} | {temporaries:.2f} |", flush=True)
                passed.append(kernels == case.kernels)
    return 0 if passed and all(passed) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
