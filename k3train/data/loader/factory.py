"""Decides what kind of source a path names, and opens it."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

from etils import epath

from k3train import storage
from k3train.config.schema import Config
from k3train.console import log
from k3train.data.formats import hub
from k3train.data.formats.documents import read_documents
from k3train.data.formats.files import InputFile
from k3train.data.formats.readers import ARCHIVE, format_of
from k3train.data.formats.splits import TRAIN, VALIDATION, files_to_score
from k3train.data.images import builtin
from k3train.data.images.chat import ChatImages
from k3train.data.images.rows import ImagePacking, ImageRows
from k3train.data.images.store import open_images
from k3train.data.loader.holdout import Holdout
from k3train.data.sources import chat_files, chat_store, megatron, store
from k3train.data.sources.base import DataSource, MemorySource
from k3train.data.sources.conversations import Conversations
from k3train.data.sources.media import media_ids
from k3train.data.sources.stdlib import StandardLibrary
from k3train.data.sources.synthetic import open_task
from k3train.data.sources.tokenizing import Tokenized, tokenize, tokenize_batches
from k3train.errors import InputError
from k3train.tokenizers.base import Tokenizer

# Raw documents are tokenised into memory by every host, at every start.
MAX_RAW_BYTES = 2**30
_SLOW_BYTES = 2**25
# What a store may hold: the format that `prepare` makes it with, and the setting that trains on it.
_HOLDINGS = {
    "documents": ("text", "data.format=text"),
    "conversations": ("chat", "the objective sft, or data.format=chat"),
    "pairs": ("pairs", "the objective dpo"),
}


def _holds_too_much(files: Sequence[InputFile], text_field: str) -> bool:
    """A small compressed file can hold much text, which is counted before any of it is kept."""
    packed = [x for x in files if ARCHIVE.search(x.path.lower()) or format_of(x.path) in ("Parquet", "Arrow")]
    sizes = (sum(map(len, batch.texts)) for batch in read_documents(packed, text_field))
    return any(total > MAX_RAW_BYTES for total in itertools.accumulate(sizes))


@dataclasses.dataclass(frozen=True)
class SourceFactory:
    tokenizer: Tokenizer
    text_field: str
    packing: ImagePacking | None = None  # without it, images are not read
    # The rest is for the sources that pack their own rows.
    seq_len: int = 0
    is_chat: bool = False
    held_out: float = 0.0
    by_content: bool = True  # False for a data position of version 1
    pairs: bool = False  # with `is_chat`: preference pairs, in place of conversations
    too_long: str = "trim"

    @classmethod
    def for_run(cls, run: Config, tokenizer: Tokenizer, text_field: str, by_content: bool) -> "SourceFactory":
        """`run` is the config of one stage."""
        vision = run.model.vision if run.reads_images else None
        packing = ImagePacking(vision, run.train.seq_len) if vision else None
        rows = run.train.seq_len, run.chats, run.data.held_out, by_content
        return cls(tokenizer, text_field, packing, *rows, run.objective == "dpo", run.data.too_long)

    def for_training(
        self, name: str, path: str | None, holdout: Holdout
    ) -> tuple[DataSource, DataSource | None]:
        """The source, and its own validation split if it has one."""
        if source := self._built_in(path):
            return source, None
        assert path is not None
        whole = dataclasses.replace(self, held_out=0.0)
        if found := store.find(path, TRAIN):
            has_split = found[1].get("validation")
            source = (whole if has_split else self)._store(path, *found)
            holdout.check_store(name, path, *found, source)
            return source, self.for_eval(str(found[0])) if has_split else None
        if source := self._megatron(path) or holdout.unsplit_source(name, path, self._files):
            return source, None
        train, validation = holdout.files(path)
        if not validation:
            return self._files(path, train), None
        return whole._files(path, train), whole._files(f"{path}#split={VALIDATION}", validation)

    def for_eval(self, path: str | None) -> DataSource:
        """With nothing held out. Of a data set with several splits, `validation`."""
        whole = dataclasses.replace(self, held_out=0.0)
        if source := whole._built_in(path):
            return source
        assert path is not None
        if found := store.find(path, VALIDATION):
            return whole._store(path, *found)
        return self._megatron(path) or whole._files(path, files_to_score(path))

    def _built_in(self, path: str | None) -> DataSource | None:
        if self.pairs and (path is None or path.startswith((builtin.PREFIX, "task:"))):
            raise InputError(
                "data.path: there are no default preference pairs. Name a file of them, with a line for each "
                'such as {"prompt": "Hi", "chosen": "Hello", "rejected": "Go away"}.'
            )
        if path is None and self.is_chat:
            raise InputError(
                "data.path: there are no default conversations. Name a file of them, with a line for each "
                'such as {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": '
                '"Hello"}]}.'
            )
        if path is None:
            return StandardLibrary(self.tokenizer)
        if path.startswith(builtin.PREFIX):
            self._checked_packing(path)
            data = tokenize(list(builtin.documents_of(path)), self.tokenizer)
            is_digits = path == builtin.DIGITS
            # The digits never change, but their PNG files do with Pillow's version.
            source = self._in_memory(path, data._replace(hashes=None) if is_digits else data)
            source.has_answers = is_digits
            return source
        is_task = self.seq_len and path.startswith("task:")
        return open_task(path, self.tokenizer, self.seq_len) if is_task else None

    def _store(self, path: str, root: epath.Path, manifest: dict[str, Any]) -> DataSource:
        self._check_holds(path, manifest.get("holds", "documents"))
        if self.is_chat:
            examples, limit = chat_store.open_examples(root, manifest, self.tokenizer, self.held_out)
            return Conversations(path, examples, self.seq_len, limit, self.too_long)
        text = store.TokenStore(root, manifest, self.tokenizer)
        if manifest.get("images"):
            return open_images(root, manifest, text, self._packing_for(str(root), text))
        return text

    def _megatron(self, path: str) -> DataSource | None:
        if hub.is_hub(path) or not (prefix := megatron.find_prefix(str(storage.as_path(path)))):
            return None
        self._check_holds(path, "documents")
        if storage.is_bucket(prefix):
            raise InputError(
                f"{path}: Megatron files are mapped into memory. Copy them to a disk, or mount the bucket."
            )
        return megatron.MegatronSource(prefix, self.tokenizer)

    def _files(self, path: str, files: Sequence[InputFile]) -> DataSource:
        if self.is_chat:
            most = self.seq_len if self.too_long == "error" else None
            images = ChatImages(self.tokenizer, self.packing.vision, self.seq_len) if self.packing else None
            found = chat_files.read_examples(path, files, self.tokenizer, self.pairs, most, images)
            examples, limit = chat_files.in_memory(found, self.held_out, self.pairs, not self.by_content)
            return Conversations(path, examples, self.seq_len, limit, self.too_long, images)
        too_large = InputError(
            f"{path} is more than {MAX_RAW_BYTES / 2**30:g} GiB, too much to tokenise at every start. Make a "
            f"token store with `k3train prepare {path} --out DIR`, and train on that."
        )
        if (size := sum(file.size for file in files)) > MAX_RAW_BYTES:
            raise too_large
        if size > _SLOW_BYTES:
            log.info("Tokenising %s. `k3train prepare` would do this once, not at every start.", path)
        if self.packing is None and _holds_too_much(files, self.text_field):
            raise too_large
        parts, characters = [], 0
        batches = read_documents(files, self.text_field, images=self.packing is not None)
        for batch, tokenized in tokenize_batches(batches, self.tokenizer):
            parts.append(tokenized)
            if (characters := characters + sum(map(len, batch.texts))) > MAX_RAW_BYTES:
                raise too_large
        if not characters:
            raise InputError(f"{path} holds no text.")
        return self._in_memory(path, Tokenized.join(parts))

    def _in_memory(self, path: str, data: Tokenized) -> DataSource:
        text = MemorySource(data, self.tokenizer.eos_id)
        return ImageRows(text, data.media, self._packing_for(path, text)) if data.media.frames else text

    def _checked_packing(self, path: str) -> ImagePacking:
        if self.packing is None:
            raise InputError(
                f"{path} has images, which need model.vision, and the objective pretrain or sft."
            )
        if (ours := self.packing.vision.media_placeholder_token_id) != (
            theirs := media_ids(self.tokenizer)[2]
        ):
            raise InputError(
                f"model.vision.media_placeholder_token_id: is {ours}. Set it to the tokenizer's, {theirs}."
            )
        return dataclasses.replace(self.packing, held_out=self.held_out)

    def _packing_for(self, path: str, text: DataSource) -> ImagePacking:
        packing = self._checked_packing(path)
        return packing.for_text(text) if self.by_content else packing

    def _check_holds(self, path: str, holds: str) -> None:
        wanted = "pairs" if self.pairs else "conversations" if self.is_chat else "documents"
        if holds != wanted:
            raise InputError(
                f"{path} holds tokenised {holds}, not {wanted}. It is for a run with {_HOLDINGS[holds][1]}. "
                f"For {wanted}, give their files, or a store from `k3train prepare --format "
                f"{_HOLDINGS[wanted][0]}`."
            )
