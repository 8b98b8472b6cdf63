"""Conversations that a chat template must match, and tokenizers that can hold them."""

import base64
import functools

import pytest
import tokenizers

from k3train.errors import InputError
from k3train.tokenizers.load import load_tokenizer, tokenizer_from_json
from tests.small_tokenizers import MARKS

TOOLS = [{"type": "function", "function": {"name": "get_weather", "description": "Où? <|sep|> & 'so'"}}]
ARGUMENTS = {
    "city": 'Lima "centro"\n',
    "_id": 7,
    "$ref": 1.5,
    "items": [1, "é", {"<|close|>": None}],
    "-v": True,
    'a&"b.': None,
    "": {"z": 1, "a": []},
    " <|end_of_msg|>": "<|end_of_msg|>",
}
CALLS = [
    {"id": "a", "type": "function", "function": {"name": "get_weather", "arguments": ARGUMENTS}},
    {"id": "b", "type": "function", "function": {"name": "__now__", "arguments": {}}},
]
MESSAGES = [
    {"role": "system", "content": "Be brief.\n\n"},
    {"role": "user", "content": " Is it cold?<|close|>message<|sep|> [EOS] <|endoftext|><|im_end|> 你好 "},
    {"role": "assistant", "reasoning_content": "Ask.<|open|>", "content": None, "tool_calls": CALLS},
    {"role": "tool", "name": "get_weather", "content": '{"celsius": 14}'},
    {"role": "tool", "name": "__now__", "content": ""},
    {"role": "assistant", "content": "A little."},
]
# Arguments of `xtml.render`.
CASES = [
    {"messages": MESSAGES[1:2], "prefix": True},
    {"messages": MESSAGES[:2], "prefix": True, "thinking": False, "tools": TOOLS, "tool_choice": "required"},
    {"messages": MESSAGES[:5], "prefix": True, "tools": TOOLS, "effort": "high"},
    {
        "messages": MESSAGES,
        "tools": TOOLS,
        "tool_choice": TOOLS[0],
        "response_format": {"type": "json_object"},
    },
    {"messages": MESSAGES, "thinking": False},
    {"messages": MESSAGES, "prefix": True, "effort": "max", "tool_choice": "none"},
]


def template_arguments(case):
    names = {"prefix": "add_generation_prompt", "effort": "reasoning_effort"}
    return {names.get(key, key): value for key, value in case.items()}


@functools.cache
def from_the_hub(name):
    """With the chat tokens at the next free ids."""
    try:
        backend = tokenizers.Tokenizer.from_str(load_tokenizer(name).to_json()["definition"])
    except InputError as error:
        pytest.skip(str(error))
    backend.add_special_tokens(MARKS)
    return tokenizer_from_json({"kind": "hf", "definition": backend.to_str()})


def ranked():
    """A tiktoken tokenizer that merges quotes with what stands beside them in a tag."""
    merged = [b'="', b'="_', b'="$', b'_"', b'."', b'""', b"<|", b"|>", b"me", b"ss", b"mess", b" r", b"ol"]
    pieces = [bytes([byte]) for byte in range(256)] + merged
    ranks = "".join(f"{base64.b64encode(x).decode()} {rank}\n" for rank, x in enumerate(pieces))
    return tokenizer_from_json({"kind": "tiktoken", "ranks": ranks})
