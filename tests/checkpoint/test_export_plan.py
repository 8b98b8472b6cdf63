"""The exporter's plan, against a listing of the release that shares no code with it."""

import pytest

from k3train.checkpoint.hf.config import read_model_config
from k3train.checkpoint.hf.plan import plan, shards, total_bytes
from k3train.errors import InputError
from tests.toys import config
from tests.vectors import REFERENCE

RELEASED_TENSORS, RELEASED_BYTES = 497_220, 1_560_860_324_864
WIDTHS = {"U8": 1, "BF16": 2, "F32": 4}


def listed(prefix, *rows):
    """A row is names, a shape and maybe a type. A name that ends in `!` takes no `.weight`."""
    return {
        prefix + (name[:-1] if name.endswith("!") else f"{name}.weight"): (*(dtype or ["BF16"]), shape)
        for names, shape, *dtype in rows
        for name in names.split()
    }


def released_layer(number):
    layer = f"language_model.model.layers.{number}."
    found = listed(
        layer,
        ("input_layernorm post_attention_layernorm self_attention_res_norm mlp_res_norm", (7168,)),
        ("self_attention_res_proj mlp_res_proj", (1, 7168)),
        ("self_attn.g_proj", (12288, 7168)),
        ("self_attn.o_proj", (7168, 12288)),
    )
    if number % 4 == 3 or number == 92:
        found |= listed(
            f"{layer}self_attn.",
            ("q_a_proj", (1536, 7168)),
            ("q_a_layernorm", (1536,)),
            ("q_b_proj", (18432, 1536)),
            ("kv_a_proj_with_mqa", (576, 7168)),
            ("kv_a_layernorm", (512,)),
            ("kv_b_proj", (24576, 512)),
        )
    else:
        found |= listed(
            f"{layer}self_attn.",
            ("q_proj k_proj v_proj", (12288, 7168)),
            ("q_conv1d k_conv1d v_conv1d", (12288, 1, 4), "F32"),
            ("f_a_proj", (128, 7168)),
            ("f_b_proj", (12288, 128)),
            ("b_proj", (96, 7168)),
            ("A_log! o_norm", (128,), "F32"),
            ("dt_bias!", (12288,), "F32"),
        )
    if number == 0:
        return found | listed(
            f"{layer}mlp.", ("gate_proj up_proj", (33792, 7168)), ("down_proj", (7168, 33792))
        )
    found |= listed(
        f"{layer}block_sparse_moe.",
        ("gate", (896, 7168)),
        ("gate.e_score_correction_bias!", (896,), "F32"),
        ("routed_expert_down_proj", (3584, 7168)),
        ("routed_expert_norm", (3584,)),
        ("routed_expert_up_proj", (7168, 3584)),
        ("shared_experts.gate_proj shared_experts.up_proj", (6144, 7168)),
        ("shared_experts.down_proj", (7168, 6144)),
    )
    for expert in range(896):
        found |= listed(
            f"{layer}block_sparse_moe.experts.{expert}.",
            ("w1.weight_packed! w3.weight_packed!", (3072, 1792), "U8"),
            ("w1.weight_scale! w3.weight_scale!", (3072, 112), "U8"),
            ("w2.weight_packed!", (3584, 1536), "U8"),
            ("w2.weight_scale!", (3584, 96), "U8"),
        )
    return found


def released_vision():
    found = listed(
        "vision_tower.",
        ("patch_embed.proj", (1024, 3, 14, 14)),
        ("patch_embed.pos_emb", (64, 64, 1024)),
        ("encoder.final_layernorm", (1024,)),
    )
    for number in range(27):
        found |= listed(
            f"vision_tower.encoder.blocks.{number}.",
            ("norm0 norm1", (1024,)),
            ("wqkv", (4608, 1024)),
            ("wo", (1024, 1536)),
            ("mlp.fc0", (4096, 1024)),
            ("mlp.fc1", (1024, 4096)),
        )
    return found | listed(
        "mm_projector.", ("proj.0", (4096, 4096)), ("proj.2", (7168, 4096)), ("post_norm", (7168,))
    )


def test_the_plan_for_the_released_config_is_the_release():
    want = released_vision() | listed(
        "language_model.",
        ("model.embed_tokens lm_head", (163840, 7168)),
        ("model.norm model.output_attn_res_norm", (7168,)),
        ("model.output_attn_res_proj", (1, 7168)),
    )
    for number in range(93):
        want |= released_layer(number)
    planned = plan(read_model_config(REFERENCE / "k3-config.json"), "mxfp4")
    got = {name: (dtype, shape) for stored in planned.values() for name, dtype, shape in stored}
    assert len(got) == RELEASED_TENSORS
    assert sorted(name for name in got | want if got.get(name) != want.get(name))[:5] == []
    assert total_bytes(planned) == RELEASED_BYTES


def test_shards_keep_to_their_size_and_align_every_tensor():
    planned = plan(config(model__hidden_size=33).model, "mxfp4")
    files = shards(planned, 10_000)
    assert sorted(tensor for shard in files.values() for tensor in shard) == sorted(planned)
    for shard in files.values():
        assert total_bytes(shard) <= 10_000 or len(shard) == 1
        offset = 0
        for entry in (entry for stored in shard.values() for entry in stored):
            assert offset % WIDTHS[entry.dtype] == 0
            offset += entry.nbytes


@pytest.mark.parametrize(
    ("key", "value"),
    [("moe_intermediate_size", 48), ("routed_expert_hidden_size", 16), ("first_k_dense_replace", 4)],
)
def test_experts_that_cannot_be_packed_are_refused_by_name(key, value):
    model = config(**{f"model__{key}": value}).model
    assert plan(model, "bf16")
    with pytest.raises(InputError, match=f"model.{key}"):
        plan(model, "mxfp4")
