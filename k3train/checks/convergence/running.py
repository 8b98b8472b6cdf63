"""Takes each run through the ordinary training loop, on the devices that there are."""

import dataclasses
import hashlib
import math
import pathlib
import sysconfig
from collections.abc import Mapping, Sequence

import jax
from etils import epath

import k3train
from k3train.checks.convergence.suite import Check, Curve, run_config
from k3train.config.execution import MeshConfig
from k3train.config.files import to_yaml
from k3train.config.schema import Config
from k3train.console import log
from k3train.core.mesh import fit_config
from k3train.errors import Diverged
from k3train.report.runs import read_runs
from k3train.trainer.run import train

_SHORTEST_PIECE = 16


def choose_mesh(config: Config, devices: int) -> tuple[Config, int]:
    """Shares the rows, then pieces of rows, among as many devices as divide them. The batch never changes.

    A mesh that the user has set must fit all the devices.
    """
    if config.mesh != MeshConfig():
        fit_config(config, devices)
        return config, devices
    rows, length = config.train.batch_size // config.train.microbatches, config.train.seq_len
    data = max(size for size in range(1, devices + 1) if rows % size == 0)
    most = min(devices // data, length // _SHORTEST_PIECE)
    context = math.gcd(length, 2 ** (max(most, 1).bit_length() - 1))
    split = dataclasses.replace(config, mesh=MeshConfig(context=context))
    return (config, data) if any(split.problems()) else (split, data * context)


def _identity(config: Config, devices: Sequence[jax.Device]) -> str:
    """Names a run's folder, so that no result is taken for that of other code, settings or hardware."""
    facts = to_yaml(config), jax.__version__, sysconfig.get_path("stdlib"), [x.device_kind for x in devices]
    digest = hashlib.sha256(repr(facts).encode())
    for file in sorted(pathlib.Path(k3train.__file__).parent.rglob("*.py")):
        if file.parent.name not in ("cli", "convergence"):
            digest.update(file.read_bytes())
    return digest.hexdigest()[:8]


def measure(checks: Sequence[Check], workdir: epath.Path, overrides: Mapping[str, str]) -> dict[Check, Curve]:
    """Finishes the runs that the checks need. One that diverges or stumbles has curves that stop short."""
    names = dict.fromkeys(name for check in checks for name in check.runs)
    plans = {name: choose_mesh(run_config(name, overrides), jax.device_count()) for name in names}
    runs = {}
    for number, (name, (config, count)) in enumerate(plans.items(), 1):
        devices = jax.devices()[:count]
        folder = workdir / f"{name}-{_identity(config, devices)}"
        log.info(f"Run {number} of {len(plans)}: {name}, on {count} of {jax.device_count()} device(s).")
        try:
            train(config, folder, devices=devices)
        except Diverged as error:
            log.warning(f"{name}: {error}")
        (runs[name],) = read_runs([str(folder)])
        if trouble := runs[name].trouble():
            log.warning(f"{name}: fails, because it {trouble}.")
    curves = {check: check.curve(runs) for check in checks}
    for check, curve in curves.items():
        if curve and any(runs[name].trouble() for name in check.runs):
            curve.popitem()
    return curves
