"""The command: one real run, and its judging and bookkeeping around a stand-in for the trainer."""

import json
import statistics

import pytest

from k3train.checks.convergence import bands, running
from k3train.checks.convergence.suite import CHECKS, TESTS, Check, run_config
from k3train.cli.main import main
from k3train.config.execution import MeshConfig
from k3train.core.mesh import fit_config
from k3train.errors import Diverged, InputError


def converge(capsys, workdir, *words):
    code = main(["converge", f"--workdir={workdir}", "--json", *words])
    return code, json.loads(capsys.readouterr().out)


@pytest.fixture
def one_device(monkeypatch):
    monkeypatch.setattr(running.jax, "device_count", lambda: 1)


@pytest.mark.long
def test_the_quick_test_passes_and_is_not_trained_twice(tmp_path, capsys, one_device):
    code, result = converge(capsys, tmp_path, "--quick")
    assert (code, result["passed"]) == (0, True), result
    accuracy, load = (check["value"] for check in result["checks"])
    assert accuracy > 0.9 and load < 2
    assert (tmp_path / "convergence.png").read_bytes().startswith(b"\x89PNG")
    (metrics,) = tmp_path.glob("quick-*/metrics.jsonl")
    before = metrics.read_bytes()
    assert converge(capsys, tmp_path, "--quick") == (code, result) and metrics.read_bytes() == before


@pytest.mark.long
@pytest.mark.parametrize("test", [test for test in TESTS if test != "quick"])
def test_it_learns(test, tmp_path_factory, capsys, one_device):
    code, result = converge(capsys, tmp_path_factory.getbasetemp() / "converge", f"--tests={test}")
    assert code == 0, result


@pytest.fixture
def fake(monkeypatch):
    """Writes `loss[dtype]` as every held-out loss, and diverges halfway if that is None."""
    loss = {}

    def train(config, folder, devices):
        value = loss[config.compute.dtype]
        rows = [
            {"step": step, "expert_load_max": step, "skipped_steps": loss.get("skipped", 0)}
            | ({} if step % config.eval.every else {"eval_loss": value})
            for step in range(1, (config.steps if value else config.steps // 2) + 1)
        ]
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        if value is None:
            raise Diverged("It diverged.")

    monkeypatch.setattr(running, "train", train)
    return loss


def test_each_figure_is_judged_by_its_own_band(fake, tmp_path, capsys):
    (text,) = (check for check in CHECKS if check.test == "text")
    last, (low, high) = max(bands.read_band(text).items())
    fake.update(float32=(low + high) / 2, bfloat16=(low + high) / 2 + 1)
    code, result = converge(capsys, tmp_path, "--tests=text,balance,bfloat16,qat")
    assert (code, result["passed"]) == (1, False)
    assert [(check["value"], check["passed"]) for check in result["checks"]] == [
        (pytest.approx((low + high) / 2), True),
        (statistics.fmean(range(last - 49, last + 1)), False),
        (pytest.approx(1), False),
        (0, True),
    ]
    fake["float32"] = low - 0.01  # As when a target leaks into the inputs.
    assert main(["converge", f"--workdir={tmp_path}", "--tests=text,qat"]) == 1
    assert "Failed: text." in capsys.readouterr().out


def test_a_run_that_diverges_fails_and_the_others_go_on(fake, tmp_path, capsys):
    fake.update(float32=2.0, bfloat16=None)
    code, result = converge(capsys, tmp_path, "--tests=bfloat16,qat")
    assert code == 1 and [(x["value"], x["passed"]) for x in result["checks"]] == [(None, False), (0, True)]


def test_a_run_that_skipped_steps_fails_whatever_its_loss(fake, tmp_path, capsys):
    fake.update(float32=2.0, skipped=3)
    assert main(["converge", f"--workdir={tmp_path}", "--tests=qat"]) == 1
    assert "skipped 3 step(s)" in capsys.readouterr().err


def test_other_settings_or_code_never_reuse_a_run(fake, tmp_path, capsys, monkeypatch):
    fake["float32"], workdir = 2.0, tmp_path / "runs"
    for words in ([], [], ["--config.compute.kda=reference"]):
        converge(capsys, workdir, "--tests=text", *words)
    assert len(list(workdir.glob("text-*"))) == 2
    monkeypatch.setattr(running.k3train, "__file__", str(file := tmp_path / "__init__.py"))
    for source in ("a = 1", "a = 2"):
        file.write_text(source)
        converge(capsys, workdir, "--tests=text")
    assert len(list(workdir.glob("text-*"))) == 4


@pytest.mark.parametrize(
    "word, message",
    [
        ("--tests=recal", "The tests are quick, recall"),
        ("--config.data.path=notes.txt", "the tests set this"),
        ("--config.compute.kdb=xla", "compute.kda"),
        ("--config.mesh.context=32 --tests=recall", "but there are 16"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(word, message, tmp_path, capsys):
    assert main(["converge", f"--workdir={tmp_path / 'w'}", *word.split()]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "w").exists()


def test_overrides_reach_every_run_but_leave_the_compared_precisions():
    configs = [run_config(name, {"compute.dtype": "bfloat16"}) for name in ("stack", "text", "qat")]
    assert [config.compute.dtype for config in configs] == ["bfloat16", "float32", "float32"]


@pytest.mark.parametrize("devices, used", [(1, 1), (2, 2), (3, 2), (4, 4), (6, 4), (8, 8), (256, 64)])
def test_the_same_batch_fits_any_number_of_devices(devices, used):
    config = run_config("recall", {})
    spread, count = running.choose_mesh(config, devices)
    assert count == used and spread.train == config.train
    assert fit_config(spread, count).mesh == MeshConfig(data=min(used, 4), context=max(used // 4, 1))


def test_rows_stay_whole_for_a_backend_that_cannot_split_them():
    config = run_config("recall", {"compute.kda": "reference"})
    assert running.choose_mesh(config, 16) == (config, 4)


def test_bands_follow_the_stated_rule_through_their_file(tmp_path, monkeypatch):
    loss, accuracy = Check("a", "a", "eval_loss", 0.5), Check("a", "a", "eval_accuracy", 0.25)
    curves = {
        loss: {seed: {10: 9.0 + seed, 20: 2.0} for seed in range(3)},
        accuracy: {seed: {10: 1.0} for seed in range(3)},
    }
    monkeypatch.setattr(bands, "FILE", tmp_path / "bands.json")
    bands.FILE.write_text(text := bands.to_json(curves, {}))
    assert bands.read_band(loss) == {10: (4, 16), 20: (1.5, 2.5)}
    assert bands.read_band(accuracy) == {10: (0.75, 1)}
    bands.FILE.write_text(text.replace('"format_version": 1', '"format_version": 2'))
    with pytest.raises(InputError, match="record_bands"):
        bands.read_band(loss)


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.name)
def test_a_recorded_band_ends_with_its_run_and_means_something(check):
    last, (low, high) = max(bands.read_band(check).items())
    assert last == run_config(check.run, {}).steps
    if check.field == "eval_accuracy":
        assert low >= (0.95 if check.test == "recall" else 0.7)
    elif check.field == "expert_load_max":
        assert high < 2.5
    else:
        assert high - low < 0.7
