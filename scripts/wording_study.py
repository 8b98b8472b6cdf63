"""Ten wordings once, against one wording ten times: python scripts/wording_study.py FOLDER

Each of 400 invented people lives in one of 20 towns. Both arms see each fact ten times, in sentences of equal
length, and so have equal tokens. A fact is scored on the likeliest town after a wording that is new:

- to the fact: both arms saw it, but only for 200 other people, who appear in all eleven wordings;
- to the model: no sentence had it, though its words are known.

Each arm starts from fresh weights, and again from a model that has had five passes over the other people.
"""

import itertools
import json
import pathlib
import random
import sys

import numpy as np
import tokenizers

import k3train

WORDINGS = [
    "{} has a small house in",
    "the home of {} is in",
    "these days {} is living in",
    "you will find {} living in",
    "every night {} goes home to",
    "post for {} is sent to",
    "last year {} moved house to",
    "we went to see {} in",
    "the town that {} loves is",
    "{} is a proud citizen of",
    "friends of {} visit them in",
    "the small house of {} is",
]
SCORED = {"new to the fact": WORDINGS[10], "new to the model": WORDINGS[11]}
TOWNS, PEOPLE, OTHERS = [f"town{n}" for n in range(20)], 400, 200
NAMES = [f"first{n % 30} last{n}" for n in range(PEOPLE + OTHERS)]


def write_tokenizer(path: pathlib.Path) -> tokenizers.Tokenizer:
    words = dict.fromkeys(" ".join(["<unk>", *WORDINGS, *TOWNS, *NAMES]).split())
    found = tokenizers.Tokenizer(tokenizers.models.WordLevel({x: n for n, x in enumerate(words)}, "<unk>"))
    found.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    found.add_special_tokens(["<|endoftext|>"])
    found.save(str(path))
    return found


def train(workdir: pathlib.Path, texts: list[str], seed: int, start: pathlib.Path | None = None) -> None:
    """One pass. A sentence has nine tokens with its separator."""
    (path := workdir.with_suffix(".jsonl")).write_text("\n".join(json.dumps({"text": x}) for x in texts))
    config = k3train.get_config("chat_base")
    config.model.update(vocab_size=768, mtp_layers=0)
    config.data.update(path=str(path), tokenizer=str(workdir.with_name("tokenizer.json")), held_out=0.0)
    config.train.update(steps=len(texts) * 9 // (4 * 36), batch_size=4, seq_len=36, seed=seed)
    config.eval.every = 0
    k3train.train(config, workdir, init_from=start)


def study(
    folder: pathlib.Path, tokenizer: tokenizers.Tokenizer, is_varied: bool, is_warm: bool, seed: int
) -> dict:
    rng, base = random.Random(seed), folder / f"base-{seed}"
    homes, usual = rng.choices(TOWNS, k=len(NAMES)), rng.choices(WORDINGS[:10], k=PEOPLE)
    said = [WORDINGS[:10] if is_varied else [x] * 10 for x in usual] + [WORDINGS[:11]] * OTHERS
    texts = [
        f"{x.format(name)} {home}" for name, home, own in zip(NAMES, homes, said, strict=True) for x in own
    ]
    if is_warm:
        others = texts[10 * PEOPLE :] * 5
        train(base, random.Random(seed).sample(others, len(others)), seed)
    rng.shuffle(texts)
    train(
        workdir := folder / f"{'ten' if is_varied else 'one'}-{seed}{'-warm' * is_warm}",
        texts,
        seed,
        base if is_warm else None,
    )
    model, towns = k3train.load(workdir), [tokenizer.token_to_id(x) for x in TOWNS]

    def accuracy(wordings: list[str]) -> float:
        ids = np.array(
            [tokenizer.encode(x.format(name)).ids for x, name in zip(wordings, NAMES, strict=False)]
        )
        return float(
            np.mean(np.array(TOWNS)[np.asarray(model(ids))[:, -1, towns].argmax(1)] == homes[:PEOPLE])
        )

    return {"seen": accuracy(usual)} | {label: accuracy([x] * PEOPLE) for label, x in SCORED.items()}


if __name__ == "__main__":
    (root := pathlib.Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    words = write_tokenizer(root / "tokenizer.json")
    for warm, each in itertools.product((False, True), (1, 2, 3)):
        for label, varied in {"one wording": False, "ten wordings": True}.items():
            found = study(root, words, varied, warm, each)
            print(f"{'Warm' if warm else 'Fresh'}, {label}, seed {each}: {found}", flush=True)
