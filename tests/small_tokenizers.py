"""A small tokenizer of each kind, trained here by the `tokenizers` library."""

import functools
import json
import string

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

MARKS = ["<|open|>", "<|close|>", "<|sep|>", "<|end_of_msg|>"]
SPECIALS = ["<unk>", "<s>", "</s>", *MARKS]
_TEXT = "the old mill opens at 9 and the miller's café shuts at 12 . , -- ... aaaa 東京"
WORDS = _TEXT.split()
_TAGS = (
    'message role user assistant system think response tools call tool index argument key type string _ = "'
)
KINDS = ["byte-level", "sentencepiece", "unigram", "wordpiece", "suffix", "word-level"]


@functools.cache
def _trained(kind):
    alphabet = list(string.ascii_letters + string.digits + string.punctuation)
    options = {"special_tokens": SPECIALS, "show_progress": False}
    if kind in ("byte-level", "lacking"):
        made = tokenizers.Tokenizer(models.BPE())
        made.pre_tokenizer, made.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
        every = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(
            initial_alphabet=[*alphabet, "Ċ"] if kind == "lacking" else every, **options
        )
    elif kind == "sentencepiece":  # As Llama 2's: no pre-tokenizer, and bytes for what it lacks.
        made = tokenizers.Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
        made.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        made.decoder = decoders.Sequence(
            [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        )
        trainer = trainers.BpeTrainer(initial_alphabet=alphabet, max_token_length=8, **options)
    elif kind == "unigram":
        made = tokenizers.Tokenizer(models.Unigram())
        made.pre_tokenizer, made.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        trainer = trainers.UnigramTrainer(initial_alphabet=alphabet, unk_token="<unk>", **options)
    elif kind == "wordpiece":
        made = tokenizers.Tokenizer(models.WordPiece(unk_token="<unk>"))
        made.pre_tokenizer, made.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
        trainer = trainers.WordPieceTrainer(initial_alphabet=alphabet, **options)
    elif kind == "suffix":
        made = tokenizers.Tokenizer(models.BPE(unk_token="<unk>", end_of_word_suffix="</w>"))
        made.pre_tokenizer, made.decoder = pre_tokenizers.Whitespace(), decoders.BPEDecoder()
        trainer = trainers.BpeTrainer(initial_alphabet=alphabet, end_of_word_suffix="</w>", **options)
    else:
        made = tokenizers.Tokenizer(models.WordLevel(unk_token="<unk>"))
        made.pre_tokenizer, trainer = pre_tokenizers.Whitespace(), trainers.WordLevelTrainer(**options)
    words = [word for word in WORDS if word.isascii() or kind != "lacking"]
    made.train_from_iterator([" ".join(words), " ".join(words[::-1]), _TAGS, '=" ""'] * 3, trainer)
    saved = json.loads(made.to_str())
    if kind == "sentencepiece":
        vocabulary = saved["model"]["vocab"]
        vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
    return json.dumps(saved)


def definition(kind, **replaced):
    """The text of its `tokenizer.json`. The kind `lacking` is byte-level, with the bytes of ASCII alone."""
    return json.dumps(json.loads(_trained(kind)) | replaced)


def library(kind):
    return tokenizers.Tokenizer.from_str(_trained(kind))


def ours(kind, **replaced):
    from k3train.tokenizers.load import tokenizer_from_json

    return tokenizer_from_json({"kind": "hf", "definition": definition(kind, **replaced)})


def saved(kind, folder):
    (path := folder / "tokenizer.json").write_text(definition(kind))
    return str(path)
