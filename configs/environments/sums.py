"""Adding four digits. Working through the running totals is longer than guessing, and right."""

import itertools
import random


def problems(split: str) -> list[dict]:
    everything = list(itertools.product(range(1, 8), repeat=4))
    random.Random(0).shuffle(everything)
    chosen = everything[:400] if split == "test" else everything[400:]
    return [{"prompt": "add " + "+".join(map(str, digits)), "answer": str(sum(digits))} for digits in chosen]


def verify(problem: dict, replies: list[dict]) -> float:
    return replies[-1]["content"] == problem["answer"]
