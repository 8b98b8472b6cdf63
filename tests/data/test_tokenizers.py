"""The three kinds of tokenizer, on small vocabularies made here."""

import base64
import json

import pytest
import tokenizers
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from k3train.errors import InputError
from k3train.tokenizers.load import load_tokenizer, tokenizer_from_json

MERGES = [b"he", b"ll", b"hell", b"hello", b"12", b"123", b"1234", b"lC", b" h", b"'s", b"o's", b"a\xe4"]


def byte_level(specials=("<|endoftext|>", "<pad>")):
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        special_tokens=list(specials), initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(["hello world, héllo 你好"] * 3, trainer)
    return tokenizer


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizers")
    byte_level().save(str(folder / "tokenizer.json"))
    (folder / "k3").mkdir()
    pieces = [bytes([byte]) for byte in range(256)] + MERGES
    lines = [f"{base64.b64encode(piece).decode()} {rank}\r\n" for rank, piece in enumerate(pieces)]
    (folder / "k3" / "tiktoken.model").write_text("".join(lines))
    return folder


@pytest.fixture(scope="module", params=["bytes", "hf", "tiktoken"])
def tokenizer(request, folder):
    return load_tokenizer(
        {"bytes": "bytes", "hf": str(folder), "tiktoken": str(folder / "k3")}[request.param]
    )


@settings(derandomize=True, deadline=None, max_examples=50, database=None)
@given(text=st.text())
@example(text="hello [EOS]<|endoftext|><pad><|end_of_msg|> 你好")
def test_text_survives_and_never_becomes_special(tokenizer, text):
    ids = tokenizer.encode(text)
    assert tokenizer.decode(ids) == text
    assert not set(ids.tolist()) & set(tokenizer.specials.values())
    assert tokenizer.token_bytes[ids].sum() == len(text.encode())


def test_a_saved_tokenizer_is_the_same_one(tokenizer):
    again = tokenizer_from_json(json.loads(json.dumps(tokenizer.to_json())))
    assert again.identity == tokenizer.identity and again.vocab_size == len(tokenizer.token_bytes)
    assert again.encode("hello world").tolist() == tokenizer.encode("hello world").tolist()
    assert tokenizer.token_bytes[tokenizer.eos_id] == 0
    assert tokenizer.decode([-1, tokenizer.vocab_size]) == "\ufffd\ufffd"


def test_a_million_spaces_encode(tokenizer):
    text = "a" + " " * 1_100_000 + "b"
    assert tokenizer.token_bytes[tokenizer.encode(text)].sum() == len(text)


def test_bytes_keeps_its_ids():
    tokenizer = load_tokenizer("bytes")
    assert (tokenizer.vocab_size, tokenizer.eos_id, tokenizer.encode("é").tolist()) == (272, 257, [195, 169])


def test_k3s_pattern_and_special_ids(folder):
    tokenizer = load_tokenizer(str(folder / "k3" / "tiktoken.model"))
    first = 256 + len(MERGES)
    assert (tokenizer.vocab_size, tokenizer.eos_id) == (first + 256, first + 1)
    assert (
        tokenizer.decode([first + 2, first + 8, first + 255])
        == f"<|end_of_msg|><|reserved_token_{first + 8}|>[PAD]"
    )
    # No merge crosses three digits, a change of case or the start of Han; an ending stays with its word.
    pieces = [tokenizer.pieces()[i] for i in tokenizer.encode("1234lCo's\na你")]
    assert pieces == [b"123", b"4", b"l", b"C", b"o's", b"\n", b"a", b"\xe4", b"\xbd", b"\xa0"]


def test_a_files_own_truncation_padding_and_template_are_ignored(folder, tmp_path):
    saved = byte_level()
    expected = saved.encode("hello world, hello").ids
    saved.enable_truncation(2)
    saved.enable_padding(length=64)
    saved.post_processor = processors.TemplateProcessing(single="<pad> $A", special_tokens=[("<pad>", 1)])
    (tmp_path / "t.json").write_text(saved.to_str(), encoding="utf-16")
    tokenizer = load_tokenizer(str(tmp_path / "t.json"))
    assert tokenizer.encode("hello world, hello").tolist() == expected and tokenizer.eos_id == 0
    assert tokenizer.identity == load_tokenizer(str(folder)).identity
    saved.normalizer = normalizers.Lowercase()
    saved.save(str(tmp_path / "t.json"))
    assert load_tokenizer(str(tmp_path / "t.json")).identity != tokenizer.identity


def test_a_separator_is_added_when_there_is_none(tmp_path):
    saved = byte_level(specials=())
    saved.save(str(tmp_path / "tokenizer.json"))
    tokenizer = load_tokenizer(str(tmp_path))
    assert tokenizer.eos_id == saved.get_vocab_size() == tokenizer.vocab_size - 1


def test_specials_that_are_also_ordinary_pieces_stay_text(tmp_path):
    pieces = [("<unk>", 0.0), ("</s>", 0.0), *((character, -5.0) for character in "▁<>/sunkab")]
    saved = tokenizers.Tokenizer(models.Unigram(pieces, unk_id=0))
    saved.add_special_tokens(["<unk>", "</s>"])
    saved.save(str(tmp_path / "tokenizer.json"))
    tokenizer = load_tokenizer(str(tmp_path))
    ids = tokenizer.encode("a</s>b<unk>")
    assert ids.min() > 1 and tokenizer.decode(ids) == "a</s>b<unk>"
    assert tokenizer.encode("a?").tolist() == [10, 0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{}", "t is not a usable"),
        ("QQ== 0\n!! 1", "line 2"),
        ("QQ== 0", "no token"),
        (None, "does not exist"),
    ],
)
def test_bad_files_are_named(tmp_path, content, message):
    if content is not None:
        (tmp_path / "t").write_text(content)
    with pytest.raises(InputError, match=message):
        load_tokenizer(str(tmp_path / "t"))
