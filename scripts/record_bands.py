"""Remakes the bands of `k3train converge`: python scripts/record_bands.py DIR [STDLIB...]

The default text differs between Pythons. Name the standard libraries of several, such as /usr/lib/python3.12,
and the seeds take them in turn. Run it again to go on where it stopped.
"""

import collections
import itertools
import pathlib
import sys
import sysconfig
import types
from unittest import mock

import jax

from k3train import storage
from k3train.checks.convergence import bands, running
from k3train.checks.convergence.suite import CHECKS
from k3train.console import show_logs
from k3train.data.sources import stdlib
from k3train.runtime.devices import configure_runtime

# Not the command's own seed, 0, which is thus a fair trial of the bands.
SEEDS = (1, 2, 3, 4, 5)


def main(workdir: str, *libraries: str) -> None:
    show_logs()
    configure_runtime()
    texts = dict(zip(SEEDS, itertools.cycle(libraries or [sysconfig.get_path("stdlib")])))
    curves = collections.defaultdict(dict)
    for seed, library in texts.items():
        other = types.SimpleNamespace(get_path=lambda name, library=library: library)
        with mock.patch.object(stdlib, "sysconfig", other), mock.patch.object(running, "sysconfig", other):
            found = running.measure(CHECKS, storage.as_path(workdir), {"train.seed": str(seed)})
        for check, curve in found.items():
            curves[check][seed] = curve
    origin = {
        "jax": jax.__version__,
        "device": jax.devices()[0].device_kind,
        "text": {seed: pathlib.Path(library).name for seed, library in texts.items()},
    }
    storage.write_atomically(storage.as_path(str(bands.FILE)), bands.to_json(curves, origin))


if __name__ == "__main__":
    main(*sys.argv[1:] or sys.exit(__doc__))
