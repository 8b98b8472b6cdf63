"""The released names of the vision tower's tensors, and the released `vision_config`."""

import dataclasses
import json
from collections.abc import Iterator
from typing import Any

from k3train.config.vision import VisionConfig

PREFIXES = ("vision_tower.", "mm_projector.")
BLOCKS = "vision.tower.blocks."
PLACEHOLDER_ID = "media_placeholder_token_id"

_NAMES = {
    "vision.tower.proj": "vision_tower.patch_embed.proj",
    "vision.tower.pos_emb": "vision_tower.patch_embed.pos_emb",
    "vision.tower.final_layernorm": "vision_tower.encoder.final_layernorm",
    "vision.projector.proj0": "mm_projector.proj.0",
    "vision.projector.proj2": "mm_projector.proj.2",
    "vision.projector.post_norm": "mm_projector.post_norm",
}
# Features that have one value in K3, which is the only one that we implement.
_FIXED = {
    "activation_func": "gelu_pytorch_tanh",
    "attn_bias": False,
    "linear_bias": False,
    "merge_kernel_size": [2, 2],
    "merge_type": "sd2_tpool",
    "mlp_type": "mlp2",
    "mm_projector_type": "patchmergerv2",
    "norm_type": "rmsnorm",
    "patch_embed_proj_bias": False,
    "pos_emb_interpolation_mode": "bilinear",
    "pos_emb_type": "divided_fixed",
    "projector_hidden_act": "gelu",
}
_OURS = "k3train_max_patches"
_SIZES = [f.name for f in dataclasses.fields(VisionConfig) if f.name not in (PLACEHOLDER_ID, "max_patches")]


def tensor_names(cfg: VisionConfig, path: str) -> dict[tuple[int, ...], str]:
    if not path.startswith(BLOCKS):
        return {(): f"{_NAMES[path]}.weight"}
    name = path.removeprefix(BLOCKS).replace("fc", "mlp.fc")
    return {(i,): f"vision_tower.encoder.blocks.{i}.{name}.weight" for i in range(cfg.vt_num_hidden_layers)}


def vision_problems(whole: dict[str, Any], text_width: Any) -> Iterator[str]:
    """Those of a `config.json` that has a `vision_config`."""
    if not isinstance(found := whole["vision_config"], dict):
        yield "vision_config must be a JSON object"
        return
    missing = [f"vision_config.{name}" for name in _SIZES if name not in found]
    if missing := missing + [PLACEHOLDER_ID] * (PLACEHOLDER_ID not in whole):
        yield f"lacks {', '.join(missing)}"
    widths = {"mm_hidden_size": found.get("vt_hidden_size"), "text_hidden_size": text_width}
    for name, value in (_FIXED | widths).items():
        if found.get(name, value) != value:
            theirs, ours = json.dumps(found[name]), json.dumps(value)
            yield f"vision_config.{name} is {theirs}, but only {ours} is supported"


def vision_section(whole: dict[str, Any]) -> dict[str, Any]:
    """The values of our `model.vision`, from a `config.json` that has no `vision_problems`."""
    found = whole["vision_config"]
    most = found.get(_OURS, VisionConfig.max_patches)
    return {name: found[name] for name in _SIZES} | {
        PLACEHOLDER_ID: whole[PLACEHOLDER_ID],
        "max_patches": most,
    }


def vision_keys(cfg: VisionConfig, text_width: int) -> dict[str, Any]:
    """What a tower adds to `config.json`."""
    found = _FIXED | {name: getattr(cfg, name) for name in _SIZES}
    found |= {"mm_hidden_size": cfg.vt_hidden_size, "text_hidden_size": text_width}
    if cfg.max_patches != VisionConfig.max_patches:
        found[_OURS] = cfg.max_patches
    return {"vision_config": found, PLACEHOLDER_ID: cfg.media_placeholder_token_id}
