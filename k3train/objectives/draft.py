"""EAGLE-3: the MTP layer learns to guess what the frozen model will say, several tokens ahead."""

from __future__ import annotations

from typing import TYPE_CHECKING

from etils import epy

from k3train.config.execution import MeshConfig
from k3train.data.batch import Batch
from k3train.objectives.base import Objective, Term

with epy.lazy_imports():
    import jax
    import jax.numpy as jnp

    from k3train.execution import mtp
    from k3train.model import setup
    from k3train.ops import blocks, matmul
    from k3train.parallel import context

if TYPE_CHECKING:
    from jax import Array

    from k3train.core.stats import Stats
    from k3train.execution.model import Model

_LOGITS_AT_ONCE = 2**22


def log_overlap(draft_SD: Array, target_SD: Array, head_DV: Array, chunk: int | None = None) -> Array:
    """`log sum min(p, q)` of the two softmaxes, a chunk of tokens at a time. Only `draft` has a gradient."""
    tokens, dtype = len(draft_SD), draft_SD.dtype
    chunk = min(tokens, chunk or max(1024, _LOGITS_AT_ONCE // head_DV.shape[1]))
    *fixed, head_DV = jax.lax.stop_gradient((draft_SD, target_SD, head_DV))

    def score(piece: list[Array]) -> tuple[Array, Array]:
        log_q, log_p = (jax.nn.log_softmax(matmul.einsum("sd,dv->sv", x, head_DV, dtype)) for x in piece)
        overlap = jax.nn.logsumexp(jnp.minimum(log_p, log_q), -1, keepdims=True)
        slope = jnp.where(log_q < log_p, jnp.exp(log_q - overlap), 0)
        slope -= jnp.exp(log_q) * slope.sum(-1, keepdims=True)
        return overlap[:, 0], matmul.einsum("sv,dv->sd", slope, head_DV, dtype).astype(dtype)

    # With the head frozen, a token's gradient is one vector: keeping it is cheaper than making logits twice.
    found = jax.lax.map(score, [blocks.split_blocks(x, chunk) for x in fixed])
    overlap_S, slope_SD = (blocks.join_blocks(x, tokens) for x in found)
    return overlap_S + ((draft_SD - fixed[0]) * slope_SD).sum(-1, dtype=jnp.float32)


class Draft(Objective):
    """Step `j` at position `t` reads token `t + j`, and is scored against the model's output there."""

    def _later(self, x_BT: Array, mesh: MeshConfig) -> Array:
        """`[J, B, T, ...]`: `x` at `t + j`, for `j` from 1."""
        return jax.lax.scan(
            lambda x, _: (context.ahead(x, mesh),) * 2, x_BT, length=self.config.draft.unroll
        )[1]

    def _counted(self, batch: Batch, mesh: MeshConfig) -> tuple[Array, Array]:
        """`[J, B, T]`: whether a step stays in its document, and its weight."""
        real_JBT = self._later(batch.segment_ids, mesh) == batch.segment_ids
        return real_JBT, self._later(batch.weights, mesh) * real_JBT

    def terms(self, batch: Batch, mesh: MeshConfig) -> dict[str, Term]:
        weights_BT = self._counted(batch, mesh)[1].sum(0)
        return {
            "loss": Term(batch.weights),
            "draft_loss": Term(weights_BT, 1.0),
            "acceptance_rate": Term(weights_BT),
        }

    def values(self, model: Model, batch: Batch) -> tuple[dict[str, Array], Stats]:
        mesh, layer, frozen = model.setup.mesh, model.mtp, jax.lax.stop_gradient(model)
        tapped_BTD, stats = frozen.features(batch.inputs, batch.segment_ids, layer.taps)
        features_BTD = tapped_BTD[..., -model.cfg.hidden_size :]

        real_JBT, weights_JBT = self._counted(batch, mesh)
        next_JBTD = frozen.embed(self._later(batch.inputs, mesh) * real_JBT)
        tokens = setup.Tokens(batch.segment_ids, model.setup)
        a_JBTD, own = mtp.unroll(
            layer, mtp.fused(layer, tapped_BTD, model.setup), next_JBTD, real_JBT, tokens
        )

        ours, theirs, head = model.whole((layer.read, frozen.read, frozen.lm_head))
        both = ours.normalize(a_JBTD), self._later(theirs.normalize(features_BTD), mesh)
        draft_SD, target_SD = (x.reshape(-1, x.shape[-1]) for x in both)
        overlap_JBT = log_overlap(draft_SD, target_SD, head[...]).reshape(real_JBT.shape)
        shares_JBT = weights_JBT / jnp.maximum(weights_JBT.sum(0), 1e-30)
        return {
            "loss": -frozen.log_probs(features_BTD, batch.targets),
            "draft_loss": -(shares_JBT * overlap_JBT).sum(0),
            "acceptance_rate": (shares_JBT * jnp.exp(overlap_JBT)).sum(0),
        }, stats | own

    def trains(self, path: str) -> bool:
        return path.startswith("mtp.")
