"""Lays out the page. Names of runs and sources are set in HTML, which escapes them and has every font."""

import base64
import datetime
import io
import os
from collections.abc import Iterator, Sequence
from typing import Any

import jinja2
import matplotlib.style
import numpy as np
from etils import epath
from matplotlib.figure import Figure

from k3train import storage
from k3train.errors import InputError
from k3train.report import maps
from k3train.report.curves import MOST_POINTS, Line, Scale, curve
from k3train.report.runs import Run, Series, read_runs
from k3train.report.style import STYLE, palette

CURVES: dict[str, tuple[str, Scale]] = {
    "loss": ("Loss", "free"),
    "tokens_per_second": ("Tokens a second", "from zero"),
    "eval_loss": ("Held-out loss", "free"),
    "eval_bits_per_byte": ("Held-out bits per byte", "free"),
    "eval_accuracy": ("Held-out accuracy", "share"),
    "preference_accuracy": ("Preference accuracy", "share"),
    "eval_preference_accuracy": ("Held-out preference accuracy", "share"),
    "mtp_loss": ("Multi-token prediction loss", "free"),
    "reward": ("Verifier's score", "free"),
    "eval_reward": ("Held-out verifier's score", "free"),
    "response_length": ("Tokens in a response", "from zero"),
    "teacher_kl": ("KL to the teachers", "free"),
    "log_ratio": ("Log-ratio of the update to the rollout", "free"),
    "acceptance_rate": ("The draft's acceptance rate", "share"),
    "grad_norm": ("Gradient norm", "free"),
    "lr": ("Learning rate", "from zero"),
    "max_logit": ("Largest attention logit", "free"),
    "expert_load_max": ("Busiest expert over the mean, worst layer", "free"),
    "mfu": ("Model FLOP utilisation", "share"),
    "data_wait": ("Seconds waiting for data", "from zero"),
}
MAPS = {
    "expert_load": ("Expert load", "An even load is white. Idle experts are black.", maps.expert_load),
    "depth_weights": ("AttnRes depth map", "Grey blocks do not exist yet at that depth.", maps.depth_weights),
}

Panel = tuple[str, str]
"""A title, and an image as a data URL."""


def _panel(title: str, figure: Figure) -> Panel:
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return title, "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def _curves(runs: Sequence[Run]) -> Iterator[Panel]:
    wanted = [(title, scale, [run.series.get(key) for run in runs]) for key, (title, scale) in CURVES.items()]
    if any(run.last_step >= 100 for run in runs):
        # The first steps' fall would hide the differences that come later.
        wanted.insert(1, ("Loss, close up", "close-up", [run.series.get("loss") for run in runs]))
    sources = dict.fromkeys(source for run in runs for source in run.sources)
    if len(sources) > 1:
        wanted += [(f"Held-out loss: {s}", "free", [run.sources.get(s) for run in runs]) for s in sources]
    for name in dict.fromkeys(name for run in runs for name in run.layers):
        wanted.append((f"{name}, mean over layers", "free", [run.layers.get(name) for run in runs]))
    last_step = max(max([run.last_step, *(event.step for event in run.events)]) for run in runs)
    for title, scale, by_run in wanted:
        lines = [
            Line(series, color, run.events)
            for run, color, series in zip(runs, palette(len(runs)), by_run, strict=True)
            if series and series.finite().size
        ]
        if lines:
            yield _panel(title, curve(lines, last_step, scale))


def _maps(runs: Sequence[Run]) -> Iterator[tuple[str, str, list[Panel]]]:
    for key, (title, note, draw) in MAPS.items():
        found = [(run.name, run.snapshots[key]) for run in runs if key in run.snapshots]
        if found:
            yield title, note, [_panel(f"{name}, step {shot.step:,}", draw(shot)) for name, shot in found]


def _summary(run: Run) -> dict[str, str]:
    def last(key: str, form: str) -> str:
        values = run.series.get(key, Series()).values
        return "–" if not values else "null" if np.isnan(values[-1]) else format(values[-1], form)

    def median(key: str, form: str) -> str:
        values = run.series.get(key, Series()).finite()
        return format(np.median(values), form) if values.size else "–"

    return {
        "steps": f"{run.last_step:,}",
        "tokens": last("tokens", ",.0f"),
        "last loss": last("loss", "#.4g"),
        "last held-out loss": last("eval_loss", "#.4g"),
        "median tokens/s": median("tokens_per_second", ",.0f"),
        "median MFU": median("mfu", ".1%"),
        "of peak FLOP/s": last("peak_flops", ".3g"),
        "restarts": str(sum(event.kind in ("start", "resume") for event in run.events[1:])),
    }


def _when(time: Any) -> str:
    try:
        return datetime.datetime.fromtimestamp(time, datetime.UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
    except (TypeError, ValueError, OverflowError, OSError):
        return str(time or "")


def render(runs: Sequence[Run]) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("k3train.report", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    with matplotlib.style.context(STYLE):
        return templates.get_template("page.html").render(
            runs=list(zip(runs, palette(len(runs)), map(_summary, runs), strict=True)),
            curves=list(_curves(runs)),
            maps=list(_maps(runs)),
            most_points=MOST_POINTS,
            when=_when,
        )


def _may_replace(path: epath.Path) -> bool:
    if storage.is_dir(path) or (os.path.exists(path) and not os.path.isfile(path)):
        return False
    with path.open("rb") as file:
        start = file.read(200)
    return not start or b'content="k3train report"' in start


def write_report(workdirs: Sequence[str], out: str) -> None:
    path = storage.as_path(out)
    try:
        if storage.exists(path) and not _may_replace(path):
            raise InputError(f"--out: {out} exists and is not an earlier report. Name another file.")
        # A folder's name need not be valid Unicode.
        storage.write_atomically(path, render(read_runs(workdirs)).encode(errors="backslashreplace"))
    except OSError as error:
        unwritable = InputError(f"--out: {out} cannot be written: {error.strerror or error}.")
        raise storage.fault(path, error) or unwritable from error
