"""Putting five letters in order."""

import itertools
import random


def problems(split: str) -> list[dict]:
    chosen = random.Random(0).sample(list(itertools.permutations("abcdefghij", 5)), 2400)
    chosen = chosen[:400] if split == "test" else chosen[400:]
    return [{"prompt": "sort " + "".join(letters), "answer": "".join(sorted(letters))} for letters in chosen]


def verify(problem: dict, replies: list[dict]) -> float:
    return replies[-1]["content"] == problem["answer"]
