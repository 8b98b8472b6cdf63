"""The package works away from the checkout. Its dependencies are those already installed."""

import configparser
import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.conftest import ROOT


@pytest.mark.long
@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_copy_trains(route, tmp_path):
    def run(*command, **options):
        return subprocess.run(
            command, check=True, cwd=tmp_path, stdout=subprocess.PIPE, text=True, **options
        ).stdout

    source, target, pip = tmp_path / "source", tmp_path / "installed", (sys.executable, "-m", "pip")
    shutil.copytree(
        ROOT, source, ignore=shutil.ignore_patterns(".*", "tests", "build", "*.egg-info", "checkpoints")
    )
    if route == "wheel":
        run(*pip, "wheel", "--no-deps", source)
        (package,) = tmp_path.glob("*.whl")
    else:
        git = "git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"
        for arguments in (["init"], ["add", "."], ["commit", "--message=test"]):
            run(*git, *arguments)
        package = f"git+{source.as_uri()}"
    run(*pip, "install", "--no-deps", "--target", target, package)
    shutil.rmtree(source)

    env = os.environ | {"PYTHONPATH": str(target)}
    assert str(target) in run(sys.executable, "-c", "import k3train.presets as p; print(p.__file__)", env=env)
    launch = [target / "bin" / "k3train", "launch", "slurm", "--print", "--", "--config=smoke", "--workdir=W"]
    assert run(*launch, env=env).startswith("sbatch ")
    assert str(target) in run(sys.executable, "-c", "import k3train.launch as x; print(x.__file__)", env=env)
    summary = run(target / "bin" / "k3train", "train", "--config", "smoke", "--json", env=env)
    assert json.loads(summary)["step"] == 20
    assert (tmp_path / "runs" / "smoke" / "checkpoints" / "20").is_dir()


def test_the_wheel_lists_every_package():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    found = {".".join(x.parent.relative_to(ROOT).parts) for x in ROOT.glob("k3train/**/__init__.py")}
    assert found - set(setup["options"]["packages"].split()) == set()
