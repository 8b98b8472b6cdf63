"""What an export says of tokens: its tokenizer, and where a sample ends."""

import json
from typing import Any

from k3train.checkpoint.load import Source, open_source
from k3train.checkpoint.record import read_record
from k3train.checkpoint.released_config import CONFIG, inherited_keys, token_ids
from k3train.data.tokenizer_files import tokenizer_files
from k3train.data.tokenizers import Tokenizer
from k3train.errors import InputError

_END_OF_MESSAGE = "<|end_of_msg|>"


def _chats(source: Source, end_of_message: int) -> bool:
    """Whether the model was last trained on conversations."""
    if not source.steps:
        return end_of_message in source.end_ids()
    record = source.from_newest(lambda step: read_record(step.path))
    objective, format = record.config["objective"], record.config["data"]["format"]
    if objective == "draft" and record.progress["init_from"]:
        try:  # Only the MTP layer was trained.
            return _chats(open_source(record.progress["init_from"]), end_of_message)
        except InputError:  # It has been moved since.
            pass
    return objective in ("rl", "distill") or format == "chat" or (objective, format) == ("sft", "auto")


def token_settings(source: Source, tokenizer: Tokenizer | None) -> tuple[dict[str, Any], dict[str, str]]:
    """The `extra` of `released_config`, and the text of the other files by name."""
    extra = token_ids(tokenizer) if tokenizer else {}
    if not source.steps:
        extra |= inherited_keys(source.path / CONFIG)
    if tokenizer is None:
        return extra, {}
    end = tokenizer.specials.get(_END_OF_MESSAGE)
    if source.steps and end is not None and _chats(source, end):
        extra["eos_token_id"] = end
    named = extra["eos_token_id"]
    ends = list(dict.fromkeys([*(named if isinstance(named, list) else [named]), tokenizer.eos_id]))
    generation = {key: extra[key] for key in ("bos_token_id", "pad_token_id") if key in extra}
    generation["eos_token_id"] = ends if len(ends) > 1 else ends[0]
    files = tokenizer_files(tokenizer, next(i for i in ends if i in tokenizer.specials.values()))
    return extra, files | {"generation_config.json": json.dumps(generation, indent=2) + "\n"}
