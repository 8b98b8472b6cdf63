"""How long a step should take: its work at a table of rates, less the traffic that arithmetic hides."""

from k3train.config.schema import Config
from k3train.core.amounts import Amounts
from k3train.core.hardware import Rates
from k3train.model.setup import Setup
from k3train.parallel.expert import dispatch_of
from k3train.planning.shapes import setup_of
from k3train.planning.work import estimate_work, waste

# The shares of the weights' and of the dispatch's time that the compiled schedule of `k3` leaves unhidden.
_WEIGHTS_SHOWN, _LAYERS_SHOWN = 0.12, 0.42
# With context shards, attention's own collectives queue behind the weights. Fitted to `k3_full`.
_WEIGHTS_SHOWN_IN_SHARDS = 0.75


def _overlaps(setup: Setup) -> bool:
    """A CPU waits for each collective, and so does a GPU in a step that holds a ragged exchange."""
    ragged = dispatch_of(setup.mesh) in ("moonep", "plain")
    return setup.platform == "tpu" or (setup.platform == "gpu" and not ragged)


def estimate_seconds(config: Config, platform: str, rates: Rates) -> Amounts:
    """By cause: the rate that decides them, or `pipeline`. `config`'s choices must be made."""
    setup = setup_of(config, platform)
    kernels, layers, weights, alone = (part.at(rates) for part in estimate_work(config, platform))
    if _overlaps(setup):
        busy = kernels.total()
        to_host, shown = max(weights.pop("host") - busy, 0), 1.0
        if setup.streams:
            shown = _WEIGHTS_SHOWN if config.mesh.context == 1 else _WEIGHTS_SHOWN_IN_SHARDS
        # No more can be hidden than there is arithmetic to hide it.
        hidden = layers * (1 - _LAYERS_SHOWN) + weights * (1 - shown)
        layers += weights + hidden * -min(1, busy / (hidden.total() or 1))
        weights = Amounts(host=to_host)
    repeated, useful = kernels + layers + weights, 1 / waste(setup, config.model)
    return (repeated * useful + alone + {"pipeline": (1 - useful) * repeated.total()}).positive()
