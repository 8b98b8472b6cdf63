"""A sweep's results as tables of text."""

from collections.abc import Iterator

from k3train.sweep.grid import label
from k3train.sweep.results import Row

Table = tuple[list[str], list[list[str]]]


def _number(value: float | None, form: str = ".4f") -> str:
    return "" if value is None else format(value, form)


def _interval(estimate: Row | None, form: str = ".4f") -> str:
    if estimate is None or estimate["low"] is None:
        return _number(estimate["value"] if estimate else None, form)
    return f"{estimate['value']:{form}} ({estimate['low']:{form}} to {estimate['high']:{form}})"


def _points(results: Row) -> Table:
    seeds = list(dict.fromkeys(run["seed"] for arm in results["arms"] for run in arm["runs"]))
    rows = []
    for arm in results["arms"]:
        cells: dict[str, dict[int, str]] = {}
        for run in arm["runs"]:
            name = label(run["tuned"]) + " *" * bool(arm["best"] and run["tuned"] == arm["best"])
            cells.setdefault(name, {})[run["seed"]] = _number(run["value"]) or run["state"]
        for index, (name, own) in enumerate(cells.items()):
            rows.append(["" if index else arm["name"], name, *(own.get(seed, "") for seed in seeds)])
    return ["arm", "tuned (* best)", *(f"seed {seed}" for seed in seeds)], rows


def _arms(results: Row) -> Table:
    rows = []
    for arm in results["arms"]:
        gap, spread = arm["difference"], "" if arm["deviation"] is None else f" ± {arm['deviation']:.4f}"
        compared = [gap["with"], _interval(gap, "+.4f"), gap["verdict"]] if gap else []
        rows.append([arm["name"], str(len(arm["values"])), _number(arm["mean"]) + spread, *compared])
    return ["arm", "seeds", f"{results['metric']} ± sd", "against", "difference (95%)", "verdict"], rows


def _fit(fit: Row) -> Iterator[Table]:
    yield [fit["law"], "value (95%)"], [[name, _interval(x, ".4g")] for name, x in fit["parameters"].items()]
    rows = []
    for point in fit["points"]:
        law, note = point["predicted"], "held out" * point["held_out"]
        if note and law:
            note += ": inside" if law["low"] <= point["loss"] <= law["high"] else ": outside"
        sizes = [f"{point[name]:,.0f}" for name in ("active_params", "tokens")]
        rows.append([point["arm"], *sizes, _number(point["loss"]), _interval(law), note])
    yield ["arm", "N", "D", "measured", "law (95%)", ""], rows
    rows = []
    for best in fit["optima"]:
        sizes = [_interval(best[name], ".3g") for name in ("active_params", "tokens")]
        note = "extrapolated" * best["extrapolated"]
        rows.append([f"{best['flops']:.3g}", *sizes, _interval(best["loss"]), note])
    if rows:
        yield ["FLOPs", "best N (95%)", "best D (95%)", "loss (95%)", ""], rows


def tables(results: Row) -> Iterator[Table]:
    yield _points(results)
    arms = results["arms"]
    # The arms of a scaling law are not rivals.
    if results["fit"]:
        yield from _fit(results["fit"])
    elif any(arm["values"] for arm in arms):
        yield _arms(results)
