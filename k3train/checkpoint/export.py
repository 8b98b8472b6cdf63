"""Writes stored weights of any kind in the released Hugging Face layout, one tensor at a time."""

import dataclasses
import json
import logging
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from etils import epath

from k3train import storage
from k3train.checkpoint import destination
from k3train.checkpoint.export_plan import Format, Plan, plan, shards, total_bytes
from k3train.checkpoint.load import Source, open_source
from k3train.checkpoint.released import Tensor
from k3train.checkpoint.released_config import CONFIG, inherited_keys, released_config, token_ids
from k3train.checkpoint.released_reader import INDEX
from k3train.checkpoint.slices import SliceReader
from k3train.checkpoint.tensor_files import DTYPES, Entry, header
from k3train.config.qat import QatConfig
from k3train.data.tokenizer_files import tokenizer_files
from k3train.errors import InputError
from k3train.ops import mx

log = logging.getLogger(__name__)
_encode = jax.jit(mx.encode, static_argnums=(1, 2))
_round = jax.jit(mx.fake_quantize, static_argnums=(1, 2))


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


def _json(content: dict[str, Any]) -> str:
    return json.dumps(content, indent=2, sort_keys=True) + "\n"


def _reader(source: Source) -> Callable[[Tensor], np.ndarray]:
    if source.steps:
        return SliceReader(source.path).read
    source.released.report_unused()
    return source.released.read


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
        x = np.asarray(_round(x, mx.FP4, qat.weight_rule))
    if max(x.max(), -x.min()) > float(jax.dtypes.finfo(DTYPES[entry.dtype]).max):
        raise InputError(f"{tensor.name} is too large for bfloat16. Use --format f32.")
    return [x.astype(DTYPES[entry.dtype])]


def _write_shard(
    path: epath.Path, shard: Plan, read: Callable[[Tensor], np.ndarray], qat: QatConfig | None
) -> None:
    with destination.create(path) as file:
        file.write(header(entry for stored in shard.values() for entry in stored))
        for tensor, stored in shard.items():
            for x in _stored(tensor, read(tensor), stored[0], qat):
                file.write(x.reshape(-1).view(np.uint8).data)


def _export(source: Source, out: epath.Path, format: Format, shard_bytes: int) -> Exported:
    cfg, qat, tokenizer = source.model_config(), source.qat(), source.tokenizer()
    planned = plan(cfg, format)
    files, size = shards(planned, shard_bytes), total_bytes(planned)
    if format == "mxfp4" and not qat:
        log.warning(f"{source.path} was not trained with QAT, so rounding its experts to MXFP4 changes it.")
        qat = QatConfig(start_step=0)
    if format == "f32" and qat and source.steps:
        log.warning(
            "f32 keeps the experts' master weights. k3train rounds them as QAT does when it runs them, but "
            "other programs will not: give those bf16 or mxfp4, which hold the rounded values."
        )
    if cfg.mtp_layers:
        log.info("The MTP layer is left out, as it is from the released model.")
    if tokenizer is None:
        log.warning(f"{source.path} holds no tokenizer, so the export has none.")
    extra = (token_ids(tokenizer) if tokenizer else {}) | (
        {} if source.steps else inherited_keys(source.path / CONFIG)
    )
    weight_map = {entry.name: name for name in files for stored in files[name].values() for entry in stored}
    texts = (tokenizer_files(tokenizer) if tokenizer else {}) | {
        INDEX: _json({"metadata": {"total_size": size}, "weight_map": weight_map}),
        CONFIG: _json(released_config(cfg, format, qat, extra)),
    }
    read = _reader(source)
    with destination.staged(out, [*files, *texts], size) as folder:
        for name, shard in files.items():
            log.info(f"Writing {name} ({total_bytes(shard) / 1e6:,.1f} MB).")
            _write_shard(folder / name, shard, read, qat)
        for name, text in texts.items():
            with destination.create(folder / name) as file:
                file.write(text.encode())
    return Exported(str(source.path), str(out), format, qat is not None, len(weight_map), size, len(files))


def export(
    src: str | os.PathLike, out: str | os.PathLike, format: Format, shard_bytes: int = 5 * 10**9
) -> Exported:
    """`src` is a workdir (its newest good step), one step's folder or a Hugging Face directory."""
    source, path = open_source(src), storage.as_path(out)
    destination.refuse_if_taken(path)
    return source.from_newest(lambda step: _export(step, path, format, shard_bytes))
