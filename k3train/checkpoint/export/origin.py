"""The Hugging Face directory that a model came from, and which of its files an export passes on."""

import dataclasses
import re
from typing import Any

from etils import epath

from k3train import storage
from k3train.checkpoint.base import find_base
from k3train.checkpoint.hf.config import CONFIG, read_json, read_model_config
from k3train.checkpoint.source import ModelSource, open_source
from k3train.config.model import ModelConfig
from k3train.console import log
from k3train.errors import InputError
from k3train.tokenizers.base import Tokenizer

# Weights, hidden files, and what describes how the weights are stored.
_STALE = re.compile(
    r".*\.(safetensors|bin|pt|pth|ckpt|gguf|h5|msgpack|onnx|npz|index\.json)|\..*"
    r"|(adapter_|.*quant.*_)?config\.json"
)
_MOST_BYTES = 10**8


@dataclasses.dataclass(frozen=True)
class Origin:
    config: dict[str, Any] = dataclasses.field(default_factory=dict)
    files: dict[str, bytes] = dataclasses.field(default_factory=dict)
    path: epath.Path | None = None
    learnt_xtml: bool = False
    """Whether a run has since trained the model on conversations, as k3train writes them."""

    def json(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        return read_json(self.path / name) if self.path and name in self.files else {}


def _side_files(folder: epath.Path) -> dict[str, bytes]:
    files, left = {}, []
    for path in storage.listing(folder):
        if _STALE.fullmatch(path.name):
            continue
        if (
            storage.exists(path)
            and (info := storage.info(path))["type"] == "file"
            and info["size"] <= _MOST_BYTES
        ):
            files[path.name] = storage.read_bytes(path)
        else:
            left.append(path.name)
    if left:
        log.warning(f"Folders and files over 100 MB are not passed on from {folder}: {', '.join(left)}.")
    return files


def _trunk(cfg: ModelConfig) -> ModelConfig:
    """Without what a run may add."""
    return dataclasses.replace(cfg.simplified(), vocab_size=2, mtp_layers=0, draft=False, vision=None)


def find_origin(source: ModelSource, cfg: ModelConfig, tokenizer: Tokenizer | None) -> Origin:
    """`source` itself, or the directory that its runs started from. Empty if there is none any more."""
    learnt_xtml, seen = False, set[str]()
    while source.steps:
        metadata = source.metadata()
        if tokenizer and metadata.has_run and metadata.config["objective"] != "draft":
            learnt_xtml |= source.chats(tokenizer)
        if not (start := metadata.progress.get("init_from")) or start in seen:
            return Origin()
        seen.add(start)
        try:
            source = find_base(source.steps[0], metadata).source if metadata.base else open_source(start)
            if source.steps:
                source.metadata()
            elif _trunk(read_model_config(source.path / CONFIG, tower=False)) != _trunk(cfg):
                raise InputError("it now holds another model")
        except InputError as error:
            log.warning(
                f"No side files are passed on from {start}, where this model's training began: {error}"
            )
            return Origin()
    return Origin(read_json(source.path / CONFIG), _side_files(source.path), source.path, learnt_xtml)
