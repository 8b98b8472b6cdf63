"""The look of every plot."""

from typing import Any

import numpy as np
from matplotlib import colormaps, colors

_OURS = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 9,
    "grid.color": "#e8e8e8",
    "grid.linewidth": 0.6,
    "legend.frameon": False,
    "svg.hashsalt": "k3train",
}
# The user's matplotlibrc is left out, and the same runs give the same bytes.
STYLE: list[Any] = ["default", _OURS]


def palette(count: int) -> list[str]:
    shades = colormaps["tab10"](range(count)) if count <= 10 else colormaps["turbo"](np.linspace(0, 1, count))
    return [colors.to_hex(shade) for shade in shades]
