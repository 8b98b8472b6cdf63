"""A sweep's results as pictures."""

import io
import statistics
from collections.abc import Iterable, Iterator

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from k3train.report.curves import downsample
from k3train.report.style import STYLE, palette
from k3train.sweep.grid import as_text
from k3train.sweep.law import Law
from k3train.sweep.results import Row, best_runs
from k3train.sweep.workdir import Sweep

_LEGEND = {"loc": "upper left", "bbox_to_anchor": (1, 1), "fontsize": 8}


def _axes(x: str, y: str, height: float = 3.4) -> Axes:
    axes = Figure(figsize=(5.2, height)).add_subplot(xlabel=x, ylabel=y)
    axes.grid(True)
    return axes


def _log_scale(axes: Axes, tried: Iterable[float], spelling: str) -> None:
    axes.set_xscale("log")
    if len(ticks := sorted(set(tried))) <= 8:
        axes.set_xticks(ticks, [format(x, spelling) for x in ticks])
        axes.minorticks_off()


def _tuning(results: Row, key: str) -> Axes:
    """Along one key, with the other tuned keys at their best, on the seeds that every value has."""
    axes, arms = _axes(key, results["metric"]), results["arms"]
    tried = [run["tuned"][key] for arm in arms for run in arm["runs"] if key in run["tuned"]]
    numeric = all(type(x) in (int, float) for x in tried)
    for arm, color in zip(arms, palette(len(arms)), strict=True):
        if key not in (best := arm["best"] or {}):
            continue
        line = [run for run in arm["runs"] if run["tuned"] | {key: best[key]} == best]
        seeds = {run["seed"] for run in line if run["tuned"] != best} or {line[0]["seed"]}
        found: dict = {}
        for run in (run for run in line if run["seed"] in seeds):
            x = run["tuned"][key]
            found.setdefault(x if numeric else as_text(x), []).append(run["value"])
        xs = sorted(found) if numeric else list(found)
        ys = [np.nan if None in found[x] else statistics.fmean(found[x]) for x in xs]
        axes.plot(xs, ys, "o-" if numeric else "o", ms=3, color=color, label=arm["name"])
        star = xs.index(best[key] if numeric else as_text(best[key]))
        axes.plot(xs[star], ys[star], "*", ms=10, color=color)
        lost = [x for x in xs if None in found[x]]
        top = axes.get_xaxis_transform()
        axes.plot(lost, [1] * len(lost), "x", color=color, transform=top, clip_on=False)
    if numeric and min(tried) > 0:
        _log_scale(axes, tried, "g")
    axes.legend(**_LEGEND)
    return axes


def _arms(results: Row) -> Axes:
    arms = results["arms"]
    axes = _axes(f"{results['metric']}: each seed, and their mean", "", 0.8 + 0.35 * len(arms))
    for index, (arm, color) in enumerate(zip(arms, palette(len(arms)), strict=True)):
        if arm["values"]:
            axes.plot(arm["values"], [index] * len(arm["values"]), "o", ms=5, alpha=0.6, color=color)
            axes.plot(arm["mean"], index, "|", ms=16, mew=2, color=color)
    axes.set_yticks(range(len(arms)), [arm["name"] for arm in arms])
    axes.set_ylim(len(arms) - 0.5, -0.5)
    return axes


def _curves(sweep: Sweep, results: Row) -> Axes:
    axes = _axes("step", results["metric"])
    for arm, row, color in zip(sweep.arms, results["arms"], palette(len(sweep.arms)), strict=True):
        for index, run in enumerate(best_runs(row)):
            if outcome := sweep.outcome(sweep.point(arm, run["tuned"], run["seed"])):
                steps, means, *_ = downsample(outcome.curve)
                style = ".-" if len(steps) <= 30 else "-"
                axes.plot(steps, means, style, lw=0.8, ms=3, color=color, label=None if index else arm.name)
    axes.legend(**_LEGEND)
    return axes


def _scaling(results: Row, law: Law) -> Axes:
    axes, points = _axes("tokens", results["metric"]), results["fit"]["points"]
    sizes = sorted({point["active_params"] for point in points})
    lengths = np.geomspace(*(extreme(point["tokens"] for point in points) for extreme in (min, max)))
    for size, color in zip(sizes, palette(len(sizes)), strict=True):
        own = [point for point in points if point["active_params"] == size]
        if "D" in law.variables and any(point["predicted"] for point in own):
            curve = law.at(np.full(len(lengths), size), lengths)[0]
            axes.plot(lengths, curve, "--" if own[0]["held_out"] else "-", lw=1, color=color)
        for point in own:
            name = f"N = {size:,}" + ", held out" * point["held_out"] if point is own[0] else None
            marker = "D" if point["held_out"] else "o"
            axes.plot(point["tokens"], point["loss"], marker, ms=4, color=color, label=name)
            if (predicted := point["predicted"]) and (point["held_out"] or "D" not in law.variables):
                axes.vlines(point["tokens"], predicted["low"], predicted["high"], color, alpha=0.35, lw=5)
    _log_scale(axes, (point["tokens"] for point in points), ".2g")
    axes.set_title(law.formula)
    axes.legend(**_LEGEND)
    return axes


def _all(sweep: Sweep, results: Row, law: Law | None) -> Iterator[tuple[str, Axes]]:
    for key in dict.fromkeys(key for arm in results["arms"] for key in arm["best"] or ()):
        yield f"tuning-{key}", _tuning(results, key)
    if any(arm["values"] for arm in results["arms"]):
        yield "arms", _arms(results)
        yield "curves", _curves(sweep, results)
    if law:
        yield "scaling", _scaling(results, law)


def draw_plots(sweep: Sweep, results: Row, law: Law | None) -> dict[str, bytes]:
    """PNG files by name."""
    files = {}
    with matplotlib.style.context(STYLE):
        for name, axes in _all(sweep, results, law):
            axes.figure.figure.savefig(file := io.BytesIO(), format="png", dpi=110, bbox_inches="tight")
            files[f"{name}.png"] = file.getvalue()
    return files
