"""The logic of scripts/accept.sh: its runner with stand-in parts, and each part's verdict on a made fault."""

import dataclasses
import json
import os
import pathlib
import subprocess
import sys

import jax
import pytest

from k3train.config.files import load_config
from k3train.ops import trials
from k3train.ops.attention.trial import Attention
from k3train.ops.backends import backend
from k3train.ops.grouped_matmul.trial import Experts
from k3train.ops.kda.trial import Kda

SCRIPTS = pathlib.Path(__file__).parents[1] / "scripts"
sys.path.append(str(SCRIPTS))

from acceptance import PARTS, generate, kernels, peer, runner, train  # noqa: E402
from acceptance.job import Failed, Job  # noqa: E402

STAND_INS = {
    "machine": "figures.update(platform='gpu', device='a stand-in')",
    "good": "figures.update(full=job.full, keys=job.overrides, ratio=float('nan'))",
    "wrong": "yield 'It is wrong.'",
    "raises": "figures['before'] = 1; raise OSError('no room')",
    "crashes": "os.kill(os.getpid(), 9)",
    "hangs": "time.sleep(600)",
}


@pytest.fixture
def accept(monkeypatch, tmp_path):
    """The real runner and worker, beside the stand-ins. It returns the exit code and the file's parts."""
    (package := tmp_path / "acceptance").mkdir()
    (package / "__init__.py").write_text(f"__path__.append({str(SCRIPTS / 'acceptance')!r})")
    for name, body in STAND_INS.items():
        source = f"import os, time\ndef run(job, figures):\n    {body}\n    yield from ()\n"
        (package / f"{name}.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(SCRIPTS.parent))
    monkeypatch.setattr(runner, "PARTS", ("crashes", "raises", "wrong", "good", "hangs"))

    def run(*words):
        code, found = runner.main(list(words)), json.loads(pathlib.Path("runs/accept.json").read_text())
        assert found["format_version"] == 1 and os.listdir("runs") == ["accept.json"]
        return code, found["parts"]

    return run


def test_a_failing_part_stops_no_other_and_a_part_run_alone_keeps_the_rest(accept):
    code, parts = accept("crashes", "raises", "--config.train.seed=1", "wrong", "good")
    assert code == 1 and [part["passed"] for part in parts.values()] == [False, False, False, True]
    assert parts["crashes"]["problems"] == ["Its process ended with code -9."]
    assert (parts["raises"]["problems"], parts["raises"]["figures"]) == (["OSError: no room"], {"before": 1})
    assert parts["good"]["figures"] == {"full": True, "keys": {"train.seed": "1"}, "ratio": None}
    assert parts["good"]["machine"]["device"] == "a stand-in"
    code, later = accept("good", "--size=laptop")
    assert code == 0 and later["wrong"] == parts["wrong"] and not later["good"]["figures"]["full"]


def test_a_part_that_hangs_is_ended(accept):
    code, parts = accept("hangs", "--timeout=0.2")
    assert code == 1 and "more than --timeout" in parts["hangs"]["problems"][0]


@pytest.mark.parametrize("text", ["my notes", "[1]", '{"format": "k3train-acceptance", "format_version": 2}'])
def test_another_file_is_not_overwritten(accept, tmp_path, text):
    (file := tmp_path / "mine.json").write_text(text)
    with pytest.raises(SystemExit, match="2"):
        accept("good", f"--out={file}")
    assert file.read_text() == text


def test_every_part_is_documented():
    page = (SCRIPTS.parent / "docs" / "cluster.md").read_text()
    assert all(f"| `{name}` |" in page and (SCRIPTS / "acceptance" / f"{name}.py").exists() for name in PARTS)


def rows(count, **at_8):
    common = {"tokens_per_second": 9.0, "mfu": 0.1, "peak_flops": 1.0, "skipped_steps": 0, "eval_loss": 3.0}
    found = {n: {"step": n, "loss": 6 - n / 4, "batch_hash": n} | common for n in range(1, count + 1)}
    found[8] |= at_8
    return found


def test_a_resumed_run_is_held_to_the_killed_one():
    def problems(second, resumed=6, bound=1e-3):
        return " ".join(train.compare(rows(9), second, resumed, bound, {}))

    assert not problems(rows(11), bound=0) and not problems(rows(11, loss=4.001))
    assert "losses differ" in problems(rows(11, loss=4.001), bound=0)
    assert "losses differ" in problems(rows(11, loss=4.01))
    assert "other batches" in problems(rows(11, batch_hash=0))
    assert "did not learn" in problems({n: row | {"eval_loss": 5.7} for n, row in rows(11).items()})
    for second, resumed in ((rows(11), 0), (rows(11), 9), (rows(9), 6), (rows(11, loss=None), 6)):
        with pytest.raises(Failed):
            problems(second, resumed)


def test_a_trainer_that_ends_by_itself_is_a_failure(tmp_path):
    with pytest.raises(Failed, match="code 2 before it was killed"):
        train.run_and_kill(["sh", "-c", "exit 2"], tmp_path)


def test_the_full_size_cases_have_k3s_sizes_and_trace():
    cases = kernels.cases(full=True)
    assert cases["kda"] == Kda(1, 512, 96, 128, 128)
    assert cases["attention"] == Attention(1, 2048, 2048, 96, 192, 128, 512)
    assert (cases["experts"].width, cases["experts"].inner) == (3584, 3072)
    for trial in cases.values():
        function = backend(trial.backends, kernels.reference(trial))
        assert jax.eval_shape(lambda t=trial, f=function: t.apply(f, *trials.make_inputs(t, "float32")))


@pytest.mark.parametrize("scale", [1, 1.02])
def test_a_kernel_is_held_to_float32(monkeypatch, scale):
    def scaled(op, impl):
        return lambda *inputs: backend(op, "xla")(*inputs) * (1 if impl == "xla" else scale)

    monkeypatch.setattr(trials, "backend", scaled)
    problems = list(kernels.check("experts", Experts(40, 3, 8, 16, 16), "triton", {}))
    assert ["is off by" in problem for problem in problems] == [True] * (scale != 1)


@pytest.mark.parametrize(
    ("theirs", "ratio", "problem"),
    [
        ({"seconds": 4, "error": 0.005}, 0.5, ""),
        ({"seconds": 4, "error": 0.3}, 0.5, "another output"),
        ({"seconds": 4, "error": None}, 0.5, "another output"),
        ({"skipped": "failed: no room"}, None, "no room"),
    ],
)
def test_our_fastest_tiling_is_set_beside_the_peer(theirs, ratio, problem):
    ours = [{"backend": x, "seconds": s} for x, s in (("xla", 1), ("triton", 3), ("triton:2", 2))]
    found = " ".join(peer.compare([*ours, {"backend": peer.FLA} | theirs], figures := {}))
    assert figures.get("ratio") == ratio and problem in found and bool(found) == bool(problem)


@pytest.mark.long
def test_the_full_size_training_command_is_valid(tmp_path):
    command = Job(str(tmp_path), "gpu", True, {}).command("train", "one_gpu", train.KEYS, "--check")
    subprocess.run(command, check=True, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(SCRIPTS.parent)})


@pytest.mark.long
@pytest.mark.parametrize("forgets", [False, True])
def test_a_cache_that_forgets_is_caught(monkeypatch, forgets):
    from k3train.execution.decoding import Layer
    from k3train.inference.decoder import program

    def decode(*inputs, right=Layer.decode):
        depth, new = right(*inputs)
        return depth, inputs[-1] if forgets else new

    monkeypatch.setattr(Layer, "decode", decode)
    program.cache_clear()
    config = load_config("smoke")
    config = dataclasses.replace(config, compute=dataclasses.replace(config.compute, dtype="bfloat16"))
    problems = list(generate.check(generate.fresh_model(config), figures := {}))
    program.cache_clear()
    print(figures)
    assert bool(problems) == forgets


@pytest.mark.long
def test_the_script(tmp_path):
    subprocess.run(
        [SCRIPTS / "accept.sh"], check=True, cwd=tmp_path, env=os.environ | {"PYTHON": sys.executable}
    )
    parts = json.loads((tmp_path / "runs" / "accept.json").read_text())["parts"]
    assert list(parts) == list(PARTS) and parts["train"]["figures"]["repeated_steps"] >= 3
