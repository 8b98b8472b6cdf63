"""`k3train eval` scores a run that a release began on the text which that run held out."""

import json

import pytest

from k3train.cli.main import main
from tests.stored.test_releases import expected  # noqa: F401
from tests.trainer import runs

pytest_plugins = ["tests.trainer.fixtures"]


@pytest.mark.long
def test_eval_uses_the_split_that_the_run_had(quick, expected, tmp_path, capsys):  # noqa: F811
    runs.train("on-files/config.yaml", tmp_path / "on-files", overrides={"train.stop_step": None})
    for flags in ([], ["on-files"], ["on-files/config.yaml"]):
        capsys.readouterr()
        assert main(["eval", "on-files", "--json", "--held-out", *flags]) == 0
        loss = json.loads(capsys.readouterr().out)["loss"]
        assert loss == pytest.approx(expected["on-files"]["eval_loss"], rel=1e-4)
