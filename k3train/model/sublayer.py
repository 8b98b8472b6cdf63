"""What the stack, the cache, the planner and the report ask of a sub-layer. None of them lists kinds."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from k3train.config.model import ModelConfig
from k3train.config.schema import Config
from k3train.core.stats import Stats, is_loss
from k3train.errors import InputError
from k3train.model.attn_res import DepthMix
from k3train.model.setup import Setup, Tokens


class Cache(NamedTuple):
    """What one sub-layer keeps while decoding. Each field is a tree of arrays that start as zeros."""

    state: Any = None
    """`[rows, ...]`: of one size, however many tokens it sums up."""
    entries: Any = None
    """`[rows, capacity, ...]`: one for each token. Those past a row's length may hold anything finite."""


class Sublayer(nnx.Module):
    """One branch `f` of the stack: `p += f(norm(mix over depth))`.

    Its methods see one device's rows, and whole weights.
    """

    context_parallel: ClassVar[bool] = False
    """Whether it is right when `mesh.context` gives each device only a piece of every row."""
    reads_pages: ClassVar[bool] = False
    """Whether `decode` takes `Pages` for each array of entries. If not, whole rows are copied out for it."""

    def __init_subclass__(cls, **options: Any) -> None:
        """A class that changes the mathematics must not decode by its parent's."""
        super().__init_subclass__(**options)
        own, stale = set(vars(cls)), set[str]()
        if "decode" in own:
            stale = {"speculate", "rewind", "reads_pages"}
        elif "__call__" in own and not issubclass(cls, TokenwiseSublayer):
            stale = {"decode", "speculate", "rewind", "reads_pages"}
        for name in stale - own:
            setattr(cls, name, getattr(Sublayer, name))

    def __init__(self, cfg: ModelConfig) -> None:
        self.cfg, self.read = cfg, DepthMix(cfg)

    @abc.abstractmethod
    def __call__(self, x_BTD: Array, tokens: Tokens) -> tuple[Array, Stats]:
        """The output, and any statistics (`Sum`, `Max`) and losses (`Loss`) by name."""

    @abc.abstractmethod
    def flops(self, seq_len: int) -> float:
        """A token's, forward, in a row that is one document. Products with its matrices are counted apart."""

    @abc.abstractmethod
    def saved_bytes(self, setup: Setup, seq_len: int) -> float:
        """A token's intermediate values that the backward pass needs."""

    def kept_bytes(self, setup: Setup) -> float:
        """Those of them that it names as `COSTLY`, which selective remat keeps."""
        return 0

    def workspace_bytes(self, setup: Setup, rows: int, seq_len: int) -> float:
        """What it holds while it runs, beside those and its own weights."""
        return 0

    def sent_bytes(self, setup: Setup, rows: int, seq_len: int) -> Mapping[str, float]:
        """By link, what its own collectives send for a microbatch, in all passes. Weights are apart."""
        return {}

    def overhead(self, setup: Setup, rows: int, seq_len: int) -> Mapping[str, float]:
        """By `plan`'s rates, the FLOPs and bytes that the mesh adds to a microbatch's passes."""
        return {}

    def trials(self, setup: Setup, rows: int, seq_len: int) -> dict[str, Any]:
        """By op, the sizes at which it calls those that have several backends."""
        return {}

    def figures(self, stats: Mapping[str, np.ndarray], tokens: int, config: Config) -> dict[str, Any]:
        """What `metrics.jsonl` says of one layer, from its statistics over a step of so many `tokens`."""
        return {name: x / tokens if is_loss(name) else x for name, x in stats.items()}

    def empty_cache(self, rows: int, capacity: int, dtype: DTypeLike) -> Cache:
        raise InputError(f"{type(self).__name__} cannot generate: it has no empty_cache method")

    def decode(self, x_BTD: Array, tokens: Tokens, cache: Cache) -> tuple[Array, Cache]:
        """The output for tokens that follow `cache`, and the cache after them. Padding must not change it."""
        raise InputError(f"{type(self).__name__} cannot generate: it has no decode method")

    def speculate(self, x_BTD: Array, tokens: Tokens, cache: Cache) -> tuple[Array, tuple[Any, Cache]]:
        """`decode` for tokens that may be taken back.

        Its second result is for `rewind`: any arrays `[rows, ...]`, and a cache with the old state.
        """
        y_BTD, after = self.decode(x_BTD, tokens, cache)
        return y_BTD, (x_BTD, after._replace(state=cache.state))

    def rewind(self, speculated: Sequence[Any], kept: Tokens) -> Cache:
        """The cache after only those that are `kept`. Later tokens overwrite the others' entries."""
        x_BTD, cache = speculated
        return self.decode(x_BTD, kept, cache)[1] if jax.tree.leaves(cache.state) else cache


class TokenwiseSublayer(Sublayer):
    """One that takes each token by itself, as a feed-forward does."""

    context_parallel = True

    def flops(self, seq_len: int) -> float:
        return 0

    def empty_cache(self, rows: int, capacity: int, dtype: DTypeLike) -> Cache:
        return Cache()

    def decode(self, x_BTD: Array, tokens: Tokens, cache: Cache) -> tuple[Array, Cache]:
        return self(x_BTD, tokens)[0], cache
