"""The busiest expert rank's work against the skew of the routing, for each kind of dispatch.

Work is token-expert pairs over the mean, so it needs no accelerator. The sizes are K3's on 4 hosts of 8.
"""

import jax
import numpy as np

from k3train.parallel import gathered, moonep

RANKS, HOST, EXPERTS, TOKENS, K = 32, 8, 896, 8192, 16


def route(skew: float, rng: np.random.Generator) -> np.ndarray:
    """`[rank, expert]` counts, when each expert's popularity is drawn with this deviation, in nats."""
    popularity, counts = skew * rng.standard_normal(EXPERTS), []
    for _ in range(RANKS):
        chosen = np.argpartition(-(popularity + rng.gumbel(size=(TOKENS, EXPERTS))), K)[:, :K]
        counts.append(np.bincount(chosen.ravel(), minlength=EXPERTS))
    return np.int32(counts)


def after_loans(counts: np.ndarray, loans: int) -> int:
    """The most pairs of any rank under `gather`."""
    most = 0
    for own in counts.sum(0).reshape(-1, HOST, EXPERTS // RANKS):
        lent, edges = map(np.asarray, gathered.deal(own, loans))
        most = max(most, (own.sum(1) - np.take_along_axis(own, lent, 1).sum(1) + np.diff(edges)).max())
    return most


def main() -> None:
    print(
        "| Skew | Busiest expert | Busiest rank: `plain` | `gather` | `moonep` | Most that MoonEP borrows |"
    )
    print("|--:|--:|--:|--:|--:|--:|")
    for skew in (0, 0.1, 0.5, 1, 2, 4):
        counts = route(skew, np.random.default_rng(0))
        plain, balanced = (np.asarray(jax.jit(f)(counts)) for f in (moonep.allocate_at_home, moonep.allocate))
        ranks = np.array([plain.sum(0).max(), after_loans(counts, 1), balanced.sum(0).max()]) / (TOKENS * K)
        ratios = " | ".join(f"{x:.2f}" for x in (counts.sum(0).max() / counts.sum(0).mean(), *ranks))
        print(f"| {skew} | {ratios} | {((balanced > 0) & (plain == 0)).sum(0).max()} |")


if __name__ == "__main__":
    main()
