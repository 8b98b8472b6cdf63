"""A step's report as the fields of `metrics.jsonl`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from k3train.config.schema import Config
from k3train.trainer.recovery import Report


def step_figures(report: Report) -> dict[str, Any]:
    """None stands for a figure of a kind of layer that the model lacks."""
    logits = [x.max() for name, x in report.items() if name.endswith(".max_logit")]
    loads = [
        (x.max(-1) / x.mean(-1).clip(1e-9)).max() for name, x in report.items() if name.endswith(".load")
    ]
    images = {}
    if "vision.quads" in report:
        images = {
            "image_patches": 4 * int(report["vision.quads"]),
            "tower_passes": int(report["vision.passes"]),
        }
    return {
        "loss": float(report["loss"]),
        **{name.removeprefix("terms."): float(x) for name, x in report.items() if name.startswith("terms.")},
        "grad_norm": float(report["grad_norm"]),
        "max_logit": float(np.max(logits)) if logits else None,
        "expert_load_max": float(np.max(loads)) if loads else None,
        "batch_hash": "".join(f"{half:08x}" for half in report["batch_hash"].tolist()),
        "skipped_steps": int(report["skipped"]),
        **images,
    }


def layer_figures(config: Config, report: Report) -> dict[str, dict[str, Any]]:
    """Each figure by layer, counted from 0."""
    model, tokens = config.model, max(int(report["tokens"]), 1)
    threshold = config.optimizer.qk_clip or np.inf

    def each(kind: str, name: str, figure: Callable[[np.ndarray], Any] = np.asarray) -> dict[str, Any]:
        rows = zip(model.layers_of(kind), report.get(f"stack.{kind}.{name}", ()), strict=False)
        return {str(layer): figure(row).tolist() for layer, row in rows}

    weights = {
        kind: each(kind, "depth_weights", lambda x: (x.astype(float) / tokens).round(6))
        for kind in ("kda", "mla", "dense", "moe")
    }
    return {
        "expert_load": each("moe", "load"),
        "idle_experts": each("moe", "load", lambda x: (x == 0).sum()),
        "bias_range": each("moe", "bias_range"),
        "max_logit": each("mla", "max_logit", np.max),
        "clipped_heads": each("mla", "max_logit", lambda x: (x > threshold).sum()),
        "decay_saturation": each("kda", "saturated", lambda x: x / tokens),
        "depth_weights": {
            f"{layer}.{site}": weights[kind][str(layer)]
            for layer, kinds in enumerate(model.layers)
            for site, kind in zip(("attention", "ffn"), kinds, strict=True)
        },
    }
