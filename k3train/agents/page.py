"""Trajectories as one HTML page, which needs no network and runs no script."""

import json
from collections.abc import Sequence

import jinja2

from k3train.agents.playing import Trajectory


def draw(title: str, figures: dict[str, float | None], trajectories: Sequence[Trajectory]) -> str:
    loader = jinja2.PackageLoader("k3train.agents", ".")
    templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    templates.filters["text"] = lambda x: x if isinstance(x, str) else json.dumps(x, ensure_ascii=False)
    return templates.get_template("page.html").render(title=title, figures=figures, trajectories=trajectories)
