"""Each check's curve over its band."""

import io
from collections.abc import Sequence

import matplotlib.style
from matplotlib.figure import Figure

from k3train.checks.convergence.bands import Verdict
from k3train.report.style import STYLE

_COLUMNS = 3


def draw_bands(verdicts: Sequence[Verdict]) -> bytes:
    """A PNG file."""
    rows, columns = -(-len(verdicts) // _COLUMNS), min(len(verdicts), _COLUMNS)
    with matplotlib.style.context(STYLE):
        figure = Figure(figsize=(3.3 * columns, 2.4 * rows), layout="constrained")
        for number, verdict in enumerate(verdicts, 1):
            check, color = verdict.check, "#1b6ca8" if verdict.passed else "#c0392b"
            axes = figure.add_subplot(rows, columns, number, xlabel="step")
            axes.set_ylabel(check.label)
            axes.set_title(f"{check.test}: {verdict.outcome}", color=color)
            lows, highs = zip(*verdict.band.values(), strict=True)
            axes.fill_between(list(verdict.band), lows, highs, color="#e4e4e4", linewidth=0)
            axes.vlines(max(verdict.band), *verdict.limits, color="#909090", linewidth=5)
            axes.plot(list(verdict.curve), list(verdict.curve.values()), "o-", color=color, ms=3, lw=1.2)
            axes.set_xlim(left=0)
        figure.savefig(file := io.BytesIO(), format="png", dpi=90)
    return file.getvalue()
