"""What commands call SRC, as far as it can be read without JAX: its steps, model section and tokenizer."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from etils import epath

from k3train import storage
from k3train.checkpoint.hf.config import CONFIG, inherited_keys, listed_ids, read_json, read_model_config
from k3train.checkpoint.metadata import METADATA, Metadata, read_metadata, read_tokenizer
from k3train.checkpoint.steps import whole_steps
from k3train.config.model import ModelConfig
from k3train.config.qat import QatConfig
from k3train.config.schema import trains_on_chats
from k3train.console import log
from k3train.errors import Damaged, InputError
from k3train.tokenizers.base import Tokenizer
from k3train.tokenizers.load import SAVED_TOKENIZER, load_tokenizer

if TYPE_CHECKING:
    from k3train.checkpoint.hf.reader import ReleasedReader

Result = TypeVar("Result")
END_OF_MESSAGE = "<|end_of_msg|>"


@dataclasses.dataclass(frozen=True)
class ModelSource:
    """A workdir, one step's folder, a model from `k3train.save`, or a Hugging Face directory."""

    path: epath.Path
    steps: list[epath.Path]
    """Newest first. Empty for a Hugging Face directory."""

    @functools.cached_property
    def released(self) -> "ReleasedReader":
        """For a Hugging Face directory only."""
        from k3train.checkpoint.hf.reader import ReleasedReader

        return ReleasedReader(self.path)

    def from_newest(self, read: Callable[["ModelSource"], Result]) -> Result:
        """`read` of the newest step that it does not find damaged, so that all it reads is of one step."""
        if not self.steps:
            return read(self)
        for step in self.steps[:-1]:
            try:
                return read(ModelSource(step, [step]))
            except Damaged as error:
                log.warning(f"Skipping a damaged checkpoint: {error}")
        return read(ModelSource(self.steps[-1], self.steps[-1:]))

    def metadata(self) -> Metadata:
        """Not for a Hugging Face directory."""
        return self.from_newest(lambda step: read_metadata(step.path))

    def has_run(self) -> bool:
        return bool(self.steps) and self.metadata().has_run

    def model_config(self) -> ModelConfig:
        """Refused if it names code that is not trusted."""
        if not self.steps:
            has_tower = read_json(self.path / CONFIG).get("vision_config") is not None
            return self.released.cfg if has_tower else read_model_config(self.path / CONFIG)
        return self.metadata().model

    def qat(self) -> QatConfig | None:
        """The rules that the model runs under, if it was trained with QAT or is stored as MXFP4."""
        return self.metadata().qat if self.steps else self.released.qat

    def is_packed(self) -> bool:
        """Whether its routed experts are stored as MXFP4, or were held so under its adapter."""
        return self.metadata().tuning.packed if self.steps else self.released.packed

    def end_ids(self) -> set[int]:
        """Those at which a Hugging Face directory's config says that a sample ends."""
        found = [] if self.steps else inherited_keys(self.path / CONFIG).get("eos_token_id")
        return {x for x in listed_ids(found) if x >= 0}

    def chats(self, tokenizer: Tokenizer) -> bool:
        """Whether the model was last trained on conversations, and so ends a sample with its message."""
        if (end := tokenizer.specials.get(END_OF_MESSAGE)) is None or not self.steps:
            return end in self.end_ids()
        if not (metadata := self.metadata()).has_run:
            return metadata.config["chats"]
        objective, format = metadata.config["objective"], metadata.config["data"]["format"]
        if objective == "draft" and metadata.progress.get("init_from"):  # Only the MTP layer was trained.
            with contextlib.suppress(InputError):  # That source may have been moved since.
                return open_source(metadata.progress["init_from"]).chats(tokenizer)
        return trains_on_chats(objective, format)

    def tokenizer(self) -> Tokenizer | None:
        """None if it holds none, as a saved model or a Hugging Face directory may."""
        if self.steps and self.metadata().tokenizer_sha256:
            return self.from_newest(lambda step: read_tokenizer(step.path, read_metadata(step.path)))
        names = (SAVED_TOKENIZER, "tokenizer.json", "tiktoken.model")
        has_one = any(storage.exists(self.path / name) for name in names)
        return load_tokenizer(str(self.path)) if has_one else None


def open_source(src: str | os.PathLike) -> ModelSource:
    path = storage.as_path(src)
    if not storage.is_dir(path):
        raise InputError(
            f"{path}: no such folder; give a workdir, one of its steps or a Hugging Face directory"
        )
    if storage.is_dir((path / METADATA).parent) and storage.is_dir(path / "weights"):
        return ModelSource(path, [path])
    folder = path / "checkpoints"
    steps = [folder / str(step) for step in reversed(whole_steps(folder))]
    if not steps and not storage.exists(path / CONFIG):
        raise InputError(f"{path} holds neither a whole checkpoint nor a Hugging Face config.json")
    return ModelSource(path, steps)


def open_tokenizer(name: str | os.PathLike) -> Tokenizer:
    """That of a stored model, or anything that `data.tokenizer` takes."""
    try:
        source = None if name == "bytes" else open_source(name)
    except InputError:  # It names a tokenizer, not a model.
        source = None
    return (source.tokenizer() if source else None) or load_tokenizer(os.fspath(name))
