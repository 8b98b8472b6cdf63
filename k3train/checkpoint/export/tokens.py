"""What an export says of tokens: its tokenizer, and where a sample ends."""

import io
import json
from typing import Any

from k3train import storage
from k3train.checkpoint.hf.config import CONFIG, inherited_keys, listed_ids, read_json, token_ids
from k3train.checkpoint.source import END_OF_MESSAGE, ModelSource
from k3train.data.formats.decoding import as_text
from k3train.tokenizers.base import Tokenizer
from k3train.tokenizers.files import tokenizer_files

_GENERATION, _TOKENIZER_CONFIG = "generation_config.json", "tokenizer_config.json"
# How a server is to prompt and sample a Hugging Face source.
_CARRIED = ("chat_template.jinja", "chat_template.json", "preprocessor_config.json", _GENERATION)


def _read(source: ModelSource, name: str) -> dict[str, Any]:
    """One of a Hugging Face source's own files. Empty if there is none."""
    return read_json(source.path / name) if not source.steps and storage.exists(source.path / name) else {}


def token_settings(source: ModelSource, tokenizer: Tokenizer | None) -> tuple[dict[str, Any], dict[str, str]]:
    """The `extra` of `released_config`, and the text of the other files by name."""
    extra, files = token_ids(tokenizer) if tokenizer else {}, {}
    if not source.steps:
        extra |= inherited_keys(source.path / CONFIG)
        for name in filter(lambda name: storage.exists(source.path / name), _CARRIED):
            files[name] = as_text(io.BytesIO(storage.read_bytes(source.path / name))).read()
    if tokenizer is None:
        return extra, files
    if source.steps and source.chats(tokenizer):
        extra["eos_token_id"] = tokenizer.specials[END_OF_MESSAGE]
    theirs = _read(source, _GENERATION)
    ends = [*listed_ids(extra["eos_token_id"]), *listed_ids(theirs.get("eos_token_id")), tokenizer.eos_id]
    ends = list(dict.fromkeys(ends))
    generation = {key: extra[key] for key in ("bos_token_id", "pad_token_id") if key in extra} | theirs
    generation["eos_token_id"] = ends if len(ends) > 1 else ends[0]
    files[_GENERATION] = json.dumps(generation, indent=2) + "\n"
    end = next(i for i in ends if i in tokenizer.specials.values())
    template = _read(source, _TOKENIZER_CONFIG).get("chat_template")
    return extra, files | tokenizer_files(tokenizer, end, template)
