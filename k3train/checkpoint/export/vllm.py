"""A text model as vLLM takes it: the released `text_config` and `language_model`, each by itself.

vLLM asks the released architecture for an image processor, even in its text-only mode. Its name for the text
model means the older Kimi Linear to every other program, so this cannot be the only layout.
"""

from typing import Any, Literal

from k3train.checkpoint.hf.layout import PREFIX
from k3train.checkpoint.hf.plan import Plan
from k3train.errors import InputError

Layout = Literal["released", "vllm"]

# The release's list leaves these to a rule that vLLM has for the released architecture alone.
_ALSO_UNPACKED = [r"re:.*routed_expert_(down|up)_proj.*", r"re:.*block_sparse_moe\.gate$", "re:.*_res_proj$"]


def text_plan(planned: Plan) -> Plan:
    if not all(tensor.name.startswith(PREFIX) for tensor in planned):
        raise InputError(
            "--layout vllm is for text models, and this one has a vision tower. Leave the flag out."
        )
    return {
        tensor: [entry._replace(name=entry.name.removeprefix(PREFIX)) for entry in stored]
        for tensor, stored in planned.items()
    }


def text_config(released: dict[str, Any]) -> dict[str, Any]:
    flat = released | released["text_config"] | {"architectures": ["KimiLinearForCausalLM"]}
    flat["auto_map"] = released["auto_map"]
    del flat["text_config"], flat["language_model_only"]
    if found := flat.get("quantization_config"):
        flat["quantization_config"] = found | {"ignore": found["ignore"] + _ALSO_UNPACKED}
    return flat
