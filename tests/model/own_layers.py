"""Sub-layers as a user would write them, rightly and wrongly."""

import dataclasses

import jax.numpy as jnp
from flax import nnx

from k3train.layers import KDA, Cache, Loss, Sublayer, Sum, TokenwiseSublayer, matrix, project


class RunningMean(Sublayer):
    """Its decoding state is a sum, which only the default `rewind` can take back."""

    def __init__(self, cfg):
        super().__init__(cfg)
        self.w = matrix(0.2, embed=cfg.hidden_size, inner=cfg.hidden_size)

    def __call__(self, x, tokens):
        ids = tokens.segment_ids_BT
        seen = (ids[:, :, None] == ids[:, None]) & jnp.tri(ids.shape[1], dtype=bool)
        return project(seen / seen.sum(-1, keepdims=True) @ x, self.w[...]), {}

    def empty_cache(self, rows, capacity, dtype):
        return Cache(state=jnp.zeros((rows, self.cfg.hidden_size), dtype))

    def decode(self, x, tokens, cache):
        sums = cache.state[:, None] + (x * tokens.real_BT[..., None]).cumsum(1)
        return project(sums / (tokens.positions_BT[..., None] + 1), self.w[...]), Cache(state=sums[:, -1])

    def flops(self, seq_len):
        return self.cfg.hidden_size

    def saved_bytes(self, setup, seq_len):
        return 4 * seq_len


class Peeking(RunningMean):
    decode = RunningMean.decode

    def __call__(self, x, tokens):
        return super().__call__(x + 1e-2 * x[:, ::-1], tokens)


class Leaking(RunningMean):
    decode = RunningMean.decode

    def __call__(self, x, tokens):
        return super().__call__(x, dataclasses.replace(tokens, segment_ids_BT=0 * tokens.segment_ids_BT))


class ReadingPadding(RunningMean):
    def decode(self, x, tokens, cache):
        return super().decode(x, dataclasses.replace(tokens, segment_ids_BT=1 + tokens.segment_ids_BT), cache)


class Negated(KDA):
    def __call__(self, x, tokens):
        return -super().__call__(x, tokens)[0], {}


class NegatedThroughout(Negated):
    def decode(self, x, tokens, cache):
        y, cache = KDA.decode(self, x, tokens, cache)
        return -y, cache


class Probe(TokenwiseSublayer):
    """Only its own loss reaches `probe`."""

    def __init__(self, cfg):
        super().__init__(cfg)
        self.probe = matrix(0.2, embed=cfg.hidden_size, inner=4)

    def __call__(self, x, tokens):
        size = jnp.square(project(x, self.probe[...])).sum(-1)
        return jnp.tanh(x), {
            "size_loss": Loss(size),
            "seen": Sum(tokens.real_BT.sum()),
            "all": Sum(jnp.array(size.size)),
        }

    def saved_bytes(self, setup, seq_len):
        return 4 * self.cfg.hidden_size


class Uncounted(Sublayer):
    def __call__(self, x, tokens):
        return x, {}


class ForTrainingOnly(Uncounted):
    flops = saved_bytes = lambda self, *_: 1


class WithLinear(Probe):
    def __init__(self, cfg):
        super().__init__(cfg)
        self.linear = nnx.Linear(2, 2, rngs=nnx.Rngs(0))


class Orphan(Probe):
    def __init__(self, cfg):
        pass


class Alone(Probe):
    def __call__(self, x, tokens):
        return x


class Unmarked(Probe):
    def __call__(self, x, tokens):
        return x, {"mean": x.mean()}
