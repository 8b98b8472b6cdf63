"""Decides what kind of source a path names, and opens it."""

import logging

from k3train import storage
from k3train.config.schema import Config
from k3train.data import image_sets
from k3train.data.documents import read_documents
from k3train.data.files import find_files
from k3train.data.image_rows import Fitting, ImageRows
from k3train.data.image_store import open_images
from k3train.data.media import media_ids
from k3train.data.megatron import MegatronSource
from k3train.data.source import MemorySource, Source
from k3train.data.stdlib import StandardLibrary
from k3train.data.store import TokenStore, read_manifest
from k3train.data.tokenizers import Tokenizer
from k3train.data.tokenizing import Tokenized, tokenize, tokenize_batches
from k3train.errors import InputError

# Raw documents are tokenised into memory by every host, at every start.
MAX_RAW_BYTES = 2**30
_SLOW_BYTES = 2**25

logger = logging.getLogger(__name__)


def checked_fitting(path: str, tokenizer: Tokenizer, fitting: Fitting | None) -> Fitting:
    """For a source that has images."""
    if fitting is None:
        raise InputError(f"{path} has images, which need model.vision, and the objective pretrain or sft.")
    if (ours := fitting.vision.media_placeholder_token_id) != (theirs := media_ids(tokenizer)[2]):
        raise InputError(
            f"model.vision.media_placeholder_token_id: is {ours}. Set it to the tokenizer's, {theirs}."
        )
    return fitting


def _in_memory(path: str, data: Tokenized, tokenizer: Tokenizer, fitting: Fitting | None) -> Source:
    text = MemorySource(data, tokenizer.eos_id)
    return (
        ImageRows(text, data.media, checked_fitting(path, tokenizer, fitting)) if data.media.frames else text
    )


def _tokenize_files(path: str, tokenizer: Tokenizer, text_field: str, fitting: Fitting | None) -> Source:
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
    batches = read_documents(files, text_field, images=fitting is not None)
    for batch, tokenized in tokenize_batches(batches, tokenizer):
        parts.append(tokenized)
        if (characters := characters + sum(map(len, batch.texts))) > MAX_RAW_BYTES:
            raise too_large
    if not characters:
        raise InputError(f"{path} holds no text.")
    return _in_memory(path, Tokenized.join(parts), tokenizer, fitting)


def _megatron_prefix(path: str) -> str | None:
    if path.endswith((".bin", ".idx")) and storage.as_path(path[:-4] + ".idx").exists():
        return path[:-4]
    has_files = any(storage.as_path(path + suffix).exists() for suffix in (".bin", ".idx"))
    return path if has_files and not storage.as_path(path).exists() else None


def open_source(
    path: str | None,
    tokenizer: Tokenizer,
    text_field: str,
    run: Config | None = None,
    fitting: Fitting | None = None,
) -> Source:
    """`run` is the config of one stage, for the sources that pack their own rows. It implies `fitting`."""
    if run and run.model.vision and run.objective in ("pretrain", "sft"):
        fitting = Fitting(run.model.vision, run.train.seq_len, run.data.held_out)
    if path and path.startswith(image_sets.PREFIX):
        fitting = checked_fitting(path, tokenizer, fitting)
        source = _in_memory(
            path, tokenize(list(image_sets.documents_of(path)), tokenizer), tokenizer, fitting
        )
        source.has_answers = path == image_sets.DIGITS
        return source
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
        text = TokenStore(root, manifest, tokenizer)
        if manifest.get("images"):
            return open_images(root, manifest, text, checked_fitting(path, tokenizer, fitting))
        return text
    if prefix := _megatron_prefix(str(root)):
        if storage.is_bucket(prefix):
            raise InputError(
                f"{path}: Megatron files are mapped into memory. Copy them to a disk, or mount the bucket."
            )
        return MegatronSource(prefix, tokenizer)
    return _tokenize_files(path, tokenizer, text_field, fitting)
