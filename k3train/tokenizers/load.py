"""Finds a tokenizer by its name, and opens it. Only the library that it needs is imported."""

import io
import json
import re
from typing import Any

from etils import epath

from k3train import storage
from k3train.errors import InputError
from k3train.tokenizers.base import CHAT_TOKENS, ByteTokenizer, Tokenizer

SAVED_TOKENIZER = "k3train-tokenizer.json"
_FILE_NAMES = (SAVED_TOKENIZER, "tokenizer.json", "tiktoken.model")


def tokenizer_from_json(saved: dict[str, Any]) -> Tokenizer:
    """The inverse of `Tokenizer.to_json`."""
    if saved.get("kind") == "bytes":
        return ByteTokenizer()
    if saved.get("kind") in ("hf", "hf+chat"):
        from k3train.tokenizers.hf import HuggingFaceTokenizer

        return HuggingFaceTokenizer(saved["definition"], add_chat_tokens=saved["kind"] == "hf+chat")
    if saved.get("kind") == "tiktoken":
        from k3train.tokenizers.tiktoken import TiktokenTokenizer

        return TiktokenTokenizer(saved["ranks"])
    raise InputError(f"This k3train has no tokenizer of kind {saved.get('kind')!r}. Upgrade it.")


def with_chat_tokens(tokenizer: Tokenizer) -> Tokenizer:
    """Itself if it has `CHAT_TOKENS`, and else one that has those it lacks at the ids after its last."""
    if tokenizer.specials.keys() >= set(CHAT_TOKENS):
        return tokenizer
    return tokenizer_from_json(tokenizer.to_json() | {"kind": "hf+chat"})  # The other kinds have them all.


def _download(name: str) -> str:
    import huggingface_hub
    from huggingface_hub.errors import EntryNotFoundError

    try:
        try:
            return huggingface_hub.hf_hub_download(name, "tokenizer.json")
        except EntryNotFoundError:
            return huggingface_hub.hf_hub_download(name, "tiktoken.model")
    except Exception as error:  # The hub's client has many kinds, which change between releases.
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"The tokenizer {name} is not `bytes`, a file or a folder, and the Hugging Face hub did not give "
            f"it: {reason}"
        ) from error


def _find(name: str) -> epath.Path:
    path = storage.as_path(name)
    if storage.is_dir(path):
        for file in _FILE_NAMES:
            if storage.exists(path / file):
                return path / file
        raise InputError(f"The tokenizer folder {name} holds none of {', '.join(_FILE_NAMES)}.")
    if storage.exists(path):
        return path
    if name.endswith((".json", ".model")) or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise InputError(
            f"The tokenizer {name} does not exist. Give `bytes`, a file, a folder or a hub name."
        )
    return epath.Path(_download(name))


def load_tokenizer(name: str) -> Tokenizer:
    """`bytes`, a file, a folder that holds one, a token store, or a name on the Hugging Face hub."""
    if name == "bytes":
        return ByteTokenizer()
    path = _find(name)
    content = storage.read_bytes(path)
    try:
        text = io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content), "surrogateescape").read()
        if path.name == SAVED_TOKENIZER:
            return tokenizer_from_json(json.loads(text))
        is_json = text.lstrip().startswith("{")
        return tokenizer_from_json(
            {"kind": "hf", "definition": text} if is_json else {"kind": "tiktoken", "ranks": text}
        )
    except Exception as error:  # `tokenizers` raises the base class.
        raise InputError(f"{path} is not a usable tokenizer.json or tiktoken.model: {error}.") from error
