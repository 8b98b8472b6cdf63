"""Fits L = E + A/N^a + B/D^b, or as much of it as the points determine, with bootstrap intervals."""

import dataclasses
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

HUBER = 0.01
"""Misses of the log loss beyond this count linearly."""
_EXPONENTS = (0.01, 4.0)
_TERMS = {"N": ("A", "a"), "D": ("B", "b"), "(N D)": ("A", "a")}


class Undetermined(Exception):
    """The points cannot answer this. The message says what they lack."""


class Estimate(NamedTuple):
    """With its 95% interval."""

    value: float
    low: float
    high: float


def _estimate(values: np.ndarray) -> Estimate:
    """From the fit's own value, followed by the bootstrap's."""
    return Estimate(float(values[0]), *np.quantile(values[1:], [0.025, 0.975]).tolist())


def _logs(variables: tuple[str, ...], sizes: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """`[variables, points]`."""
    n, d = np.log(sizes), np.log(tokens)
    return np.array([{"N": n, "D": d, "(N D)": n + d}[name] for name in variables])


def _terms(theta: np.ndarray, x: np.ndarray) -> np.ndarray:
    """`[..., variables, points]`. `theta` holds each term's log factor, then its exponent, then E."""
    count = len(x)
    return np.exp(theta[..., :count, None] - theta[..., count : 2 * count, None] * x)


def _losses(theta: np.ndarray, x: np.ndarray) -> np.ndarray:
    return _terms(theta, x).sum(-2) + theta[..., 2 * len(x) :].sum(-1, keepdims=True)


def _solve(start: np.ndarray, x: np.ndarray, log_losses: np.ndarray) -> tuple[float, np.ndarray]:
    def slopes(theta: np.ndarray) -> np.ndarray:
        terms = _terms(theta, x)
        return (np.vstack([terms, -x * terms, np.ones(x.shape[1])])[: len(theta)] / _losses(theta, x)).T

    bounds = np.array([(-20, 20)] * len(x) + [_EXPONENTS] * len(x) + [(0, np.inf)])[: len(start)].T
    found = least_squares(
        lambda theta: np.log(_losses(theta, x)) - log_losses,
        start.clip(*bounds),
        slopes,
        bounds,
        loss="huber",
        f_scale=HUBER,
        x_scale="jac",
        ftol=1e-6,
        max_nfev=200,
    )
    return found.cost, found.x


@dataclasses.dataclass(frozen=True)
class Law:
    variables: tuple[str, ...]
    reason: str | None
    """Why it is not the whole law."""
    middle: np.ndarray
    """The variables' mean logs, which the fit subtracts, as factors and exponents would else move as one."""
    thetas: np.ndarray
    """The fit, then each of the bootstrap's."""
    noise: np.ndarray
    """For each of `thetas`, how far one more run might lie from it, in log loss."""
    sizes: np.ndarray
    tokens: np.ndarray

    @property
    def formula(self) -> str:
        terms = [f"{_TERMS[name][0]}/{name}^{_TERMS[name][1]}" for name in self.variables]
        return "L = " + " + ".join(["E"] * (self.thetas.shape[1] % 2) + terms)

    def parameters(self) -> dict[str, Estimate]:
        found = {"E": self.thetas[:, -1]} if self.thetas.shape[1] % 2 else {}
        for i, (factor, exponent) in enumerate(_TERMS[name] for name in self.variables):
            found[exponent] = self.thetas[:, len(self.variables) + i]
            found[factor] = np.exp(self.thetas[:, i] + found[exponent] * self.middle[i, 0])
        return {name: _estimate(values) for name, values in found.items()}

    def at(self, sizes: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """`[thetas, points]`."""
        return _losses(self.thetas, _logs(self.variables, sizes, tokens) - self.middle)

    def predict(self, size: float, tokens: float) -> Estimate:
        """The interval is for one more arm, so it holds that arm's own scatter too."""
        fixed = {"N": (self.tokens, tokens), "D": (self.sizes, size)}
        fitted, given = fixed.get(" ".join(self.variables), (self.tokens / self.sizes, tokens / size))
        if len(self.variables) == 1 and not fitted.min() / 1.25 <= given <= fitted.max() * 1.25:
            raise Undetermined(f"{self.formula} says nothing of it, as {self.reason}")
        return _estimate(self.at(np.array([size]), np.array([tokens]))[:, 0] * np.exp(self.noise))

    def optimum(self, flops: float, flops_per_token: np.ndarray) -> dict[str, Estimate]:
        """The best use of a budget. The points' cost of a token is carried to other sizes as k N^g."""
        if len(self.variables) < 2:
            raise Undetermined(f"it needs both terms of the law, but {self.reason}")
        x = _logs(self.variables, self.sizes, self.tokens) - self.middle
        falls = np.quantile(np.ptp(_terms(self.thetas, x), axis=-1), 0.025, axis=0)
        for name, fall in zip(("size", "tokens"), falls, strict=True):
            if fall <= self.noise.std() * _losses(self.thetas[0], x).mean():
                raise Undetermined(f"the loss does not clearly fall with {name}. Span a wider range")
        g, log_k = np.polyfit(x[0], np.log(flops_per_token), 1)
        log_a, log_b, a, b = self.thetas.T[:4]
        budget = np.log(flops) - log_k - self.middle[1, 0]
        n = (np.log(a / (g * b)) + log_a - log_b + b * budget) / (a + g * b)
        d = budget - g * n
        size, tokens = np.exp((np.stack([n, d]) + self.middle).clip(-700, 700))
        loss = self.thetas[:, 4:].sum(1) + np.exp(log_a - a * n) + np.exp(log_b - b * d)
        return {"active_params": _estimate(size), "tokens": _estimate(tokens), "loss": _estimate(loss)}


def _levels(values: np.ndarray) -> int:
    """Values within 5% count as one."""
    return 1 + int((np.diff(np.sort(np.log(values))) > 0.05).sum())


def _form(sizes: np.ndarray, tokens: np.ndarray) -> tuple[tuple[str, ...], bool, str | None]:
    """The variables, whether there is an E, and why not all. Two points are left over to show the noise."""
    n, d, count = _levels(sizes), _levels(tokens), len(sizes)
    variables: tuple[str, ...]
    if min(n, d) == 1:
        variables, levels = ("N",) if n > 1 else ("D",), max(n, d)
        reason = f"all arms have the same {'tokens' if n > 1 else 'size'}"
    elif abs(np.corrcoef(np.log(sizes), np.log(tokens))[0, 1]) > 0.98:
        if np.polyfit(np.log(sizes), np.log(tokens), 1)[0] < 0:
            raise Undetermined("all arms trade size for tokens along one line. Add arms of another budget")
        variables, levels, reason = ("(N D)",), n, "size and tokens grow together"
    else:
        variables, levels, reason = ("N", "D"), min(n, d), None
    if levels < 3 or count < 2 * len(variables) + 2:
        raise Undetermined(
            f"there are {count} arms, of {n} sizes and {d} lengths. The whole law needs 7 arms, with 3 sizes "
            "and 3 lengths; a law in one of them needs 4 arms, with 3 values"
        )
    floor = count >= 2 * len(variables) + 3
    reasons = [reason, None if floor else f"{count} arms are too few to find E"]
    return variables, floor, " and ".join(filter(None, reasons)) or None


def fit_law(sizes: np.ndarray, tokens: np.ndarray, losses: np.ndarray, draws: int = 400) -> Law:
    """The bootstrap redraws the misses and keeps the design, which redrawing few points would break."""
    if not len(losses) or losses.min() <= 0:
        raise Undetermined("it needs finished arms, with losses above 0")
    variables, floor, reason = _form(sizes, tokens)
    logs = _logs(variables, sizes, tokens)
    middle, count = logs.mean(1, keepdims=True), len(variables)
    x, y = logs - middle, np.log(losses)
    starts = (
        [np.log(losses.mean() * (1 - share) / count)] * count + [power] * count + [share * losses.min()]
        for share in ((0.1, 0.5, 0.9) if floor else (0,))
        for power in (0.1, 0.4, 1.2)
    )
    solutions = (_solve(np.array(start[: 2 * count + floor]), x, y) for start in starts)
    theta = min(solutions, key=lambda solution: solution[0])[1]

    fitted, spare, rng = np.log(_losses(theta, x)), len(y) - len(theta), np.random.default_rng(0)
    # A fit's misses are smaller than the noise, whose size few points leave in doubt: as Student's t has it.
    scales = np.sqrt(len(y) / rng.chisquare(spare, (draws, 1)))
    misses = rng.choice(y - fitted, (draws, len(y) + 1)) * rng.choice([-1, 1], (draws, len(y) + 1)) * scales
    thetas = np.array([theta, *(_solve(theta, x, fitted + own[1:])[1] for own in misses)])
    return Law(variables, reason, middle, thetas, np.append(0, misses[:, 0]), sizes, tokens)
