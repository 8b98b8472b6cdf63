"""The released `quantization_config`, which is the one kind that we write and read."""

import json
from collections.abc import Iterator
from typing import Any, Literal

from k3train.config.qat import GROUP

Format = Literal["bf16", "f32", "mxfp4"]

_FORMAT = "mxfp4-pack-quantized"
_WEIGHTS: dict[str, Any] = {
    "actorder": None,
    "block_structure": None,
    "dynamic": False,
    "group_size": GROUP,
    "num_bits": 4,
    "observer": "minmax",
    "observer_kwargs": {},
    "scale_dtype": "torch.uint8",
    "strategy": "group",
    "symmetric": True,
    "type": "float",
    "zp_dtype": None,
}
_GROUP = {
    "format": _FORMAT,
    "input_activations": None,
    "output_activations": None,
    "targets": ["Linear"],
    "weights": _WEIGHTS,
}
QUANTIZATION_CONFIG = {
    "config_groups": {"group_0": _GROUP},
    "format": _FORMAT,
    "global_compression_ratio": None,
    "ignore": [
        "re:.*self_attn.*",
        "re:.*shared_experts.*",
        r"re:.*mlp\.(gate|up|gate_up|down)_proj.*",
        "re:.*lm_head.*",
        "re:.*vision_tower.*",
        "re:.*mm_projector.*",
    ],
    "kv_cache_scheme": None,
    "quant_method": "compressed-tensors",
    "quantization_status": "compressed",
}


def _differences(path: str, found: Any, ours: dict[str, Any], names: str) -> Iterator[str]:
    if not isinstance(found, dict):
        yield f"{path} must be a JSON object"
        return
    for name in names.split():
        theirs, wanted = found.get(name), ours.get(name)
        if theirs != wanted and (theirs or wanted):
            yield f"{path}.{name} is {json.dumps(theirs)}, but only {json.dumps(wanted)} is supported"


def unsupported_quantization(found: Any) -> Iterator[str]:
    """Looks only at what changes the model's output. Which tensors are packed shows in their names."""
    path, names = "quantization_config", "quant_method format kv_cache_scheme transform_config"
    if problems := list(_differences(path, found, QUANTIZATION_CONFIG, names)):
        yield from problems
    elif not isinstance(groups := found.get("config_groups"), dict):
        yield f"{path}.config_groups must be a JSON object"
    else:
        for name, group in groups.items():
            where = f"{path}.config_groups.{name}"
            yield from _differences(where, group, _GROUP, "input_activations output_activations")
            if isinstance(group, dict):
                names = "type num_bits group_size strategy symmetric"
                yield from _differences(f"{where}.weights", group.get("weights"), _WEIGHTS, names)
