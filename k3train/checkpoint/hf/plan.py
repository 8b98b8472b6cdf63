"""What an export will hold, worked out from the model section alone."""

from k3train.checkpoint.hf.layout import Tensor, released_tensors
from k3train.checkpoint.hf.quantization import Format
from k3train.checkpoint.hf.tensor_files import DTYPES, Entry
from k3train.config.model import ModelConfig
from k3train.config.qat import GROUP, mx_problems
from k3train.errors import InputError

Plan = dict[Tensor, list[Entry]]

_ALWAYS_F32 = ("_conv1d.weight", ".A_log", ".dt_bias", ".o_norm.weight", ".e_score_correction_bias")


def entries(tensor: Tensor, format: Format) -> list[Entry]:
    """How the files hold one tensor."""
    name, shape = tensor.name, tensor.shape
    if format == "mxfp4" and tensor.is_routed:
        return [
            Entry(f"{name}_packed", "U8", (shape[0], shape[1] // 2)),
            Entry(f"{name}_scale", "U8", (shape[0], shape[1] // GROUP)),
        ]
    return [Entry(name, "F32" if format == "f32" or name.endswith(_ALWAYS_F32) else "BF16", shape)]


def plan(cfg: ModelConfig, format: Format) -> Plan:
    if not cfg.attention_residuals:
        raise InputError("model.attention_residuals is false, and the released layout has no such model.")
    if format == "mxfp4" and (problems := list(mx_problems(cfg))):
        raise InputError(f"--format mxfp4: {'; '.join(problems)}. Use bf16 or f32.")
    return {tensor: entries(tensor, format) for tensor in released_tensors(cfg)}


def total_bytes(planned: Plan) -> int:
    return sum(entry.nbytes for stored in planned.values() for entry in stored)


def shards(planned: Plan, most_bytes: int) -> dict[str, Plan]:
    """The plan cut into files, by name. A tensor of more than `most_bytes` has a file to itself."""
    groups: list[list[Tensor]] = []
    room = 0
    for tensor, stored in planned.items():
        size = sum(entry.nbytes for entry in stored)
        if size > room:
            groups.append([])
            room = most_bytes
        groups[-1].append(tensor)
        room -= size
    # Files have no gaps, so only with the widest types first is each tensor aligned for those who map it.
    return {
        f"model-{number:05d}-of-{len(groups):06d}.safetensors": {
            tensor: planned[tensor]
            for tensor in sorted(group, key=lambda tensor: -DTYPES[planned[tensor][0].dtype].itemsize)
        }
        for number, group in enumerate(groups, 1)
    }
