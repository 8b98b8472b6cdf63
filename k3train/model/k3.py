"""The Kimi K3 model: its parts, and how they fit. `k3train.execution` runs them."""

import inspect
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from k3train.config import code
from k3train.config.model import ModelConfig, SublayerConfig
from k3train.core.params import ParamSpec, RouterBias, param, stack
from k3train.errors import InputError
from k3train.model.attn_res import Depth, DepthMix
from k3train.model.kda import KDA
from k3train.model.mla import MLA
from k3train.model.moe import Dense, MoE
from k3train.model.mtp import MTP
from k3train.model.sublayer import Sublayer
from k3train.model.vision import Vision

_BUILT_IN: dict[str, type[Sublayer]] = {"kda": KDA, "mla": MLA, "dense": Dense, "moe": MoE}


class K3(nnx.Module):
    """A stack of sub-layers, two a layer, each of which reads a mix of all that came before it.

        b_0 = embed_tokens[id],    p = 0
        for each sub-layer f:      p += f(norm(mix(b_0, ..., b_n, p)))
        after each block:          b_{n+1} = p,    p = 0
        logits = norm(mix(b_0, ..., b_N)) lm_head

    `stack` holds one module for each kind of sub-layer, whose weights have a leading axis of layers.
    """

    def __init__(self, cfg: ModelConfig) -> None:
        self.cfg = cfg
        vocabulary, width, std = cfg.vocab_size, cfg.hidden_size, cfg.initializer_range
        self.embed_tokens = param(ParamSpec((vocabulary, width), ("vocab", "embed"), "normal", std))
        self.stack: dict[str, Any] = nnx.data(
            {kind: stack(sublayer(cfg, kind), len(cfg.layers_of(kind))) for kind in cfg.kinds}
        )
        self.read = DepthMix(cfg)
        self.lm_head = param(ParamSpec((width, vocabulary), ("embed", "vocab"), "normal", std))
        if cfg.mtp_layers:
            self.mtp = MTP(cfg)
        if cfg.vision:
            self.vision = Vision(cfg.vision, width)

    def sublayers(self) -> list[tuple[Sublayer, int]]:
        """Each kind of the stack and of the MTP layer, and how many there are of it."""
        found = [(module, len(self.cfg.layers_of(kind))) for kind, module in self.stack.items()]
        return found + ([(self.mtp.mla, 1), (self.mtp.ffn, 1)] if self.cfg.mtp_layers else [])


def final_mix(read: DepthMix, depth: Depth, taps: tuple[int, ...] = ()) -> Array:
    """The last mix over depth. The sums of the blocks `taps`, counted from 1, come before it along `D`."""
    closed = len(depth.bank_NBTD)
    sums = [depth.bank_NBTD[tap] if tap < closed else depth.partial_BTD for tap in taps]
    return jnp.concatenate([*sums, read.mix(*depth, jnp.ones(closed + 1, bool))[0]], axis=-1)


def sublayer(cfg: ModelConfig, kind: str) -> Sublayer:
    """One that has shapes in place of weights."""
    own = {each.kind: each for each in cfg.sublayers}
    return _users_sublayer(cfg, own[kind]) if kind in own else _BUILT_IN[kind](cfg)


def _users_sublayer(cfg: ModelConfig, entry: SublayerConfig) -> Sublayer:
    cls = code.resolve(entry.code)
    if not (inspect.isclass(cls) and issubclass(cls, Sublayer)):
        raise InputError(f"{entry.code} must be a subclass of k3train.Sublayer")
    if missing := sorted(cls.__abstractmethods__):
        raise InputError(f"{entry.code} must define {' and '.join(missing)}")
    try:
        module = cls(cfg, **entry.options)
    except Exception as error:
        raise code.failure(entry.code.rpartition(":")[0], error) from error
    if not isinstance(getattr(module, "read", None), DepthMix):
        raise InputError(
            f"{entry.code}: its __init__ must call super().__init__(cfg), and leave self.read alone"
        )
    for path, node in jax.tree.leaves_with_path(module, is_leaf=lambda x: isinstance(x, nnx.Variable)):
        if not (isinstance(node, RouterBias) or (isinstance(node, nnx.Param) and hasattr(node, "spec"))):
            raise InputError(
                f"{entry.code}: make self{jax.tree_util.keystr(path)} with matrix, vector or param from "
                "k3train.layers, which say how it is initialised, sharded and updated"
            )
    return module
