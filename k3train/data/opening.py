"""Decides what kind of source a path names, and opens it."""

import logging

from k3train import storage
from k3train.config.schema import Config
from k3train.data.documents import read_documents
from k3train.data.files import find_files
from k3train.data.megatron import MegatronSource
from k3train.data.source import MemorySource, Source
from k3train.data.stdlib import StandardLibrary
from k3train.data.store import TokenStore, read_manifest
from k3train.data.tokenizers import Tokenizer
from k3train.data.tokenizing import Tokenized, tokenize_batches
from k3train.errors import InputError

# Raw documents are tokenised into memory by every host, at every start.
MAX_RAW_BYTES = 2**30
_SLOW_BYTES = 2**25

logger = logging.getLogger(__name__)


def _tokenize_files(path: str, tokenizer: Tokenizer, text_field: str) -> Source:
    too_large = InputError(
        f"{path} is more than {MAX_RAW_BYTES / 2**30:g} GiB, too much to tokenise at every start. Make a "
        f"token store with `k3train prepare {path} --out DIR`, and train on that."
    )
    files = find_files([path])
    if (size := sum(file.size for file in files)) > MAX_RAW_BYTES:
        raise too_large
    if size > _SLOW_BYTES:
        logger.info("Tokenising %s. `k3train prepare` would do this once, not at every start.", path)
    parts, characters = [], 0
    for batch, tokenized in tokenize_batches(read_documents(files, text_field), tokenizer):
        parts.append(tokenized)
        if (characters := characters + sum(map(len, batch.texts))) > MAX_RAW_BYTES:
            raise too_large
    if not characters:
        raise InputError(f"{path} holds no text.")
    return MemorySource(Tokenized.join(parts), tokenizer.eos_id)


def _megatron_prefix(path: str) -> str | None:
    if path.endswith((".bin", ".idx")) and storage.as_path(path[:-4] + ".idx").exists():
        return path[:-4]
    has_files = any(storage.as_path(path + suffix).exists() for suffix in (".bin", ".idx"))
    return path if has_files and not storage.as_path(path).exists() else None


def open_source(path: str | None, tokenizer: Tokenizer, text_field: str, run: Config | None = None) -> Source:
    """`run` is the config of one stage, for the sources that pack their own rows."""
    if run and path and path.startswith("task:"):
        from k3train.data.tasks import open_task

        return open_task(path, tokenizer, run)
    if run and (run.data.format == "chat" or (run.data.format, run.objective) == ("auto", "sft")):
        from k3train.data.conversations import open_conversations

        return open_conversations(path, tokenizer, run)
    if path is None:
        return StandardLibrary(tokenizer)
    root = storage.as_path(path)
    if manifest := read_manifest(root):
        return TokenStore(root, manifest, tokenizer)
    if prefix := _megatron_prefix(str(root)):
        if storage.is_bucket(prefix):
            raise InputError(
                f"{path}: Megatron files are mapped into memory. Copy them to a disk, or mount the bucket."
            )
        return MegatronSource(prefix, tokenizer)
    return _tokenize_files(path, tokenizer, text_field)
