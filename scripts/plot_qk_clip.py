"""The largest attention logit with and without QK-Clip: python scripts/plot_qk_clip.py DIR OUT.png

The `text` convergence test, at a constant rate that is far too high. Weight decay is off, as it would
itself stop the logits' growth.
"""

import pathlib
import sys

import jax
import matplotlib.style
import numpy as np
from matplotlib.figure import Figure

import k3train
from k3train.checks.convergence.suite import run_config
from k3train.report.runs import read_runs
from k3train.report.style import STYLE

RATE, THRESHOLD = 0.1, 100.0


def logits_and_losses(workdir: pathlib.Path, threshold: float | None) -> tuple[np.ndarray, np.ndarray]:
    optimizer = {"peak_lr": RATE, "decay_fraction": 0, "final_lr_fraction": 0.1, "qk_clip": threshold}
    changes = {f"optimizer.{key}": str(value) for key, value in optimizer.items()}
    config = run_config("text", changes | {"optimizer.weight_decay": "0", "recovery.spike_rise": "None"})
    k3train.train(config, folder := workdir / f"clip-{threshold}", devices=jax.devices()[:1])
    (run,) = read_runs([str(folder)])
    return np.asarray(run.series["max_logit"].values), np.asarray(run.series["loss"].values)


def main(workdir: str, out: str) -> None:
    with matplotlib.style.context(STYLE):
        left, right = Figure(figsize=(7.6, 2.9), layout="constrained").subplots(1, 2)
        for name, threshold in (("Without QK-Clip", None), ("With QK-Clip", THRESHOLD)):
            logits, losses = logits_and_losses(pathlib.Path(workdir), threshold)
            late = np.s_[len(logits) // 2 :]
            print(
                f"{name}: largest logit {logits.max():.0f}. In the second half, median logit "
                f"{np.median(logits[late]):.0f} and mean loss {losses[late].mean():.2f}."
            )
            for axes, values in ((left, logits), (right, losses)):
                axes.plot(range(1, len(values) + 1), values, label=name, linewidth=1.2)
        left.axhline(THRESHOLD, color="gray", linestyle=":", linewidth=1)
        left.set(xlabel="step", ylabel="largest attention logit", yscale="log", ylim=(1, None))
        right.set(xlabel="step", ylabel="loss")
        right.legend()
        left.figure.savefig(out, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:] or sys.exit(__doc__))
