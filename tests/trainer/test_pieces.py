"""A step that runs in pieces is the step; and a trace that is kept is never taken for another's."""

import json
import os
import subprocess
import sys

import jax
import pytest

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


CONFIG = """
import jax
from k3train.config.files import get_config as preset
from k3train.model import moe

def network(cfg, narrow=None):
    print("traced", flush=True)
    return moe.SituGlu({cap}, 25.0, narrow)

moe._network = network

def get_config():
    config = preset("smoke")
    config.model.num_hidden_layers = 1
    return config
"""


@pytest.mark.long
def test_a_command_that_is_repeated_traces_nothing_unless_its_code_or_config_has_changed(tmp_path):
    def bench(*words, start=("-m", "k3train"), cap=4.0):
        (tmp_path / "run.py").write_text(CONFIG.format(cap=cap))
        done = subprocess.run(
            [sys.executable, *start, "bench", f"--config={tmp_path}/run.py", "--json", "--steps=1", *words],
            env=os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache"), "XLA_FLAGS": ""},
            capture_output=True,
            text=True,
            check=True,
        )
        return "traced" in done.stdout, json.loads(done.stdout.replace("traced\n", ""))["loss"]

    traced, loss = bench()
    assert traced and bench() == (False, loss)
    (record,) = (tmp_path / "cache").glob("k3train-step-*")
    record.write_bytes(record.read_bytes()[:-9])
    assert bench() == (True, loss)
    for traced, other in (bench(cap=0.001), bench("--config.optimizer.momentum=0.5")):
        assert traced and other != loss
    assert bench(start=("-c", "from k3train.cli.main import main; main()")) == (True, pytest.approx(loss))
