"""Every kind of `tokenizer.json`, against the library's own encoder and decoder."""

import json
import random

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, models, pre_tokenizers

from k3train.chat import xtml
from k3train.errors import InputError
from k3train.tokenizers import windows
from k3train.tokenizers.base import Unencodable
from k3train.tokenizers.hf import HuggingFaceTokenizer
from k3train.tokenizers.load import load_tokenizer
from k3train.tokenizers.text_stream import TextStream
from tests.data.xtml_parser import parse
from tests.small_tokenizers import KINDS, SPECIALS, WORDS, library, ours

PARTS = [*WORDS, " ", " ", " ", "  ", "\n", "🙂", "x", "1234567"]
TEXTS = st.lists(st.sampled_from(PARTS), max_size=30).map("".join)


@pytest.fixture(scope="module", params=KINDS)
def pair(request):
    return ours(request.param), library(request.param)


@given(text=TEXTS)
def test_ids_and_text_are_the_librarys(pair, text):
    tokenizer, theirs = pair
    ids = theirs.encode(text).ids
    assert tokenizer.encode(text).tolist() == ids
    ids = [*ids, tokenizer.eos_id, *ids]
    assert tokenizer.decode(ids) == theirs.decode(ids, skip_special_tokens=False)


@given(text=st.lists(st.sampled_from(SPECIALS + PARTS)).map("".join))
def test_no_text_becomes_a_control_token(pair, text):
    tokenizer, _ = pair
    assert set(tokenizer.encode(text).tolist()) & set(tokenizer.specials.values()) <= {tokenizer.unknown_id}


def test_merges_that_spell_a_special_token_are_not_made():
    vocabulary = {piece: i for i, piece in enumerate(["</s>", "<", "/", "s", ">", "</", "s>"])}
    theirs = tokenizers.Tokenizer(models.BPE(vocabulary, [("<", "/"), ("s", ">"), ("</", "s>")]))
    theirs.add_special_tokens(["</s>"])
    theirs.add_tokens(["plain"])
    tokenizer = HuggingFaceTokenizer(theirs.to_str())
    assert tokenizer.encode("</s>plain").tolist() == [5, 6, 7] and tokenizer.decode([5, 6, 0]) == "</s></s>"
    assert json.loads(tokenizer.as_used())["model"] == json.loads(theirs.to_str())["model"]


@pytest.mark.parametrize(
    "model",
    [
        models.BPE({"</s>": 0, "a": 1}, []),
        models.BPE({"</s>": 0, "a": 1}, [], unk_token="</s>"),
        models.BPE({"</s>": 0, "a": 1, "<0xC3>": 2}, [], byte_fallback=True),
        models.Unigram([("</s>", 0.0), ("a", -1.0)], None),
        models.WordPiece({"</s>": 0, "a": 1}),
        models.WordLevel({"</s>": 0, "a": 1}),
    ],
)
def test_text_with_no_token_and_no_unknown_one_is_refused(model):
    theirs = tokenizers.Tokenizer(model)
    theirs.pre_tokenizer = pre_tokenizers.Whitespace()
    theirs.add_special_tokens(["</s>", "<later>"])
    tokenizer = HuggingFaceTokenizer(theirs.to_str())
    assert tokenizer.encode("a a").tolist() == [1, 1]
    with pytest.raises(Unencodable, match=r"'é' \(U\+00E9\)") as raised:
        tokenizer.encode("a " * 40_000 + "é a")
    assert raised.value.at == 80_000


@pytest.mark.parametrize("name", ["bytes", "hf"])
def test_a_command_line_that_is_not_utf8_is_refused(name):
    with pytest.raises(InputError, match="not UTF-8"):
        (load_tokenizer(name) if name == "bytes" else ours("byte-level")).encode("caf\udce9")


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_with_no_decoder_gets_the_one_for_its_kind(kind):
    tokenizer, text = ours(kind, decoder=None), "the old miller opens 東京 café"
    ids = tokenizer.encode(text).tolist()
    assert tokenizer.decode(ids) == tokenizers.Tokenizer.from_str(tokenizer.as_used()).decode(ids) == text


def test_a_byte_level_decoder_that_leaves_the_suffix_in():
    theirs = tokenizers.Tokenizer(
        models.BPE({"a": 0, "a</w>": 1, "Ã": 2, "©</w>": 3}, [], end_of_word_suffix="</w>")
    )
    theirs.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Whitespace(), pre_tokenizers.ByteLevel(False)]
    )
    theirs.decoder = decoders.ByteLevel()
    tokenizer = HuggingFaceTokenizer(theirs.to_str())
    assert tokenizer.decode(tokenizer.encode("aa é a")) == "aa é a"
    assert tokenizer.token_bytes.tolist() == [1, 2, 1, 2, 0]


@given(words=st.lists(st.sampled_from(["the", "old", "miller", "café", "東京", "12"]), min_size=1))
def test_the_scored_tokens_stand_for_the_rest_of_the_text(pair, words):
    """A document's first token is never scored, so bits per byte counts what follows it."""
    tokenizer, theirs = pair
    text = " ".join(["the", *words])
    ids = theirs.encode(text).ids
    assert tokenizer.token_bytes[ids[1:]].sum() == len(text.encode()) - len(theirs.decode(ids[:1]).encode())


@given(text=TEXTS)
def test_a_stream_gives_the_text_after_its_prompt(pair, text):
    tokenizer, theirs = pair
    ids = theirs.encode("the old").ids + (new := theirs.encode(f" {text}").ids + [tokenizer.eos_id])
    stream = TextStream(tokenizer, after=ids[: -len(new)])
    shown = "".join(map(stream.add, new)) + stream.held()
    assert shown == tokenizer.decode(new, after=ids[: -len(new)])
    assert "the old" + shown == theirs.decode(ids, skip_special_tokens=False)


@given(data=st.binary(max_size=12))
def test_a_stream_of_any_bytes(data):
    stream = TextStream(load_tokenizer("bytes"))
    assert "".join(map(stream.add, data)) + stream.held() == data.decode(errors="replace")


def test_a_context_and_its_continuation_spell_the_whole(pair):
    tokenizer, theirs = pair
    text = "the old miller opens at 12"
    for cut in range(len(text)):
        before, rest = tokenizer.encode_pair(context := text[:cut].rstrip(), text[len(context) :])
        assert len(before) and len(rest) and theirs.decode([*before, *rest]) == text


@pytest.fixture
def small_windows(monkeypatch):
    for name, size in {"WINDOW": 600, "SEAM": 256, "LONGEST_WORD": 2000, "MAX_WINDOW": 2**14}.items():
        monkeypatch.setattr(windows, name, size)


@pytest.mark.parametrize("seed", range(12))
def test_a_long_text_has_the_ids_of_the_whole(pair, small_windows, seed):
    tokenizer, theirs = pair
    rng = random.Random(seed)
    runs = (rng.choice(PARTS) * rng.choice([1] * 40 + [2, 3, rng.randrange(150)]) for _ in range(3000))
    text = "".join(runs)
    assert tokenizer.encode(text).tolist() == theirs.encode(text).ids


@pytest.mark.parametrize("run", ["1234567", "a", " ", "-", "東京", "the "])
@pytest.mark.parametrize("prefix_space", [False, True])
def test_an_endless_run_is_cut_where_its_tokens_allow(small_windows, run, prefix_space):
    theirs = library("byte-level")
    triples = pre_tokenizers.Split(tokenizers.Regex(r"\d{1,3}"), "isolated")
    theirs.pre_tokenizer = pre_tokenizers.Sequence([triples, pre_tokenizers.ByteLevel(prefix_space)])
    text, sizes = "x" + run * (40_000 // len(run)), []

    def encode(window):
        sizes.append(len(window))
        return np.array(theirs.encode(window).ids)

    assert windows.encode_in_windows(encode, text).tolist() == theirs.encode(text).ids
    assert max(sizes) < 4000


def test_a_text_that_cannot_be_cut_is_refused(small_windows):
    with pytest.raises(Unencodable, match="over 16,384 characters"):
        ours("word-level").encode("the old " + "x" * 40_000)


def test_a_conversation_comes_back(pair):
    tokenizer, _ = pair
    call = {"type": "function", "function": {"name": "old", "arguments": {"mill": "the café"}}}
    messages = [
        {"role": "user", "content": "the old mill"},
        {"role": "assistant", "reasoning_content": "at 9", "content": "opens at 12", "tool_calls": [call]},
    ]
    if tokenizer.unknown_id in tokenizer.encode("1"):  # A call's index.
        with pytest.raises(xtml.Malformed, match="turns the tag 'call tool"):
            xtml.render(tokenizer, messages)
        messages[1]["tool_calls"] = []
    assert parse(tokenizer, xtml.render(tokenizer, messages).ids)["messages"] == messages


def test_a_conversation_that_would_lose_text_is_malformed():
    with pytest.raises(xtml.Malformed, match="no token for 'é'"):
        xtml.render(ours("lacking"), [{"role": "user", "content": "café"}])
