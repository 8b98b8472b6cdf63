"""Shows that the tests can fail: python scripts/break_and_test.py DIR [--faults NAME,...] [--tests NAME,...]

Each fault is written into a copy of the checkout under DIR. There the convergence tests run, and the unit
tests nearest to the fault. Exits 1 if a fault turns none of them red.
"""

import argparse
import json
import os
import pathlib
import re
import shutil
import subprocess
import sys
from typing import NamedTuple

ROOT = pathlib.Path(__file__).parents[1]


class Fault(NamedTuple):
    file: str
    edits: dict[str, str]
    unit_tests: list[str]


FAULTS = {
    # The state only decays and accumulates: a write no longer erases what its key held. Gradients agree.
    "delta": Fault(
        "k3train/ops/kda/chunk.py",
        {
            "matmul(inverse, v - read_k)": "v.astype(jnp.float32)",
            'matmul(inverse, beta * du, form="tn")': "beta * du",
            "_stacked(do, -dv)": "_stacked(do, 0 * dv)",
        },
        ["tests/ops/test_kda.py::test_matches_the_reference_vectors"],
    ),
    # The convolution reads the end of the previous document.
    "mask": Fault(
        "k3train/ops/convolution/xla.py",
        {"own == ids[reader]": "own >= 0"},
        ["tests/model/test_reference.py::test_packed_rows"],
    ),
    # Busy experts get the higher biases.
    "sign": Fault(
        "k3train/ops/routing.py",
        {"quantile - quantile.mean()": "quantile.mean() - quantile"},
        ["tests/ops/test_routing.py", "-k", "balancing"],
    ),
    # Whatever is quantised becomes zero.
    "quantiser": Fault(
        "k3train/ops/mx.py",
        {"return _rescaled(_elements(x, scale, element), scale)": "return 0 * _rescaled(x, scale)"},
        ["tests/ops/test_mx.py", "-x"],
    ),
}


def broken_source(fault: Fault) -> str:
    text = (ROOT / fault.file).read_text()
    for old, new in fault.edits.items():
        if text.count(old) != 1:
            sys.exit(f"{fault.file} no longer holds {old!r} exactly once. Update FAULTS.")
        text = text.replace(old, new)
    return text


def red_tests(fault: Fault, copy: pathlib.Path, tests: str | None) -> list[str]:
    for folder in ("k3train", "configs", "tests"):
        shutil.copytree(ROOT / folder, copy / folder, dirs_exist_ok=True)
    shutil.copy(ROOT / "setup.cfg", copy)
    (copy / fault.file).write_text(broken_source(fault))

    def run(*words: str) -> str:
        env = os.environ | {"PYTHONPATH": os.pathsep.join([str(copy), os.environ.get("PYTHONPATH", "")])}
        done = subprocess.run([sys.executable, "-m", *words], cwd=copy, env=env, stdout=subprocess.PIPE)
        if done.returncode > 1 or not done.stdout:
            sys.exit(f"{' '.join(words)} did not run in {copy}.")
        return done.stdout.decode()

    checks = json.loads(run("k3train", "converge", "--json", *[f"--tests={tests}"] * bool(tests)))["checks"]
    for check in checks:
        print(f"  {check}", flush=True)
    red = [f"converge: {check['test']} ({check['field']})" for check in checks if not check["passed"]]
    return red + re.findall(r"^FAILED (\S+)", run("pytest", "-q", "--tb=no", *fault.unit_tests), re.MULTILINE)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=pathlib.Path, metavar="DIR")
    parser.add_argument("--faults", default=",".join(FAULTS), help="default: %(default)s")
    parser.add_argument("--tests", help="as for k3train converge")
    args, unseen = parser.parse_args(), 0
    if unknown := set(names := args.faults.split(",")) - set(FAULTS):
        parser.error(f"no fault is called {unknown.pop()!r}")
    for name in names:
        print(f"{name}:", flush=True)
        red = red_tests(FAULTS[name], args.folder.absolute() / name, args.tests)
        print("\n".join(f"  RED {test}" for test in red) or "  Nothing turned red.", flush=True)
        unseen += not red
    return int(bool(unseen))


if __name__ == "__main__":
    sys.exit(main())
