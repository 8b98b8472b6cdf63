"""Writes stored weights of any kind in the released Hugging Face layout, one tensor at a time."""

import dataclasses
import functools
import hashlib
import json
import os
from collections import Counter
from collections.abc import Callable
from importlib import resources
from typing import Any

import jax
import numpy as np
from etils import epath

from k3train import __version__, storage
from k3train.checkpoint.export import destination
from k3train.checkpoint.export.origin import find_origin
from k3train.checkpoint.export.tokens import token_settings
from k3train.checkpoint.export.vllm import Layout, text_config, text_plan
from k3train.checkpoint.export.weights import open_weights, refuse_lossy_merge, rounded
from k3train.checkpoint.hf.config import CONFIG, MODELING, released_config
from k3train.checkpoint.hf.layout import Tensor
from k3train.checkpoint.hf.plan import Plan, plan, shards, total_bytes
from k3train.checkpoint.hf.quantization import Format
from k3train.checkpoint.hf.reader import INDEX
from k3train.checkpoint.hf.tensor_files import DTYPES, Entry, header
from k3train.checkpoint.metadata import digest
from k3train.checkpoint.source import ModelSource, open_source
from k3train.config.qat import QatConfig
from k3train.config.trust import trusting
from k3train.console import log
from k3train.errors import InputError, K3Error
from k3train.ops import mx

# Gives a tensor, and adds its share of each checksum to the counter.
Read = Callable[[Tensor, Counter[str]], np.ndarray]

_encode = jax.jit(mx.encode, static_argnums=(1, 2))


@dataclasses.dataclass(frozen=True)
class Exported:
    source: str
    """The step or the directory that was read."""
    out: str
    format: Format
    quantized: bool
    """Whether it loads to run as QAT runs it."""
    tensors: int
    bytes: int
    shards: int
    complete: bool = True
    """False while other processes have shards left to write."""


def _json(content: dict[str, Any]) -> bytes:
    return (json.dumps(content, indent=2, sort_keys=True) + "\n").encode()


def _stored(tensor: Tensor, x: np.ndarray, entry: Entry, qat: QatConfig | None) -> list[np.ndarray]:
    """The arrays that the files hold for `x`, the first of which is `entry`."""
    if not np.isfinite(x).all():
        raise InputError(f"{tensor.name} holds NaN or infinity. Export an earlier step.")
    if qat and tensor.is_routed and entry.dtype == "U8":
        return [np.asarray(part) for part in _encode(x, mx.FP4, qat.weight_rule)]
    if entry.dtype == "F32":
        return [x]
    if qat and tensor.is_routed:
        # Master weights in bfloat16 would round to other codes. The codes' own values fit in it exactly.
        x = np.asarray(rounded(x, mx.FP4, qat.weight_rule))
    if max(x.max(), -x.min()) > float(jax.dtypes.finfo(DTYPES[entry.dtype]).max):
        raise InputError(f"{tensor.name} is too large for bfloat16. Use --format f32.")
    return [x.astype(DTYPES[entry.dtype])]


def _header(shard: Plan) -> bytes:
    return header(entry for stored in shard.values() for entry in stored)


def _write_shard(
    staging: destination.Staging, name: str, shard: Plan, read: Read, qat: QatConfig | None
) -> None:
    sums: Counter[str] = Counter()
    with staging.create(name) as file:
        file.write(_header(shard))
        for tensor, stored in shard.items():
            for x in _stored(tensor, read(tensor, sums), stored[0], qat):
                file.write(x.reshape(-1).view(np.uint8).data)
    staging.note(name, sums)


def _all_sums(staging: destination.Staging, names: list[str]) -> Counter[str] | None:
    """The checksums of what every process has read, or None while a shard is missing."""
    total: Counter[str] = Counter()
    for name in reversed(names):
        if (sums := staging.done(name)) is None:
            return None
        total.update(sums)
    return total


def _export(
    source: ModelSource, out: epath.Path, format: Format, shard_bytes: int, part: slice, layout: Layout
) -> Exported:
    with trusting(True):  # Nothing is imported: `plan` refuses a user's sub-layer by its name.
        cfg, qat, tokenizer = source.model_config(), source.qat(), source.tokenizer()
    planned = text_plan(plan(cfg, format)) if layout == "vllm" else plan(cfg, format)
    files, size = shards(planned, shard_bytes), total_bytes(planned)
    if format == "mxfp4" and not qat:
        refuse_lossy_merge(source)
        log.warning(f"{source.path} was not trained with QAT, so rounding its experts to MXFP4 changes it.")
        qat = QatConfig(start_step=0)
    if format == "f32" and qat and source.steps:
        log.warning(
            "f32 keeps the experts' master weights. k3train and transformers round them as QAT does, but "
            "other programs will not: give those bf16 or mxfp4, which hold the rounded values."
        )
    if cfg.mtp_layers:
        log.info("The MTP layer is left out, as it is from the released model.")
    if tokenizer is None:
        log.warning(f"{source.path} holds no tokenizer, so the export has none.")
    origin = find_origin(source, cfg, tokenizer)
    extra, side_files = token_settings(source, origin, tokenizer)
    weight_map = {entry.name: name for name in files for stored in files[name].values() for entry in stored}
    config = released_config(cfg, format, qat, extra, origin.config)
    small = side_files | {
        f"{MODELING}.py": (resources.files(__package__) / "carried" / f"{MODELING}.py").read_bytes(),
        INDEX: _json({"metadata": {"total_size": size}, "weight_map": weight_map}),
        CONFIG: _json(text_config(config) if layout == "vllm" else config),
    }
    weights = open_weights(source)
    hashes = {name: hashlib.sha256(content).hexdigest() for name, content in small.items()}
    identity, names = digest([__version__, weights.identity, format, hashes]), list(files)
    sizes = {name: len(_header(shard)) + total_bytes(shard) for name, shard in files.items()}
    result = Exported(str(source.path), str(out), format, qat is not None, len(weight_map), size, len(files))
    if not names[part]:
        return dataclasses.replace(result, complete=False)
    with destination.staged(out, identity, sizes, is_shared=part.step > 1) as staging:
        left = [name for name in names[part] if staging.done(name) is None]
        if kept := len(names[part]) - len(left):
            log.info(f"Going on with an unfinished export: {kept} of {len(names[part])} shards are done.")
        staging.reserve(left)
        for name in left:
            log.info(f"Writing {name} ({sizes[name] / 1e6:,.1f} MB).")
            storage.retry(out, functools.partial(_write_shard, staging, name, files[name], weights.read, qat))
        if (sums := _all_sums(staging, names)) is not None:
            weights.check(sums)
            staging.publish(small)
        elif part.step == 1 and not staging.is_published():
            raise K3Error(f"Some shards of {out} were deleted or changed meanwhile. Run the command again.")
        return dataclasses.replace(result, complete=staging.is_published())


def export(
    src: str | os.PathLike,
    out: str | os.PathLike,
    format: Format,
    shard_bytes: int = 5 * 10**9,
    *,
    layout: Layout = "released",
    process_id: int = 0,
    num_processes: int = 1,
) -> Exported:
    """`src` is a workdir (its newest good step), one step's folder or a Hugging Face directory.

    Several processes each write their own shards, at any time. The last to finish completes the export.
    """
    if not 0 <= process_id < num_processes:
        raise InputError(
            f"--process-id {process_id} must be at least 0 and below --num-processes {num_processes}"
        )
    source, path, part = open_source(src), storage.as_path(out), slice(process_id, None, num_processes)
    if num_processes > 1:  # They could not agree on passing over a damaged step.
        source = ModelSource(source.path, source.steps[:1])
    else:
        destination.refuse_if_taken(path)
    return source.from_newest(lambda step: _export(step, path, format, shard_bytes, part, layout))
