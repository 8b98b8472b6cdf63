"""What a caller asks of the engine, checked, and what it gets."""

import dataclasses
import hashlib
import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from k3train.data.batch import Picture
from k3train.errors import InputError

MOST_ALTERNATIVES = 20


def is_whole(number: Any, least: int, below: float = math.inf) -> bool:
    return isinstance(number, int | np.integer) and type(number) is not bool and least <= int(number) < below


def checked_prompt(name: str, prompt: Any, vocabulary: int) -> list[int]:
    ids = np.asarray(prompt)
    if ids.ndim != 1 or not ids.size or not np.issubdtype(ids.dtype, np.integer):
        raise InputError(f"{name} must be a list of at least one token id, got {prompt!r:.60}")
    if ids.min() < 0 or ids.max() >= vocabulary:
        raise InputError(f"{name} must hold ids from 0 to {vocabulary - 1}")
    return ids.tolist()


@dataclasses.dataclass
class SamplingParams:
    """As `generate` takes them. A draw depends only on `seed`, `index` and the token's position."""

    max_tokens: int = 32
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0
    stop_ids: Collection[int] = ()
    index: int = -1
    """From 0, its place among the requests that share the seed."""
    alternatives: int = 0
    """How many of the likeliest tokens to report at each place, up to `MOST_ALTERNATIVES`."""
    scores_prompt: bool = False
    """The prompt's tokens get log-probabilities too, so none of them comes from the cache."""

    def __post_init__(self) -> None:
        given = self.stop_ids
        stops = np.asarray(list(given)).tolist() if isinstance(given, Iterable) else [None]
        for name, good, wanted in (
            ("max_tokens", is_whole(self.max_tokens, 0, 2**24), "from 0 to 2**24 - 1"),
            ("temperature", 0 <= self.temperature < math.inf, "finite and at least 0"),
            ("top_p", 0 < self.top_p <= 1, "above 0 and at most 1"),
            ("seed", is_whole(self.seed, 0, 2**32), "an integer from 0 to 2**32 - 1"),
            ("stop_ids", all(is_whole(stop, 0) for stop in stops), "a list of token ids"),
        ):
            if not good:
                raise InputError(f"{name} must be {wanted}, got {getattr(self, name)!r}")
        self.stop_ids = frozenset(stops)


class Image:
    """One image of a prompt, or a chunk of video."""

    def __init__(self, places_N: np.ndarray, grid: Sequence[int], pixel_values: np.ndarray) -> None:
        """`places` are those of its placeholders in the prompt. The others are as a model takes them."""
        self.places_N, self.grid, self.pixel_values = places_N, tuple(map(int, grid)), pixel_values
        described = repr((self.grid, pixel_values.dtype)).encode()
        self.digest = hashlib.sha256(described + pixel_values.tobytes()).digest()

    @classmethod
    def of(cls, picture: Picture) -> "Image":
        places_N = picture.start + np.arange(picture.tokens)
        return cls(places_N, picture.grid, picture.patches.reshape(-1, *picture.patches.shape[3:]))


class Scored(NamedTuple):
    """A token. Log-probabilities are the model's own, at temperature 1 and over its whole head."""

    token: int
    log_prob: float
    alternatives: Sequence[tuple[int, float]] = ()


@dataclasses.dataclass(eq=False)
class Request:
    tokens: list[int]
    """The prompt, and then `ids`."""
    params: SamplingParams
    images: Sequence[Image] = ()
    recurring: int = 0
    """How much of the prompt the next turn will start with, if that is known to be less than all."""
    number: int = 0
    """In the order of coming."""
    ids: list[int] = dataclasses.field(default_factory=list)
    """What has been drawn so far."""
    log_probs: list[float] = dataclasses.field(default_factory=list)
    alternatives: list[Sequence[tuple[int, float]]] = dataclasses.field(default_factory=list)
    prompt_scores: list[Scored] = dataclasses.field(default_factory=list)
    """If they are asked for: those of the prompt's tokens after the first."""
    done: bool = False
    stopped: bool = False
    """It ended at a stop id, which is the last of `ids`."""
    broken: bool = False
    """It ended at logits that were not finite."""
    cached: int = 0
    """How many of the prompt's tokens came from the prefix cache."""
    row: int = -1
    computed: int = 0
    """How many of `tokens` the devices have been given. While that is all, they may be further still."""

    def append(self, token: int, log_prob: float, alternatives: Sequence[tuple[int, float]] = ()) -> None:
        self.computed = len(self.tokens)
        self.tokens.append(token)
        self.ids.append(token)
        self.log_probs.append(log_prob)
        self.alternatives.append(alternatives)
        self.stopped = token in self.params.stop_ids
        self.done = self.stopped or len(self.ids) == self.params.max_tokens
