"""A tokenizer that lacks the chat tokens gets them, and what was made without them stays usable."""

import json

import numpy as np
import pytest
import tokenizers
from tokenizers import models, pre_tokenizers

from k3train.cli.main import main
from k3train.data.loader import Loader, own_tokenizer
from k3train.data.prepare.job import Job, prepare
from k3train.errors import InputError
from k3train.tokenizers.base import CHAT_TOKENS, ByteTokenizer, Unencodable
from k3train.tokenizers.hf import HuggingFaceTokenizer
from k3train.tokenizers.load import tokenizer_from_json, with_chat_tokens
from tests.data.test_conversations import lines
from tests.small_tokenizers import KINDS, WORDS, definition
from tests.toys import config

TEXT = " ".join([*WORDS, *CHAT_TOKENS])


def without(kind, names=CHAT_TOKENS):
    text = definition(kind)
    for name in names:
        text = text.replace(name, name.upper())
    return text


@pytest.mark.parametrize("kind", KINDS)
def test_missing_tokens_take_the_next_ids_and_text_keeps_its_own(kind):
    base = HuggingFaceTokenizer(without(kind, missing := CHAT_TOKENS[1:]))
    extended, size = with_chat_tokens(base), base.vocab_size
    assert extended.specials == base.specials | {name: size + i for i, name in enumerate(missing)}
    assert extended.vocab_size == size + 3 and extended.pieces() == base.pieces() + [b""] * 3
    assert extended.reads(base.identity) and extended.reads(extended.identity)
    assert not base.reads(extended.identity) and not extended.reads("bytes")
    again = tokenizer_from_json(json.loads(json.dumps(extended.to_json())))
    assert again.reads(base.identity) and with_chat_tokens(again) is again
    theirs, ids = tokenizers.Tokenizer.from_str(extended.as_used()), base.encode(TEXT).tolist()
    assert [theirs.token_to_id(name) for name in missing] == [size, size + 1, size + 2]
    for each in (extended, again, HuggingFaceTokenizer(extended.as_used())):
        assert each.identity == extended.identity and each.encode(TEXT).tolist() == ids
        assert each.decode(both := [size, *ids, size + 2]) == theirs.decode(both, skip_special_tokens=False)


def test_gaps_uncovered_text_and_taken_names():
    assert with_chat_tokens(own := ByteTokenizer()) is own
    theirs = tokenizers.Tokenizer(models.WordLevel({"</s>": 0, "a": 1, "b": 5}))
    theirs.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    theirs.add_special_tokens(["</s>"])
    extended = with_chat_tokens(HuggingFaceTokenizer(theirs.to_str()))
    assert tokenizers.Tokenizer.from_str(extended.as_used()).encode("b <|open|> <|end_of_msg|>").ids == [
        5,
        6,
        9,
    ]
    with pytest.raises(Unencodable):
        extended.encode("a c")
    theirs.add_tokens(["<|sep|>"])
    with pytest.raises(InputError, match=r"has <\|sep\|> as ordinary text"):
        with_chat_tokens(HuggingFaceTokenizer(theirs.to_str()))


def test_stores_and_positions_of_the_base_tokenizer_fit_the_extended_one(tmp_path, capsys):
    (name := tmp_path / "tokenizer.json").write_text(without("byte-level"))
    (tmp_path / "a.jsonl").write_text(lines({"text": TEXT * i, "prompt": "Q", "output": "A"} for i in (1, 2)))
    for kind in ("text", "chat"):
        prepare(Job([str(tmp_path / "a.jsonl")], str(tmp_path / kind), str(name), format=kind))
    keys = {"data__tokenizer": name, "model__vocab_size": 1024, "train__seq_len": 128}
    text = config(data__path=tmp_path / "text", **keys)
    chat = config(objective="sft", data__path=tmp_path / "chat", **keys)
    base, extended = own_tokenizer(text), own_tokenizer(chat)
    assert extended.vocab_size == base.vocab_size + 4
    position = (stream := Loader(text).stream()).position(3)
    np.testing.assert_equal(Loader(text, extended, position).stream(3, position).batch(3), stream.batch(3))
    assert extended.specials["<|end_of_msg|>"] in Loader(chat).stream().batch(0).targets
    with pytest.raises(InputError, match="the store was made with the tokenizer"):
        Loader(chat, ByteTokenizer())
    keys = {"objective": "sft", "data.path": tmp_path / "chat", "data.tokenizer": name, "train.seq_len": 128}
    flags = [
        f"--config.{key}={value}" for key, value in (keys | {"model.vocab_size": base.vocab_size}).items()
    ]
    assert main(["batch", "--config=smoke", *flags, "--step=1", "--rows=0"]) == 0
    assert "<|sep|>Q<|close|>" in capsys.readouterr().out
