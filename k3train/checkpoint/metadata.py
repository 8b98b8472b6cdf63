"""The JSON parts of a checkpoint, which can be read without a device."""

import dataclasses
import hashlib
import json
from typing import Any

from etils import epath

from k3train import storage
from k3train.config.model import ModelConfig
from k3train.config.parse import parse
from k3train.config.qat import QatConfig
from k3train.config.trust import trusted_model
from k3train.config.tuning import PACKED, LoraConfig, Tuning
from k3train.errors import Damaged, InputError, K3Error
from k3train.tokenizers.base import Tokenizer
from k3train.tokenizers.load import SAVED_TOKENIZER, tokenizer_from_json

# Version 2 is for what version 1 cannot hold: an adapter without its base, or packed experts.
FORMAT_VERSION = 2
METADATA = "run/run.json"
TOKENIZER = f"tokenizer/{SAVED_TOKENIZER}"


def digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _read_json(path: epath.Path) -> dict[str, Any]:
    try:
        return dict(json.loads(storage.read_bytes(path)))
    except storage.Refused:
        raise
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, TypeError, ValueError) as error:
        raise Damaged(f"{path} cannot be read: {error}") from error
    except OSError as error:  # It says nothing of the checkpoint, which must not be set aside.
        raise K3Error(f"{path} cannot be read: {error}") from error


@dataclasses.dataclass(frozen=True)
class Metadata:
    """All that a checkpoint holds beside its arrays and its tokenizer."""

    config: dict[str, Any]
    """For a model that was saved by itself, only `model`, `qat` and `chats`."""
    progress: dict[str, Any]
    """The trainer's own counters, data position and recovery state."""
    checksums: dict[str, dict[str, int]]
    """By folder, then by array."""
    tokenizer_sha256: str | None

    def to_json(self) -> dict[str, Any]:
        is_packed = any(name.endswith(PACKED) for name in self.checksums.get("weights", ()))
        version = FORMAT_VERSION if self.base or is_packed else 1
        return {"format_version": version, "sha256": digest(vars(self)), **vars(self)}

    @property
    def model(self) -> ModelConfig:
        """Refused if it names code that is not trusted. Keys that are newer than it take their defaults."""
        return trusted_model(parse(ModelConfig, self.config["model"], "model."))

    @property
    def tuning(self) -> Tuning:
        """The forms of its weights."""
        lora, qat = parse(LoraConfig, self.config.get("lora", {})), parse(QatConfig, self.config["qat"])
        return Tuning.of(lora, self.config.get("train", {}).get("freeze", ()), qat)

    @property
    def base(self) -> dict[str, Any] | None:
        """For an adapter, where the frozen weights are."""
        return self.progress.get("base")

    @property
    def has_run(self) -> bool:
        """False for a model that was saved by itself."""
        return "train" in self.config

    @property
    def qat(self) -> QatConfig | None:
        """The rules that this step was trained under, if it was quantised."""
        qat = parse(QatConfig, self.config["qat"], "qat.")
        return dataclasses.replace(qat, start_step=0) if qat.covers(self.progress["step"]) else None


def read_metadata(step: epath.Path) -> Metadata:
    saved = _read_json(step / METADATA)
    version, sha256 = saved.pop("format_version", None), saved.pop("sha256", None)
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(
            f"{step} has format version {version}; this k3train reads {FORMAT_VERSION}. Upgrade it."
        )
    if version not in (1, FORMAT_VERSION) or sha256 != digest(saved):
        raise Damaged(f"{step / METADATA} does not match its checksum")
    if not isinstance(saved.get("config"), dict):  # A string would name a file to run.
        raise Damaged(f"{step / METADATA} holds no config")
    return Metadata(**saved)


def read_tokenizer(step: epath.Path, metadata: Metadata) -> Tokenizer:
    saved = _read_json(step / TOKENIZER)
    if digest(saved) != metadata.tokenizer_sha256:
        raise Damaged(f"{step / TOKENIZER} does not match its checksum")
    return tokenizer_from_json(saved)
