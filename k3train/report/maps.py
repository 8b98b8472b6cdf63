"""Heat maps by layer: the load on each expert, and what AttnRes reads."""

import re

import numpy as np
from matplotlib import colormaps, colors, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from k3train.report.runs import Snapshot


def _in_model_order(snapshot: Snapshot) -> tuple[list[str], np.ndarray]:
    def order(row: int) -> list[str]:
        return [
            part.zfill(9) if part.isdecimal() else part for part in re.split(r"(\d+)", snapshot.labels[row])
        ]

    rows = sorted(range(len(snapshot.labels)), key=order)
    return [snapshot.labels[row] for row in rows], snapshot.values[rows]


def _frame(rows: int) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(10.8, np.clip(1.2 + 0.22 * rows, 2.2, 6)), layout="constrained")
    axes = figure.add_subplot()
    axes.spines[:].set_visible(True)
    return figure, axes


def _some(labels: list[str], most: int) -> tuple[range, list[str]]:
    stride = -(-len(labels) // most)
    return range(0, len(labels), stride), [label.replace("$", r"\$") for label in labels[::stride]]


def expert_load(snapshot: Snapshot) -> Figure:
    """Each expert's tokens over the mean of its layer."""
    layers, tokens = _in_model_order(snapshot)
    with np.errstate(invalid="ignore"):
        load = tokens / tokens.mean(axis=1, keepdims=True)
    figure, axes = _frame(len(layers))
    shades = colormaps["RdBu_r"].with_extremes(under="black", bad="#bbbbbb")
    # Only idle experts fall under the scale.
    shown = np.where(load == 0, 1 / 8, load.clip(1 / 4, 4))
    image = axes.imshow(shown, shades, colors.LogNorm(1 / 4, 4), aspect="auto", interpolation="none")
    bar = figure.colorbar(image, label="tokens over the mean", pad=0.015, aspect=6 * figure.get_figheight())
    bar.set_ticks([1 / 4, 1 / 2, 1, 2, 4], labels=["≤ ¼", "½", "1", "2", "≥ 4"])
    bar.minorticks_off()
    axes.set(xlabel="expert", ylabel="layer")
    axes.set_yticks(*_some(layers, 24))
    axes.xaxis.set_major_locator(ticker.MaxNLocator(16, integer=True, steps=[1, 2, 4, 5, 10]))
    return figure


def depth_weights(snapshot: Snapshot) -> Figure:
    """The mean weight that each sub-layer gives to the embedding, each closed block and the open one."""
    sublayers, weights = _in_model_order(snapshot)
    sources = ["embedding", *(f"block {n}" for n in range(1, weights.shape[1] - 1)), "open block"]
    figure, axes = _frame(len(sources))
    shades = colormaps["viridis"].with_extremes(bad="#eeeeee")
    # A softmax gives exactly 0 only to a block that does not exist yet.
    shown = np.ma.masked_equal(weights.T, 0)
    image = axes.imshow(shown, shades, vmin=0, vmax=1, aspect="auto", interpolation="none")
    figure.colorbar(image, label="mean weight", pad=0.015, aspect=6 * figure.get_figheight())
    axes.set(xlabel="the sub-layer that reads", ylabel="what it reads")
    axes.set_xticks(*_some([name.replace(".", "\n") for name in sublayers], 18))
    axes.set_yticks(*_some(sources[: weights.shape[1]], 24))
    return figure
