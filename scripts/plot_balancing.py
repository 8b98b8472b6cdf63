"""The busiest of 896 experts under each balancing rule: python scripts/plot_balancing.py OUT.png

One router chooses the top 16 for fresh tokens at each step. Its scores are skewed and do not learn.
"""

import sys

import jax
import matplotlib.style
import numpy as np
from matplotlib.figure import Figure

from k3train.config.optimizer import OptimizerConfig
from k3train.ops import routing
from k3train.optim.recipe import next_biases
from k3train.report.style import STYLE

EXPERTS, CHOSEN, TOKENS, STEPS = 896, 16, 8192, 200
RULES = {"none": "No balancing", "sign": "Sign step of 0.001", "quantile": "Quantile Balancing"}


def busiest(steps: int) -> dict[str, list[float]]:
    """By rule, the largest load over the mean at each step. All rules see the same scores."""
    rng, real_S = np.random.default_rng(0), np.ones(TOKENS, bool)
    skew_E = 0.5 * rng.standard_normal(EXPERTS, np.float32)

    def step(rule: str, scores_SE: jax.Array, bias_E: jax.Array) -> tuple[jax.Array, jax.Array]:
        cfg = OptimizerConfig(balancing=rule)
        experts_SK, cutoff_S = routing.choose_experts(scores_SE, bias_E, CHOSEN)
        stats = {
            "moe.load": (load_E := routing.count_by_expert(experts_SK, EXPERTS)),
            "moe.histogram": routing.bias_histogram(scores_SE, cutoff_S, bias_E, real_S, cfg.balance_bins),
        }
        return next_biases(cfg, {"moe.bias": bias_E}, stats, CHOSEN)["moe.bias"], load_E

    compiled = jax.jit(step, static_argnums=0)
    biases, found = dict.fromkeys(RULES, np.zeros(EXPERTS, np.float32)), {rule: [] for rule in RULES}
    for _ in range(steps):
        scores_SE = jax.nn.sigmoid(rng.standard_normal((TOKENS, EXPERTS), np.float32) + skew_E)
        for rule in RULES:
            biases[rule], load_E = compiled(rule, scores_SE, biases[rule])
            found[rule].append(int(load_E.max()) * EXPERTS / (TOKENS * CHOSEN))
    return found


def main(out: str) -> None:
    with matplotlib.style.context(STYLE):
        axes = Figure(figsize=(5.2, 3), layout="constrained").add_subplot()
        for rule, loads in busiest(STEPS).items():
            under = next((step for step, load in enumerate(loads, 1) if load < 2), None)
            print(f"{RULES[rule]}: first under 2 at step {under}; last 20 steps {np.mean(loads[-20:]):.2f}")
            axes.plot(range(1, STEPS + 1), loads, label=RULES[rule], linewidth=1.2)
        axes.set(xlabel="step", ylabel="busiest expert over the mean", ylim=(0, None))
        axes.legend()
        axes.figure.savefig(out, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:] or sys.exit(__doc__))
