"""A step's report as the fields of `metrics.jsonl`."""

from typing import Any

import numpy as np

from k3train.config.model import SLOTS
from k3train.config.schema import Config
from k3train.execution.stack import DEPTH_WEIGHTS, OUTPUT_PEAK
from k3train.model.k3 import sublayer
from k3train.trainer.recovery import Report

# They are there, if empty, in a model that lacks their kind of layer.
_ALWAYS = (
    "expert_load",
    "idle_experts",
    "bias_range",
    "max_logit",
    "clipped_heads",
    "decay_saturation",
    DEPTH_WEIGHTS,
)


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
    cfg, tokens = config.model, max(int(report["tokens"]), 1)
    figures: dict[str, dict[str, Any]] = {name: {} for name in _ALWAYS}
    modules = {kind: sublayer(cfg, kind) for kind in cfg.kinds}
    for layer, kinds in enumerate(cfg.layers):
        for slot, kind in zip(SLOTS, kinds, strict=True):
            prefix, index = f"stack.{kind}.", cfg.layers_of(kind).index(layer)
            own = {
                name.removeprefix(prefix): x[index] for name, x in report.items() if name.startswith(prefix)
            }
            weights = own.pop(DEPTH_WEIGHTS).astype(float) / tokens
            figures[DEPTH_WEIGHTS][f"{layer}.{slot}"] = weights.round(6).tolist()
            del own[OUTPUT_PEAK], own["grad_norm"]
            for name, x in modules[kind].figures(own, tokens, config).items():
                figures.setdefault(name, {})[str(layer)] = np.asarray(x).tolist()
    return figures
