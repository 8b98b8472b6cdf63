"""Other sizes, layer patterns and block sizes, against a plain unrolled loop."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import k3train
from k3train.config.execution import ComputeConfig
from k3train.config.model import ModelConfig
from k3train.core.params import fill, specs, values
from k3train.execution.model import Model
from k3train.execution.scans import fold, kinds_in, traced_bodies
from k3train.execution.stack import PADDING
from k3train.execution.stage_plan import plan_stages
from k3train.model.setup import Setup
from tests import plain_model
from tests.toys import random_batch, random_weights
from tests.vectors import error


def random_config(pattern, block, dense, seed, **fixed):
    rng = np.random.default_rng(seed)
    names = (
        "vocab_size hidden_size kda_head_dim q_lora_rank kv_lora_rank qk_nope_head_dim qk_rope_head_dim "
        "v_head_dim intermediate_size routed_expert_hidden_size moe_intermediate_size"
    )
    sizes = {name: int(rng.integers(5, 20)) for name in names.split()}
    few = "kda_num_heads num_attention_heads num_experts_per_token num_shared_experts short_conv_kernel_size"
    sizes |= {name: int(rng.integers(2, 4)) for name in few.split()}
    sizes |= {"num_experts": 5, "routed_scaling_factor": 1.7, "gate_lower_bound": -3.0, "rms_norm_eps": 1e-2}
    return ModelConfig(
        num_hidden_layers=len(pattern),
        full_attn_layers=tuple(index + 1 for index, kind in enumerate(pattern) if kind == "M"),
        attn_res_block_size=block,
        first_k_dense_replace=dense,
        activation_situ_beta=1.5,
        activation_situ_linear_beta=2.0,
        **sizes | fixed,
    )


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.mark.parametrize(
    ("pattern", "block", "dense", "length", "compute", "fixed"),
    [
        ("KMKMKMK", 1, 0, 37, {"remat": "matmuls"}, {"num_experts_per_token": 1, "num_shared_experts": 0}),
        slow("MMMMM", 2, 2, 150, {"remat": "full"}, {"num_experts_per_token": 5}),
        ("KK", 5, 2, 70, {"scan_layers": False}, {"short_conv_kernel_size": 1, "kda_head_dim": 72}),
        slow("KMKMKMKMKMKMK", 3, 0, 21, {}, {}),
        slow("MKKMK", 2, 1, 1, {"scan_layers": False}, {"short_conv_kernel_size": 6}),
        slow("KKKMKKKMKKKMKKKMKKKMKKKMKKKMM", 8, 1, 17, {}, {}),
    ],
)
def test_logits_and_gradients_equal_the_plain_loop(pattern, block, dense, length, compute, fixed):
    cfg = random_config(pattern, block, dense, length, **fixed)
    structure = Model(cfg, Setup(ComputeConfig(**{"dtype": "float32", "remat": "none"} | compute)))
    weights, rng = random_weights(structure), np.random.default_rng(1)
    ids, _, segment_ids, _ = (x[:, :length] for x in random_batch(2, max(length, 4), cfg.vocab_size))
    probe = rng.standard_normal((2, length, cfg.vocab_size), np.float32) * (segment_ids != 0)[..., None]

    @jax.jit
    def ours(model):
        logits, pull_back = jax.vjp(lambda model: model(ids, segment_ids=segment_ids), model)
        return logits, values(pull_back(probe)[0])

    def plain(changes):
        model = fill(structure, weights | changes)
        return plain_model.logits(cfg, k3train.hf_tensors(model), ids, segment_ids)

    logits, grads = ours(fill(structure, weights))
    assert error(logits[segment_ids != 0], plain({})[segment_ids != 0]) < 1e-4
    # Each gradient against a float64 finite difference. Along the gradient itself its size is checked, and
    # the random part finds what it lacks.
    for path in specs(structure):
        grad = np.float64(grads[path])
        size, noise = np.linalg.norm(grad), rng.standard_normal(grad.shape)
        direction = noise + grad / (size + 1e-30)
        ahead, behind = (plain({path: weights[path] + step * direction}) for step in (1e-7, -1e-7))
        slope = ((ahead - behind) * probe).sum() / 2e-7
        assert abs((grad * direction).sum() - slope) < 1e-3 * size + 1e-5, path


@given(st.lists(st.sampled_from(["kda", "mla", "moe"]), max_size=4), st.integers(0, 6), st.data())
def test_a_scan_plan_runs_the_same_sublayers(unit, times, data):
    edges = st.lists(st.sampled_from(["kda", "mla", "dense"]), max_size=5)
    before, after = data.draw(edges), data.draw(edges)
    kinds = (*before, *unit * times, *after)
    assert tuple(kind for item in fold(kinds) for kind in kinds_in(item)) == kinds
    assert traced_bodies(fold(kinds)) <= len(before) + len(unit) + len(after)


@given(st.text("KM", min_size=1, max_size=30), st.integers(1, 7), st.data())
def test_a_stage_plan_holds_every_layer_once_and_in_order(pattern, block, data):
    cfg = random_config(pattern, block, data.draw(st.integers(0, len(pattern))), 0)
    chunks = data.draw(st.integers(1, len(cfg.layers_of("moe")) or len(pattern)))
    plan = plan_stages(cfg, chunks)
    assert list(plan.layers[plan.layers != PADDING]) == list(range(plan.leading, len(pattern)))
    assert sum(plan.segments, ()) == sum(plan.template, ())
    starts = np.cumsum([0] + [len(segment) // 2 for segment in plan.segments])
    for (_, slot), layer in np.ndenumerate(plan.layers):
        if layer != PADDING:
            assert cfg.layers[layer] == plan.template[slot]
            assert layer % block or slot in starts


@pytest.mark.parametrize("chunks", [2, 4, 8, 12, 24])
def test_k3_needs_four_padding_layers(chunks):
    assert (plan_stages(ModelConfig(), chunks).layers == PADDING).sum() <= 4
