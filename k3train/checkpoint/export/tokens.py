"""What an export says of tokens: its tokenizer, how to prompt the model, and where a sample ends."""

import json
from typing import Any

from k3train.checkpoint.export.chat_template import chat_template
from k3train.checkpoint.export.origin import Origin
from k3train.checkpoint.hf.config import CONFIG, inherited_keys, listed_ids, token_ids
from k3train.checkpoint.source import END_OF_MESSAGE, ModelSource
from k3train.tokenizers.base import Tokenizer
from k3train.tokenizers.files import tokenizer_files

_GENERATION, _TOKENIZER_CONFIG = "generation_config.json", "tokenizer_config.json"
_TEMPLATES = ("chat_template.jinja", "chat_template.json")
# `AutoTokenizer` would lay these over the files that we write.
_OVERRIDES = ("special_tokens_map.json", "added_tokens.json")


def _generation(origin: Origin, extra: dict[str, Any], separator: int) -> tuple[dict[str, Any], list[int]]:
    """The generation config, and the ids that end a sample."""
    theirs = origin.json(_GENERATION)
    ends = [*listed_ids(extra["eos_token_id"]), *listed_ids(theirs.get("eos_token_id")), separator]
    ends = list(dict.fromkeys(ends))
    known = {key: extra[key] for key in ("bos_token_id", "pad_token_id") if extra.get(key) is not None}
    return {"pad_token_id": separator} | known | theirs | {
        "eos_token_id": ends if ends[1:] else ends[0]
    }, ends


def token_settings(
    source: ModelSource, origin: Origin, tokenizer: Tokenizer | None
) -> tuple[dict[str, Any], dict[str, bytes]]:
    """The `extra` of `released_config`, and the origin's side files with ours in place of some."""
    extra = token_ids(tokenizer) if tokenizer else {}
    if origin.path:
        extra |= inherited_keys(origin.path / CONFIG)
    if tokenizer is None:
        return extra, origin.files
    if source.steps:
        chats = source.chats(tokenizer)
        extra["eos_token_id"] = tokenizer.specials[END_OF_MESSAGE] if chats else tokenizer.eos_id
    generation, ends = _generation(origin, extra, tokenizer.eos_id)
    end = next(i for i in ends if i in tokenizer.specials.values())
    # The origin's way to prompt the model stands, until the model has been taught ours.
    dropped = {*_OVERRIDES, *(_TEMPLATES if origin.learnt_xtml else ())}
    theirs = {} if origin.learnt_xtml else origin.json(_TOKENIZER_CONFIG)
    texts = tokenizer_files(tokenizer, end, theirs.get("chat_template"))
    texts[_GENERATION] = json.dumps(generation, indent=2) + "\n"
    if "auto_map" in theirs:  # It has a tokenizer class of its own, which may write conversations too.
        dropped = set()
        del texts[_TOKENIZER_CONFIG]
    files = {name: content for name, content in origin.files.items() if name not in dropped}
    has_own = theirs.keys() & {"auto_map", "chat_template"} or files.keys() & _TEMPLATES
    if not has_own and (template := chat_template(tokenizer, texts["tokenizer.json"])):
        texts[_TEMPLATES[0]] = template
    return extra, files | {name: text.encode() for name, text in texts.items()}
