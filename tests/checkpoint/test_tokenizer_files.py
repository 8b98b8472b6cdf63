"""An export's tokenizer, as k3train and as the `tokenizers` library read it."""

import base64

import pytest
import tokenizers
from hypothesis import example, given
from hypothesis import strategies as st

from k3train.tokenizers.files import CUT, GUARD, tokenizer_files
from k3train.tokenizers.load import load_tokenizer, tokenizer_from_json
from tests.data.test_tokenizers import MERGES, byte_level


def described(kind):
    if kind == "hf":  # It has no separator, and settings that training leaves out.
        backend = byte_level(specials=["<s>"])
        backend.enable_truncation(4)
        backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
        return {"definition": backend.to_str()}
    pieces = [bytes([byte]) for byte in range(256)] + MERGES
    return {"ranks": "".join(f"{base64.b64encode(x).decode()} {rank}\n" for rank, x in enumerate(pieces))}


@pytest.fixture(scope="module", params=["bytes", "hf", "tiktoken"])
def written(request, tmp_path_factory):
    folder, tokenizer = (
        tmp_path_factory.mktemp("files"),
        tokenizer_from_json({"kind": request.param} | described(request.param)),
    )
    for name, text in tokenizer_files(tokenizer).items():
        (folder / name).write_bytes(text.encode())
    return tokenizer, folder, tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))


def test_its_identity_and_its_special_tokens_are_kept(written):
    ours, folder, theirs = written
    assert load_tokenizer(str(folder)).identity == ours.identity
    assert {name: theirs.token_to_id(name) for name in ours.specials} == ours.specials
    assert theirs.get_vocab_size() == ours.vocab_size


@given(
    text=st.text(st.characters(codec="utf-8", exclude_characters=CUT + GUARD)) | st.text("helo 1234C's\n你")
)
@example(text="hello hello's 1234567 callCase  a你好\r\n\n DON'T")
def test_hugging_face_gives_the_same_ids(written, text):
    ours, _, theirs = written
    assert theirs.encode(text).ids == ours.encode(text).tolist()
    assert theirs.decode(ours.encode(text).tolist()) == text
