"""One number against the step, for several runs, with their restarts marked."""

import dataclasses
from collections.abc import Sequence
from typing import Literal

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from k3train.report.runs import Event, Series

MOST_POINTS = 500
MARKS = {"resume": "v", "rollback": "D"}

Scale = Literal["free", "from zero", "share", "close-up"]


@dataclasses.dataclass(frozen=True)
class Line:
    series: Series
    color: str
    events: Sequence[Event]


def downsample(series: Series) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The step, mean, least and greatest value of at most `MOST_POINTS` spans, so no spike is lost."""
    steps, values = np.asarray(series.steps), np.asarray(series.values)
    starts = np.arange(0, len(steps), -(-len(steps) // MOST_POINTS))
    middles = np.add.reduceat(steps, starts) / np.diff(starts, append=len(steps))
    with np.errstate(invalid="ignore"):
        means = np.add.reduceat(np.nan_to_num(values), starts) / np.add.reduceat(~np.isnan(values), starts)
    return middles, means, np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)


def _mark(axes: Axes, steps: Sequence[int] | np.ndarray, height: float, marker: str, color: str) -> None:
    """Markers on the top or the bottom edge. Those that would cover each other are drawn once."""
    _, distinct = np.unique(np.asarray(steps) * MOST_POINTS // axes.get_xlim()[1], return_index=True)
    if len(shown := np.asarray(steps)[distinct]):
        edge = axes.get_xaxis_transform()
        axes.plot(shown, [height] * len(shown), marker, ms=4, color=color, transform=edge, clip_on=False)
        if height and len(shown) <= 30:
            axes.vlines(shown, 0, 1, color, ":", linewidth=0.8, alpha=0.7, transform=edge)


def _draw(axes: Axes, line: Line) -> None:
    steps, means, lows, highs = downsample(line.series)
    # A point with no neighbour makes no line.
    known = np.pad(~np.isnan(means), 1)
    dots = known[1:-1] & ((len(steps) <= 30) | ~(known[:-2] | known[2:]))
    axes.plot(steps, means, color=line.color, linewidth=1.2, marker="o", ms=3, markevery=list(dots))
    if len(steps) < len(line.series.steps):
        axes.fill_between(steps, lows, highs, color=line.color, alpha=0.22, linewidth=0.6)
    _mark(axes, np.asarray(line.series.steps)[np.isnan(line.series.values)], 0, "x", line.color)
    for kind, marker in MARKS.items():
        _mark(axes, [event.step for event in line.events if event.kind == kind], 1, marker, line.color)


def _scale(axes: Axes, lines: Sequence[Line], scale: Scale) -> None:
    values = np.concatenate([line.series.finite() for line in lines])
    least, greatest = values.min(), values.max()
    if scale == "close-up":
        spans = [downsample(line.series) for line in lines]
        late = np.concatenate([means[steps > axes.get_xlim()[1] / 10] for steps, means, _, _ in spans])
        if len(set(late := late[~np.isnan(late)])) > 1:
            axes.set_ylim(late.min() - 0.05 * np.ptp(late), late.max() + 0.05 * np.ptp(late))
    elif scale == "free" and 0 < least < greatest / 8:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if greatest < 1000 * least else (1,)))
        axes.minorticks_off()
    elif scale != "free" and least >= 0:
        axes.set_ylim(0, 1.08 * greatest or 1)

    if scale == "share":
        axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    elif scale == "from zero" and greatest >= 1e4:
        axes.yaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    else:
        axes.yaxis.set_major_formatter("{x:g}")


def curve(lines: Sequence[Line], last_step: int, scale: Scale) -> Figure:
    """Each line has at least one finite value."""
    figure = Figure(figsize=(5.2, 2.9))
    axes = figure.add_axes((0.13, 0.16, 0.84, 0.78))
    axes.set_xlim(0, max(last_step * 1.02, 2))
    for line in lines:
        _draw(axes, line)
    _scale(axes, lines, scale)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    axes.set_xlabel("step")
    axes.grid(True)
    return figure
