"""What a sweep shows so far, as the object that `--json` prints."""

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy import special

from k3train.config.files import load_config
from k3train.config.trust import trusted_model, trusting
from k3train.sweep.grid import FORMAT_VERSION, Arm, as_text
from k3train.sweep.law import Estimate, Law, Undetermined, fit_law
from k3train.sweep.outcomes import SPEEDS
from k3train.sweep.tuning import Tuning
from k3train.sweep.workdir import Sweep

Row = dict[str, Any]


def welch(ours: Sequence[float], theirs: Sequence[float]) -> Estimate:
    """The difference of the means. Each side has at least two values."""
    errors = [(statistics.variance(x) / len(x), len(x) - 1) for x in (ours, theirs)]
    variance, difference = sum(v for v, _ in errors), statistics.fmean(ours) - statistics.fmean(theirs)
    freedom = 1 / sum((v / variance) ** 2 / n for v, n in errors) if variance else 1
    half = float(special.stdtrit(freedom, 0.975)) * math.sqrt(variance)
    return Estimate(difference, difference - half, difference + half)


def _arm(sweep: Sweep, arm: Arm, tuning: Tuning) -> Row:
    runs: list[Row] = []
    for values, seed in tuning.runs:
        outcome = sweep.outcome(point := sweep.point(arm, values, seed))
        state = "waiting" if outcome is None else "diverged" if outcome.value is None else "finished"
        found = {"state": state, "value": outcome and outcome.value, "tokens": outcome and outcome.tokens}
        found["trouble"] = outcome and outcome.trouble or None
        runs.append({"tuned": values, "seed": seed, **found, "workdir": str(sweep.runs / point.name)})
    best = [run["value"] for run in runs if run["tuned"] == tuning.best and run["state"] == "finished"]
    return {
        "name": arm.name,
        "best": tuning.best,
        "on_edge": [key for key, *_ in tuning.edges()],
        "values": best,
        "mean": statistics.fmean(best) if best else None,
        "deviation": statistics.stdev(best) if len(best) > 1 else None,
        "runs": runs,
    }


def best_runs(row: Row, state: str = "finished") -> list[Row]:
    return [run for run in row["runs"] if run["tuned"] == row["best"] and run["state"] == state]


def _comparison(row: Row, reference: Row, sign: int) -> Row | None:
    if row is reference or not (row["values"] and reference["values"]):
        return None
    found = {"with": reference["name"], "value": row["mean"] - reference["mean"], "low": None, "high": None}
    if best_runs(row, "diverged") or best_runs(reference, "diverged"):
        return found | {"verdict": "unstable"}
    if min(len(row["values"]), len(reference["values"])) < 2:
        return found | {"verdict": "needs more seeds"}
    gap = welch(row["values"], reference["values"])
    side = "better" if sign * gap.value < 0 else "worse"
    return found | gap._asdict() | {"verdict": "within the noise" if gap.low <= 0 <= gap.high else side}


def _warnings(row: Row) -> Iterator[str]:
    for key in row["on_edge"]:
        yield (
            f"{row['name']}: the best {key}, {as_text(row['best'][key])}, is on the edge of its grid, so a "
            "better one may lie beyond. Add values, or use --widen."
        )
    if all(run["state"] != "waiting" for run in row["runs"]) and row["best"] is None:
        yield f"{row['name']}: every point diverged. Try lower rates."
    for run in best_runs(row, "diverged"):
        yield f"{row['name']}: seed {run['seed']} diverged at the best point. The mean leaves it out."
    for run in best_runs(row):
        if run["trouble"]:
            yield f"{row['name']}: at the best point, seed {run['seed']} {run['trouble']}."
    tokens = [run["tokens"] for run in row["runs"] if run["state"] == "finished"]
    if tokens and max(tokens) > 1.1 * min(tokens):
        yield (
            f"{row['name']}: its runs saw from {min(tokens):,} to {max(tokens):,} tokens, which favours the "
            "longer ones. Give the length as train.tokens."
        )


def _sized(sweep: Sweep, row: Row, held_out: bool) -> Row:
    from k3train.planning.counts import active_params, flops_per_token

    runs = best_runs(row)
    config = load_config(f"{runs[0]['workdir']}/config.yaml")
    stages = [(config.stage(i).train, span.last - span.first + 1) for i, span in enumerate(config.spans)]
    with trusting(sweep.trust_code, sweep.user_code):
        model = trusted_model(config.model)
    costs = [flops_per_token(model, train.seq_len, config.tuning) for train, _ in stages]
    shares = [steps * train.batch_size * train.seq_len for train, steps in stages]
    return {
        "arm": row["name"],
        "held_out": held_out,
        "active_params": active_params(model),
        "tokens": statistics.fmean(run["tokens"] for run in runs),
        "flops_per_token": statistics.fmean(costs, shares),
        "loss": row["mean"],
    }


def _fit(sweep: Sweep, rows: Sequence[Row], warnings: list[str]) -> tuple[Row | None, Law | None]:
    points = [
        _sized(sweep, row, bool({arm.name, arm.group} & {*sweep.grid.hold_out}))
        for arm, row in zip(sweep.arms, rows, strict=True)
        if row["values"]
    ]
    sizes, tokens, costs, losses = (
        np.array([point[name] for point in points if not point["held_out"]], float)
        for name in ("active_params", "tokens", "flops_per_token", "loss")
    )
    try:
        law = fit_law(sizes, tokens, losses)
    except Undetermined as error:
        warnings.append(f"No scaling law is fitted: {error}.")
        return None, None
    if law.reason:
        warnings.append(f"Only {law.formula} is fitted: {law.reason}.")
    for point in points:
        try:
            point["predicted"] = law.predict(point["active_params"], point["tokens"])._asdict()
        except Undetermined as error:
            point["predicted"] = None
            warnings.append(f"{point['arm']} is not predicted: {error}.")
    optima = []
    try:
        for flops in sweep.grid.budgets or [float((costs * tokens).max())]:
            best = law.optimum(flops, costs)
            inside = (
                x.min() <= best[key].value <= x.max()
                for key, x in (("active_params", sizes), ("tokens", tokens))
            )
            optima.append({"flops": flops, "extrapolated": not all(inside)} | _plain(best))
    except Undetermined as error:
        warnings.append(f"There is no compute-optimal size: {error}.")
    parameters = _plain(law.parameters())
    return {"law": law.formula, "parameters": parameters, "points": points, "optima": optima}, law


def _plain(estimates: dict[str, Estimate]) -> Row:
    return {name: estimate._asdict() for name, estimate in estimates.items()}


def _unlike_scoring(sweep: Sweep) -> Iterator[str]:
    stages, metric = sweep.last_stages(), sweep.grid.metric
    if metric.startswith("eval_") and len(lengths := sorted({x.train.seq_len for x in stages})) > 1:
        yield (
            f"Runs are evaluated on rows of {' and '.join(map(str, lengths))} tokens, and so on different "
            "text. Compare them with `k3train eval --data` at one --seq-len."
        )
    if metric not in SPEEDS and len(sweep.data_versions()) > 1:
        yield (
            "Some runs began under an older k3train, which held out other text and trained on other batches. "
            "Use a new workdir, or compare them on one set with `k3train eval --data`."
        )
    if metric not in SPEEDS and len({(x.data, x.rl.environment) for x in stages}) > 1:
        yield (
            f"Runs differ in their data, and each one's {metric} is on its own: easier data looks better. "
            "Compare them on one set, with `k3train eval --data` or `k3train rollout`."
        )


def gather(sweep: Sweep) -> tuple[Row, Law | None]:
    """An arm is compared with the first named arm, at the same place in the grid if that has one."""
    rows = [_arm(sweep, arm, sweep.tuning(arm)) for arm in sweep.arms]
    places, several = [arm.place for arm in sweep.arms], len(sweep.grid.arms) > 1
    for arm, row in zip(sweep.arms, rows, strict=True):
        row["difference"] = _comparison(row, rows[places.index(arm.place) if several else 0], sweep.sign)
    warnings = [warning for row in rows for warning in _warnings(row)]
    warnings += _unlike_scoring(sweep)
    waiting = len(sweep.waiting())
    wanted = sweep.grid.fits and any(row["values"] for row in rows)
    fit, law = _fit(sweep, rows, warnings) if wanted else (None, None)
    found = {"metric": sweep.grid.metric, "waiting": waiting, "arms": rows, "fit": fit, "warnings": warnings}
    return {"format_version": FORMAT_VERSION, **found}, law
