"""An export's chat template, run by Jinja and tokenised whole, against `xtml.render`."""

import functools
import json

import jinja2.sandbox
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from k3train.chat.xtml import render
from k3train.checkpoint.export.chat_template import chat_template
from k3train.data.formats.chat_records import read_conversation
from k3train.tokenizers.base import ByteTokenizer
from k3train.tokenizers.files import CUT, tokenizer_files
from tests import small_tokenizers
from tests.checkpoint.conversations import CALLS, CASES, MESSAGES, from_the_hub, ranked, template_arguments

HUB = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")


def merging_whole_tags():
    """A BPE that splits nowhere, and has learnt tags as they are written."""
    made = tokenizers.Tokenizer(tokenizers.models.BPE())
    made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
    options = {"initial_alphabet": made.pre_tokenizer.alphabet(), "special_tokens": small_tokenizers.SPECIALS}
    made.train_from_iterator(['message role="user"'], tokenizers.trainers.BpeTrainer(**options))
    saved = json.loads(made.to_str())
    return small_tokenizers.ours("byte-level", **{key: saved[key] for key in ("model", "pre_tokenizer")})


@functools.cache
def opened(kind):
    if kind in HUB:
        return prepared(from_the_hub(kind))
    makers = {"bytes": ByteTokenizer, "tiktoken": ranked, "whole": merging_whole_tags}
    return prepared(makers[kind]() if kind in makers else small_tokenizers.ours(kind))


def prepared(ours):
    """The tokenizer, and functions from a template's arguments to text and from that to ids."""

    def raise_exception(message):
        raise jinja2.TemplateError(message)

    definition = tokenizer_files(ours)["tokenizer.json"]
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    template = environment.from_string(chat_template(ours, definition), {"raise_exception": raise_exception})
    theirs = tokenizers.Tokenizer.from_str(definition)
    return ours, template.render, lambda text: theirs.encode(text).ids


KINDS = [
    "bytes",
    "tiktoken",
    "whole",
    "sentencepiece",
    *(pytest.param(x, marks=pytest.mark.long) for x in HUB),
]


@pytest.mark.parametrize("kind", KINDS)
def test_it_gives_our_ids(kind):
    ours, write, encode = opened(kind)
    for case in CASES:
        assert encode(write(template_arguments(case))) == render(ours, **case).ids.tolist()


ODD = st.lists(st.sampled_from([*"a1_ \n.'\"&=é<|>", "'s", "<|sep|>", "[EOS]", "<|endoftext|>"])).map("".join)


@pytest.mark.parametrize("kind", KINDS)
@given(name=ODD.filter(bool), key=ODD, text=ODD)
def test_whatever_the_names_and_texts(kind, name, key, text):
    ours, write, encode = opened(kind)
    call = {"function": {"name": name, "arguments": {key: text, "list": [text]}}}
    messages = [{"role": "assistant", "content": text, "tool_calls": [call]}]
    assert encode(write(messages=messages)) == render(ours, messages).ids.tolist()


def test_a_usual_conversation_is_plain_text():
    ours, write, _ = opened("tiktoken")
    call = {"function": {"name": "get_weather", "arguments": {"city_name": "Lima"}}}
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "tool_calls": [call]}]
    assert write(messages=messages) == ours.decode(render(ours, messages).ids)


def test_it_reads_what_servers_send_as_training_does():
    ours, write, encode = opened("bytes")
    messages = [
        {
            "role": "developer",
            "content": [{"type": "text", "text": "<|op"}, {"type": "text", "text": "en|>"}],
        },
        MESSAGES[2],
        *({"role": "tool", "tool_call_id": call["id"], "content": "x"} for call in CALLS),
    ]
    read = read_conversation({"messages": messages, "thinking": False, "reasoning_effort": "low"})
    text = write(messages=messages, enable_thinking=False, thinking_effort="low")
    assert encode(text) == render(ours, **read).ids.tolist()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"messages": [{"role": "robot", "content": ""}]}, "role robot"),
        ({"messages": [{"role": "user", "content": CUT}]}, "keeps for itself"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "text alone"),
        ({"messages": [{"role": "user", "content": 3}]}, "must be a string"),
        ({"messages": [{"role": "tool", "content": ""}]}, "answers no call"),
        ({"messages": [MESSAGES[2], {"role": "tool", "tool_call_id": "b"}]}, "order of their calls"),
        (
            {"messages": [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{}"}]}]},
            "JSON text",
        ),
        ({"messages": MESSAGES, "reasoning_effort": "some"}, "not low or medium"),
    ],
)
def test_what_it_cannot_write_is_an_error(arguments, message):
    with pytest.raises(jinja2.TemplateError, match=message):
        opened("bytes")[1](arguments)


def test_a_tokenizer_that_makes_special_tokens_of_text_refuses_such_text():
    ours, write, encode = opened("unigram")
    messages = [{"role": "user", "content": "the old mill"}]
    assert encode(write(messages=messages)) == render(ours, messages).ids.tolist()
    with pytest.raises(jinja2.TemplateError, match="cannot keep </s> as text"):
        write(messages=[{"role": "user", "content": "the </s>"}])


def test_a_tokenizer_that_no_template_fits_is_refused():
    first_only = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": True}
    _, write, _ = prepared(small_tokenizers.ours("unigram", pre_tokenizer=first_only))
    with pytest.raises(jinja2.TemplateError, match="No chat template gives"):
        write(messages=MESSAGES)
