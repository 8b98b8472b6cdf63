"""Decides what kind of source a path names, and opens it."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from k3train import storage
from k3train.config.schema import Config
from k3train.data.formats import hub
from k3train.data.formats.documents import read_documents
from k3train.data.formats.files import InputFile
from k3train.data.formats.readers import ARCHIVE, format_of
from k3train.data.formats.splits import ALL, TRAIN, VALIDATION, Choice, files_to_score
from k3train.data.images import sets as image_sets
from k3train.data.images.rows import ImagePacking, ImageRows
from k3train.data.images.store import open_images
from k3train.data.loader.holdout import Holdout
from k3train.data.sources import store
from k3train.data.sources.base import DataSource, MemorySource
from k3train.data.sources.media import media_ids
from k3train.data.sources.megatron import MegatronSource
from k3train.data.sources.sides import by_content, draws_of
from k3train.data.sources.stdlib import StandardLibrary
from k3train.data.sources.tokenizing import Tokenized, tokenize, tokenize_batches
from k3train.errors import InputError
from k3train.tokenizers.base import Tokenizer

# Raw documents are tokenised into memory by every host, at every start.
MAX_RAW_BYTES = 2**30
_SLOW_BYTES = 2**25

logger = logging.getLogger(__name__)


def checked_fitting(path: str, tokenizer: Tokenizer, packing: ImagePacking | None) -> ImagePacking:
    """For a source that has images."""
    if packing is None:
        raise InputError(f"{path} has images, which need model.vision, and the objective pretrain or sft.")
    if (ours := packing.vision.media_placeholder_token_id) != (theirs := media_ids(tokenizer)[2]):
        raise InputError(
            f"model.vision.media_placeholder_token_id: is {ours}. Set it to the tokenizer's, {theirs}."
        )
    return packing


def with_sides(packing: ImagePacking, text: DataSource) -> ImagePacking:
    """For rows that hold out this text's documents by their content, if it has their draws."""
    if text.draws is None or not packing.held_out:
        return packing
    return dataclasses.replace(packing, sides=by_content(text, packing.held_out, may_cut=False))


def _megatron_prefix(path: str) -> str | None:
    if path.endswith((".bin", ".idx")) and storage.exists(path[:-4] + ".idx"):
        return path[:-4]
    has_files = any(storage.exists(path + suffix) for suffix in (".bin", ".idx"))
    return path if has_files and not storage.exists(path) else None


def _store_at(given: str, split: str) -> tuple[epath.Path, dict[str, Any]] | None:
    """The store of the split that the path asks for, or else of `split`, or else of the only one."""
    choice = Choice.of(given)
    if hub.is_hub(given) or not (manifest := store.read_manifest(root := storage.as_path(choice.path))):
        return None
    splits = [TRAIN, VALIDATION] if manifest.get("validation") else [TRAIN]
    if choice.config or choice.split not in (None, *splits, *[ALL] * (splits == [TRAIN])):
        raise InputError(f"{given}: this token store holds only {' and '.join(splits)}, of one config.")
    if (choice.split or split) != VALIDATION or VALIDATION not in splits:
        return root, manifest
    if not (manifest := store.read_manifest(root / store.VALIDATION)):
        raise InputError(f"{root / store.VALIDATION} is missing. Copy the whole token store again.")
    return root / store.VALIDATION, manifest


class Opened(NamedTuple):
    source: DataSource
    validation: DataSource | None = None  # its own split


@dataclasses.dataclass(frozen=True)
class Opener:
    """`run` is the config of one stage, for the sources that pack their own rows. It implies `packing`."""

    tokenizer: Tokenizer
    text_field: str
    run: Config | None = None
    packing: ImagePacking | None = None
    by_content: bool = True

    @property
    def _is_chat(self) -> bool:
        run = self.run
        return bool(
            run and (run.data.format == "chat" or (run.data.format, run.objective) == ("auto", "sft"))
        )

    @property
    def _packing(self) -> ImagePacking | None:
        run = self.run
        if run and run.model.vision and run.reads_images:
            return ImagePacking(run.model.vision, run.train.seq_len, run.data.held_out)
        return self.packing

    def _holding_nothing_out(self) -> "Opener":
        if not self.run:
            return self
        data = dataclasses.replace(self.run.data, held_out=0.0)
        return dataclasses.replace(self, run=dataclasses.replace(self.run, data=data))

    def _fitting_for(self, path: str, text: DataSource) -> ImagePacking:
        packing = checked_fitting(path, self.tokenizer, self._packing)
        return with_sides(packing, text) if self.by_content else packing

    def _in_memory(self, path: str, data: Tokenized, draws: np.ndarray | None) -> DataSource:
        assert draws is None or len(draws) == len(data.ends)
        text = MemorySource(data, self.tokenizer.eos_id, draws)
        return ImageRows(text, data.media, self._fitting_for(path, text)) if data.media.frames else text

    def _documents(self, path: str, files: Sequence[InputFile]) -> DataSource:
        too_large = InputError(
            f"{path} is more than {MAX_RAW_BYTES / 2**30:g} GiB, too much to tokenise at every start. Make a "
            f"token store with `k3train prepare {path} --out DIR`, and train on that."
        )
        if (size := sum(file.size for file in files)) > MAX_RAW_BYTES:
            raise too_large
        if size > _SLOW_BYTES:
            logger.info("Tokenising %s. `k3train prepare` would do this once, not at every start.", path)
        if self._packing is None and _holds_too_much(files, self.text_field):
            raise too_large
        parts, draws, characters = [], [], 0
        batches = read_documents(files, self.text_field, images=self._packing is not None)
        for batch, tokenized in tokenize_batches(batches, self.tokenizer):
            parts.append(tokenized)
            draws.append(draws_of(batch.texts))
            if (characters := characters + sum(map(len, batch.texts))) > MAX_RAW_BYTES:
                raise too_large
        if not characters:
            raise InputError(f"{path} holds no text.")
        return self._in_memory(path, Tokenized.join(parts), np.concatenate(draws))

    def _files(self, path: str, files: Sequence[InputFile]) -> DataSource:
        if self.run and self._is_chat:
            from k3train.data.sources.conversations import open_conversations

            return open_conversations(path, self.tokenizer, self.run, files, by_count=not self.by_content)
        return self._documents(path, files)

    def _store(self, root: epath.Path, manifest: dict[str, Any]) -> DataSource:
        text = store.TokenStore(root, manifest, self.tokenizer)
        if manifest.get("images"):
            return open_images(root, manifest, text, self._fitting_for(str(root), text))
        return text

    def _made_here(self, path: str | None) -> DataSource | None:
        if path and path.startswith(image_sets.PREFIX):
            checked_fitting(path, self.tokenizer, self._packing)
            documents, is_digits = list(image_sets.documents_of(path)), path == image_sets.DIGITS
            # The digits never change, but their PNG files do with Pillow's version.
            draws = None if is_digits else draws_of(documents)
            source = self._in_memory(path, tokenize(documents, self.tokenizer), draws)
            source.has_answers = is_digits
            return source
        if self.run and path and path.startswith("task:"):
            from k3train.data.sources.synthetic import open_task

            return open_task(path, self.tokenizer, self.run)
        if path is None and self._is_chat:
            raise InputError(
                "data.path: there are no default conversations. Name a file of them, with a line for each "
                'such as {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": '
                '"Hello"}]}.'
            )
        return StandardLibrary(self.tokenizer) if path is None else None

    def _refuse_as_chat(self, path: str) -> None:
        if self._is_chat:
            raise InputError(
                f"{path} holds tokenised documents, not conversations. Give the JSON or Parquet files of the "
                "conversations themselves; or, to train on plain documents, set data.format=text."
            )

    def _megatron(self, path: str) -> DataSource | None:
        if hub.is_hub(path) or not (prefix := _megatron_prefix(str(storage.as_path(path)))):
            return None
        self._refuse_as_chat(path)
        if storage.is_bucket(prefix):
            raise InputError(
                f"{path}: Megatron files are mapped into memory. Copy them to a disk, or mount the bucket."
            )
        return MegatronSource(prefix, self.tokenizer)

    def to_score(self, path: str | None) -> DataSource:
        """Whole. Of a data set with several splits, `validation`."""
        whole = self._holding_nothing_out()
        if source := whole._made_here(path):
            return source
        assert path is not None
        if found := _store_at(path, VALIDATION):
            self._refuse_as_chat(path)
            return whole._store(*found)
        return self._megatron(path) or whole._files(path, files_to_score(path))

    def to_train_on(self, name: str, path: str | None, reserve: Holdout) -> Opened:
        if source := self._made_here(path):
            return Opened(source)
        assert path is not None
        whole = self._holding_nothing_out()
        if found := _store_at(path, TRAIN):
            self._refuse_as_chat(path)
            has_split = found[1].get("validation")
            reserve.check_store(name, path, *found, source := (whole if has_split else self)._store(*found))
            return Opened(source, self.to_score(str(found[0])) if has_split else None)
        if source := self._megatron(path) or reserve.as_begun(name, path, lambda x: self._files(path, x)):
            return Opened(source)
        train, validation = reserve.files(path)
        if not validation:
            return Opened(self._files(path, train))
        return Opened(whole._files(path, train), whole._files(f"{path}#split={VALIDATION}", validation))


def _holds_too_much(files: Sequence[InputFile], text_field: str) -> bool:
    """A small compressed file can hold much text, which is counted before any of it is kept."""
    packed = [x for x in files if ARCHIVE.search(x.path.lower()) or format_of(x.path) in ("Parquet", "Arrow")]
    characters = 0
    for batch in read_documents(packed, text_field):
        if (characters := characters + sum(map(len, batch.texts))) > MAX_RAW_BYTES:
            return True
    return False


def open_for_eval(
    path: str | None,
    tokenizer: Tokenizer,
    text_field: str,
    run: Config | None = None,
    packing: ImagePacking | None = None,
) -> DataSource:
    """A source to score."""
    return Opener(tokenizer, text_field, run, packing).to_score(path)
