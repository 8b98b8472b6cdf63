"""Finding the number that a key stands for, which only a tool knows."""

import itertools
import random

TOOLS = [{"name": "get", "parameters": {"key": "string"}}]


def problems(split: str) -> list[dict]:
    pick = random.Random(0)
    keys = pick.sample(["".join(letters) for letters in itertools.product("abcdefghijklmn", repeat=3)], 2400)
    everything = [
        {"prompt": f"find {key}", "key": key, "answer": str(pick.randrange(10, 100))} for key in keys
    ]
    return everything[:400] if split == "test" else everything[400:]


def run_tool(problem: dict, replies: list[dict], name: str, arguments: dict) -> str:
    return problem["answer"] if arguments.get("key") == problem["key"] else "no such key"


def verify(problem: dict, replies: list[dict]) -> float:
    return replies[-1]["content"] == problem["answer"]
