"""XTML against spelled-out conversations, and as the inverse of its parser for any text."""

import base64
import json
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from k3train.chat import xtml
from k3train.errors import InputError
from k3train.tokenizers.base import ByteTokenizer
from k3train.tokenizers.hf import HuggingFaceTokenizer
from k3train.tokenizers.tiktoken import TiktokenTokenizer
from tests.data.test_tokenizers import byte_level
from tests.data.xtml_parser import parse

MARKS = ("<|open|>", "<|close|>", "<|sep|>", "<|end_of_msg|>")
BYTES = ByteTokenizer()
PIECES = [bytes([byte]) for byte in range(256)] + [b'="', b'="&', b" r", b"er", b"me"]
TIKTOKEN = TiktokenTokenizer("".join(f"{base64.b64encode(x).decode()} {i}\n" for i, x in enumerate(PIECES)))
TOKENIZERS = st.sampled_from([BYTES, TIKTOKEN, HuggingFaceTokenizer(byte_level(MARKS).to_str())])


def spelled(short):
    """From the abbreviation `<tag>...</tag>`."""
    long = re.sub("<(/?)([^<>]*)>", lambda m: f"<|{'close' if m[1] else 'open'}|>{m[2]}<|sep|>", short)
    return long.replace("<|close|>message<|sep|>", "<|close|>message<|sep|><|end_of_msg|>")


def tokens(short):
    parts = re.split(r"(<\|\w+\|>)", spelled(short))
    return [i for part in parts for i in ([BYTES.specials[part]] if part in MARKS else part.encode())]


def call(name, arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def reply(reasoning, content, calls=()):
    return {"role": "assistant", "reasoning_content": reasoning, "content": content, "tool_calls": [*calls]}


TRICKS = [*MARKS, "[EOS]", '"', "&", "&quot;", "&amp;", '" index="2', spelled("</message>"), "null", "\n"]
TEXT = st.lists(st.sampled_from(TRICKS) | st.text(max_size=4), max_size=3).map("".join)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXT, inner, max_size=2),
    max_leaves=3,
)
OBJECTS = st.dictionaries(TEXT, VALUES, min_size=1, max_size=2)
CALLS = st.lists(st.builds(call, TEXT, st.just({}) | OBJECTS), max_size=2)
REPLIES = st.builds(reply, TEXT, TEXT, CALLS)
TURNS = st.fixed_dictionaries({"role": st.sampled_from(["system", "user"]), "content": TEXT})
RESULTS = st.fixed_dictionaries({"role": st.just("tool"), "name": TEXT, "content": TEXT})
MESSAGES = st.lists(TURNS | REPLIES | RESULTS, max_size=5)
OPTIONS = st.fixed_dictionaries(
    {},
    optional={
        "tools": st.lists(OBJECTS, min_size=1, max_size=2),
        "effort": st.sampled_from(xtml.EFFORTS),
        "tool_choice": st.just("required") | OBJECTS,
        "response_format": OBJECTS,
    },
)


def test_a_conversation_is_spelled_and_scored_as_the_format_says():
    arguments = {"s": 'a"b', "n": 1.5, "b": True, "z": None, "o": {"é": 1, "f": [2, 3]}, "a": []}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Hi"},
        reply("Hm", "Wait", [call('f&"', arguments), call("g", {})]),
        {"role": "tool", "name": 'f&"', "content": "1"},
        {"role": "tool", "name": "g", "content": "2"},
        {"role": "assistant", "content": "Done"},
    ]
    first = (
        '<think>Hm</think><response>Wait</response><tools><call tool="f&amp;&quot;" index="1">'
        '<argument key="s" type="string">a"b</argument><argument key="n" type="number">1.5</argument>'
        '<argument key="b" type="boolean">true</argument><argument key="z" type="null">null</argument>'
        '<argument key="o" type="object">{"é": 1, "f": [2, 3]}</argument>'
        '<argument key="a" type="array">[]</argument></call><call tool="g" index="2"></call></tools>'
        "</message>"
    )
    second = "<think></think><response>Done</response></message>"
    ids, scored = xtml.render(
        BYTES, messages, tools=[{"name": "g"}], effort="low", tool_choice="none", response_format={"a": 1}
    )
    assert ids.dtype == np.int32 and scored.dtype == bool
    assert ids.tolist() == tokens(
        '<message role="system" type="tool-declare">[{"name":"g"}]</message>'
        '<message role="system" type="thinking-effort">low</message>'
        '<message role="system">Be brief.</message><message role="user">Hi</message>'
        f'<message role="assistant">{first}'
        '<message role="tool" tool="f&amp;&quot;" index="1">1</message>'
        '<message role="tool" tool="g" index="2">2</message>'
        '<message role="system" type="tool-choice">none</message>'
        '<message role="system" type="response-format">{"a":1}</message>'
        f'<message role="assistant">{second}'
    )
    assert ids[scored].tolist() == tokens(first + second)


@pytest.mark.parametrize(("thinking", "tag"), [(True, "think"), (False, "response")])
def test_the_generation_prefix(thinking, tag):
    ids, scored = xtml.render(BYTES, [{"role": "user", "content": "Hi"}], thinking=thinking, prefix=True)
    assert ids.tolist() == tokens(f'<message role="user">Hi</message><message role="assistant"><{tag}>')
    assert not scored.any()


def test_each_piece_of_a_tag_is_tokenised_alone():
    assert PIECES.index(b'="&') in TIKTOKEN.encode('tool="&amp;"')
    ids = xtml.render(TIKTOKEN, [{"role": "tool", "name": "&", "content": ""}]).ids
    assert PIECES.index(b'="') in ids and PIECES.index(b'="&') not in ids


@given(TOKENIZERS, MESSAGES, OPTIONS, st.booleans())
def test_parsing_undoes_rendering(tokenizer, messages, options, thinking):
    parsed = parse(tokenizer, xtml.render(tokenizer, messages, thinking=thinking, **options).ids)
    if not thinking:
        messages = [m | {"reasoning_content": ""} if m["role"] == "assistant" else m for m in messages]
    assert parsed.pop("thinking", thinking) == thinking
    # As JSON, in which true is not 1.
    assert json.dumps(parsed, sort_keys=True) == json.dumps({"messages": messages, **options}, sort_keys=True)


@given(TOKENIZERS, MESSAGES, OPTIONS)
def test_the_special_tokens_depend_on_the_structure_alone(tokenizer, messages, options):
    def element(inside=""):
        return f"(,{inside}),"

    def shape(message):
        if message["role"] != "assistant":
            return element() + "."
        calls = "".join(element(element() * len(c["function"]["arguments"])) for c in message["tool_calls"])
        return element(element() * 2 + (calls and element(calls))) + "."

    signs = dict.fromkeys(tokenizer.specials.values(), "?")
    signs |= {tokenizer.specials[mark]: sign for mark, sign in zip(MARKS, "(),.", strict=True)}
    ids = xtml.render(tokenizer, [*messages, {"role": "user", "content": ""}], **options).ids.tolist()
    before, option = len(options.keys() & {"tools", "effort"}), element() + "."
    expected = option * before + "".join(map(shape, messages)) + option * (1 + len(options) - before)
    assert "".join(signs.get(i, "") for i in ids) == expected


@given(TOKENIZERS, TURNS, REPLIES, st.lists(RESULTS, min_size=1, max_size=2), OPTIONS, st.booleans())
def test_sampling_turn_by_turn_sees_what_training_does(tokenizer, turn, answer, results, options, thinking):
    def ids(messages, **how):
        return xtml.render(tokenizer, messages, thinking=thinking, **how).ids.tolist()

    prompt, whole = ids([turn], prefix=True, **options), ids([turn, answer], **options)
    sampled = whole[len(prompt) :]
    assert prompt + sampled == whole
    kept = answer if thinking else answer | {"reasoning_content": ""}
    assert xtml.parse_reply(tokenizer, sampled, thinking=thinking) == kept
    if thinking:
        assert xtml.thinking_tokens(tokenizer, sampled) == len(tokenizer.encode(answer["reasoning_content"]))
    more = xtml.render_turns(tokenizer, results, thinking=thinking).tolist()
    assert ids([turn, answer]) + more == ids([turn, answer, *results], prefix=True)


def calling(arguments, attributes='tool="f" index="1"'):
    return f"a</think><response>b</response><tools><call {attributes}>{arguments}</call></tools></message>"


@pytest.mark.parametrize(
    "short",
    [
        "",
        "a</think><response>b</response>",
        "a</think>x<response>b</response></message>",
        "a</response></message>",
        'a</think><response k="v">b</response></message>',
        "a</think><response>b</response></message>more",
        "a</think><response>b</response><tools></tools></message>",
        calling("", 'tool="f" index="2"'),
        calling("", 'tool="f"'),
        calling("", 'tool="f" tool="g" index="1"'),
        calling('<argument key="k" type="string"></argument>' * 2),
        *(
            calling(f'<argument key="k" type="{kind}">{text}</argument>')
            for kind, text in [
                *(("number", text) for text in ("x", "true", "NaN", "1e999", "9" * 5000)),
                ("array", "[" * 5000),
                ("array", r'["\ud800"]'),
                ("text", '"a"'),
            ]
        ),
    ],
    ids=lambda short: short[-60:],
)
def test_malformed_replies(short):
    with pytest.raises(xtml.Malformed):
        xtml.parse_reply(BYTES, tokens(short))


@given(st.lists(st.tuples(st.integers(0, 150), st.integers(0, 3), st.integers(-1, 300)), min_size=1))
def test_babble_is_malformed_or_a_message_that_renders(edits):
    for at, width, token in edits:
        ids = tokens(calling('<argument key="k" type="array">[1, "x"]</argument>'))
        ids[at : at + width] = [token]
        assert 0 <= xtml.thinking_tokens(BYTES, ids) <= len(ids)
        try:
            message = xtml.parse_reply(BYTES, np.array(ids))
        except xtml.Malformed:
            continue
        assert sum(not 0 <= i < 256 for i in ids) == 21
        assert parse(BYTES, xtml.render(BYTES, [message]).ids)["messages"] == [message]


@pytest.mark.parametrize(
    ("short", "count"), [("", 0), ("abc", 3), ("ab</think>junk", 2), ("a</x>b</think>", 5)]
)
def test_thinking_is_counted_until_it_is_closed(short, count):
    assert xtml.thinking_tokens(BYTES, tokens(short)) == count


def test_a_number_is_not_taken_for_a_token():
    with pytest.raises(xtml.Malformed, match="not a string"):
        xtml.render(BYTES, [{"role": "user", "content": BYTES.specials["<|open|>"]}])


def test_a_tokenizer_without_the_markup_is_refused():
    with pytest.raises(InputError, match=re.escape("<|close|>, <|sep|>, <|end_of_msg|> in the tokenizer")):
        xtml.render(HuggingFaceTokenizer(byte_level(MARKS[:1]).to_str()), [])
