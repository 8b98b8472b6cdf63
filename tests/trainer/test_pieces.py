"""A step that runs in pieces is the step; and a trace that is kept is never taken for another's."""

import json
import os
import pathlib
import shutil
import subprocess
import sys

import jax
import pytest

import k3train
from k3train.checks.equivalence import STEPS, compare, run_steps
from k3train.core.mesh import device_count
from k3train.trainer.program import Program
from tests.toys import config, random_batch, random_state

UNROLLED = {"compute__scan_layers": False, "compute__remat": "none"}


def program(**overrides):
    cfg = config(**overrides)
    return Program(cfg, jax.devices()[: device_count(cfg.mesh)])


@pytest.mark.parametrize(
    "mesh",
    [
        {"data": 2},
        pytest.param({"data": 1}, marks=pytest.mark.long),
        pytest.param({"expert": 2, "context": 2, "keep_weights": False}, marks=pytest.mark.long),
    ],
    ids=str,
)
def test_pieces_on_a_mesh_equal_one_program_on_one_device(mesh):
    more = {} if mesh == {"data": 2} else {"model__mtp_layers": 1}
    ours = program(**UNROLLED, **more, **{f"mesh__{axis}": size for axis, size in mesh.items()})
    batches = [random_batch(8, 64, 288, seed) for seed in range(STEPS)]
    got, want = (run_steps(each, random_state(each), batches) for each in (ours, program(**more)))
    assert [check for check in compare(got, want) if not check.passed] == []
    assert len(ours.plan().pieces) > 10


def test_a_deeper_stack_has_more_calls_and_no_more_pieces():
    shallow, deep = (
        program(**UNROLLED, model__num_hidden_layers=n, model__attn_res_block_size=32).plan() for n in (9, 21)
    )
    assert len(deep.pieces) == len(shallow.pieces) and len(deep.calls) == len(shallow.calls) + 8 * 12


CHANGE = """
def _network(cfg, narrow=None):
    print("traced", flush=True)
    if "EDIT_WHILE_RUNNING" in __import__("os").environ:
        text = open(__file__).read()
        open(__file__, "w").write(text.replace("SituGlu(0.001", "SituGlu(0.002"))
    return SituGlu({cap}, 25.0, narrow)
"""


@pytest.mark.long
def test_a_command_that_is_repeated_traces_nothing_unless_its_code_or_config_may_have_changed(tmp_path):
    ours = pathlib.Path(k3train.__file__).parent
    shutil.copytree(ours, tmp_path / "k3train")
    shutil.copytree(ours.parent / "configs", tmp_path / "k3train" / "presets")

    def change(cap):
        (tmp_path / "k3train/model/moe.py").write_text(
            (ours / "model/moe.py").read_text() + CHANGE.format(cap=cap)
        )

    def bench(*words, start=("-m", "k3train"), config="smoke", **variables):
        variables |= {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache"), "XLA_FLAGS": "", "PYTHONPATH": ""}
        words += f"--config={config}", "--config.model.num_hidden_layers=1", "--json", "--steps=1"
        out = subprocess.check_output(
            [sys.executable, "-B", *start, "bench", *words],
            cwd=tmp_path,
            env=os.environ | variables,
            text=True,
        )
        return "traced" in out, json.loads(out.replace("traced\n", ""))["loss"]

    def records():
        return list((tmp_path / "cache").glob("k3train-step-*"))

    change(4.0)
    traced, loss = bench()
    assert traced and bench() == (False, loss)
    (record,) = records()
    record.write_bytes(record.read_bytes()[:-9])
    assert bench() == (True, loss)
    assert bench(start=("-c", "from k3train.cli.main import main; main()")) == (True, pytest.approx(loss))
    assert bench(config="k3train/presets/runs/smoke.py") == (True, pytest.approx(loss))
    traced, other = bench("--config.optimizer.momentum=0.5")
    assert traced and other != loss
    change(0.001)
    traced, other = bench(EDIT_WHILE_RUNNING="1")
    assert traced and other != loss and len(records()) == 2
