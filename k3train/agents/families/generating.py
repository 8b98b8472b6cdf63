"""A family's problems, from a function that draws one."""

import json
import random
import zlib
from collections.abc import Callable
from typing import Any

Problem = dict[str, Any]
LEVELS = (1, 2, 3)
_COUNTS = {"train": 500, "test": 50}


def generator(draw: Callable[[random.Random, int], Problem]) -> Callable[..., list[Problem]]:
    """An environment's `problems`. The split follows from a problem's `identity`, so none is in both."""

    def problems(split: str, level: str | None = None) -> list[Problem]:
        if level is not None and level not in map(str, LEVELS):
            raise ValueError(f"the level must be 1, 2 or 3, not {level!r}")
        found: dict[str, Problem] = {}
        for own in LEVELS if level is None else (int(level),):
            rng, wanted = random.Random(f"{split} {own}"), len(found) + _COUNTS[split]
            while len(found) < wanted:
                identity = json.dumps((problem := draw(rng, own)).pop("identity"))
                if (zlib.crc32(identity.encode()) % 5 == 0) == (split == "test"):
                    found.setdefault(identity, problem | {"level": own})
        return list(found.values())

    return problems
