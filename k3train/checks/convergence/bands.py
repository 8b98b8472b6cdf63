"""What several seeds gave when all was well, and the range that is accepted because of it."""

import dataclasses
import importlib.resources
import json
import re
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from k3train.checks.convergence.suite import Check, Curve
from k3train.errors import InputError

FORMAT_VERSION = 1
DEVIATIONS = 6
RULE = (
    f"A band is the seeds' mean, plus or minus {DEVIATIONS} sample standard deviations or the check's "
    "margin, whichever is more. The last step is judged."
)
FILE = importlib.resources.files(__package__) / "bands.json"

Band = dict[int, tuple[float, float]]
"""The least and the greatest value, by step."""


@dataclasses.dataclass(frozen=True)
class Verdict:
    check: Check
    curve: Curve
    band: Band

    @property
    def value(self) -> float:
        """NaN if the run did not reach the band's last step."""
        return self.curve.get(max(self.band), float("nan"))

    @property
    def limits(self) -> tuple[float, float]:
        return self.band[max(self.band)]

    @property
    def passed(self) -> bool:
        return self.limits[0] <= self.value <= self.limits[1]

    @property
    def outcome(self) -> str:
        return "pass" if self.passed else "FAIL"


def band_of(check: Check, curves: Sequence[Curve]) -> Band:
    least, most = {"eval_accuracy": (0, 1), "expert_load_max": (1, 1e9)}.get(check.field, (-1e9, 1e9))
    band = {}
    for step in curves[0]:
        values = [curve[step] for curve in curves]
        mean, reach = statistics.fmean(values), max(DEVIATIONS * statistics.stdev(values), check.margin)
        band[step] = max(mean - reach, least), min(mean + reach, most)
    return band


def read_band(check: Check) -> Band:
    stored = json.loads(FILE.read_text())
    if stored["format_version"] != FORMAT_VERSION or check.name not in stored["checks"]:
        raise InputError(
            f"{FILE} has no band for {check.name} in format {FORMAT_VERSION}. Make it with "
            "scripts/record_bands.py."
        )
    own = stored["checks"][check.name]
    return band_of(check, [dict(zip(own["steps"], row, strict=True)) for row in own["seeds"].values()])


def to_json(curves: Mapping[Check, Mapping[int, Curve]], origin: Mapping[str, Any]) -> str:
    """The text of `FILE`, from each check's curves by seed."""
    checks = {
        check.name: {
            "steps": list(next(iter(seeds.values()))),
            "seeds": {seed: [round(x, 4) for x in curve.values()] for seed, curve in seeds.items()},
        }
        for check, seeds in curves.items()
    }
    stored = {"format_version": FORMAT_VERSION, "rule": RULE, "origin": origin, "checks": checks}
    text = json.dumps(stored, indent=2, allow_nan=False)
    return re.sub(r"\[[^]]*]", lambda found: json.dumps(json.loads(found[0])), text) + "\n"
