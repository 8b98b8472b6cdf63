"""A tokenizer as the files of a Hugging Face directory."""

import json

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from k3train.tokenizers.base import Tokenizer
from k3train.tokenizers.hf import HuggingFaceTokenizer, byte_level_alphabet
from k3train.tokenizers.load import SAVED_TOKENIZER
from k3train.tokenizers.tiktoken import PATTERN, TiktokenTokenizer

# Noncharacters with which a chat template steers the tokenizer. Neither gives a token.
CUT = "\ufdd0"  # Ends a token.
GUARD = "\ufdd1"  # Inside a special token's spelling, keeps it text.


def _byte_level_bpe(tokenizer: Tokenizer, pattern: str | None) -> tokenizers.Tokenizer:
    """For a tokenizer whose ids are its ranks: any two pieces that spell a third merge, lowest id first."""
    letters = {byte: letter for letter, byte in byte_level_alphabet().items()}
    ids = {"".join(map(letters.__getitem__, piece)): i for i, piece in enumerate(tokenizer.pieces()) if piece}
    merges = [
        (word[:cut], word[cut:])
        for word in ids
        for cut in range(1, len(word))
        if word[:cut] in ids and word[cut:] in ids
    ]
    built = tokenizers.Tokenizer(models.BPE(ids, merges, ignore_merges=True))
    split = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")] if pattern else []
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    built.pre_tokenizer, built.decoder = pre_tokenizers.Sequence([*split, as_bytes]), decoders.ByteLevel()
    built.add_special_tokens(sorted(tokenizer.specials, key=tokenizer.specials.__getitem__))
    return built


def _steerable(definition: str) -> str:
    """The same tokenizer, which obeys `CUT` and `GUARD`."""
    found = json.loads(definition)
    for token in found["added_tokens"]:
        token["normalized"] &= not token["special"]  # So it is looked for while the guards are there.
    guard = {"type": "Replace", "pattern": {"String": GUARD}, "content": ""}
    cut = {"type": "Split", "pattern": {"String": CUT}, "behavior": "Removed", "invert": False}
    for part, key, step in (("normalizer", "normalizers", guard), ("pre_tokenizer", "pretokenizers", cut)):
        steps = found[part].get(key, [found[part]]) if found[part] else []
        found[part] = {"type": "Sequence", key: steps if step in steps else [step, *steps]}
    return json.dumps(found)


def tokenizer_files(
    tokenizer: Tokenizer, end_id: int | None = None, chat_template: object = None
) -> dict[str, str]:
    """Text by file name. `load_tokenizer` prefers our own file, which keeps the tokenizer's identity.

    `end_id` is the special token that ends a sample, if that is not the separator.
    """
    saved = tokenizer.to_json()
    files = {SAVED_TOKENIZER: json.dumps(saved)}
    if isinstance(tokenizer, HuggingFaceTokenizer):
        files["tokenizer.json"] = tokenizer.as_used()
    elif isinstance(tokenizer, TiktokenTokenizer):
        files["tiktoken.model"] = saved["ranks"]
        files["tokenizer.json"] = _byte_level_bpe(tokenizer, PATTERN).to_str()
    else:
        files["tokenizer.json"] = _byte_level_bpe(tokenizer, None).to_str()
    if "<|open|>" in tokenizer.specials:
        files["tokenizer.json"] = _steerable(files["tokenizer.json"])
    names = {i: name for name, i in tokenizer.specials.items()}
    end = names[tokenizer.eos_id if end_id is None else end_id]
    pad = "[PAD]" if "[PAD]" in tokenizer.specials else names[tokenizer.eos_id]
    roles = {"bos_token": "[BOS]", "eos_token": end, "pad_token": pad}
    config = {
        "added_tokens_decoder": {i: {"content": names[i], "special": True} for i in sorted(names)},
        **({"chat_template": chat_template} if chat_template else {}),
        "clean_up_tokenization_spaces": False,
        "tokenizer_class": "PreTrainedTokenizerFast",
        **{role: name for role, name in roles.items() if name in tokenizer.specials},
    }
    return files | {"tokenizer_config.json": json.dumps(config, indent=2) + "\n"}
