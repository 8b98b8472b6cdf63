"""`bench`, `verify` and `plan --compile` as users run them."""

import dataclasses
import json
import subprocess
import sys

import numpy as np
import pytest

from k3train.checks.equivalence import Trajectory, compare, routing_flips
from tests.conftest import ROOT

SMALL = ["--config", "smoke", "--config.model.num_hidden_layers=2", "--json"]


def k3train(*arguments):
    result = subprocess.run(
        [sys.executable, "-m", "k3train", *arguments], capture_output=True, text=True, cwd=ROOT
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return json.loads(result.stdout)


@pytest.mark.long
def test_bench_reports_consistent_figures():
    found = k3train("bench", *SMALL, "--steps", "2")
    assert found["mfu"] == pytest.approx(
        found["tokens_per_second"] * found["flops_per_token"] / found["peak_flops"]
    )
    assert found["tokens_per_second"] * found["step_seconds"] == pytest.approx(8 * 64)
    assert found["compile_seconds"] > 0 and found["peak_memory_bytes"] > 2**26
    assert 4 < found["loss"] < np.log(288)


@pytest.mark.long
def test_verify_passes_on_a_mesh():
    found = k3train("verify", *SMALL, "--cpu-devices=4", "--config.mesh.expert=2", "--config.mesh.context=2")
    assert found["passed"] and len(found["checks"]) == 8 and len(found["routing_flips"]) == 5


@pytest.mark.long
def test_plan_compiles_for_cpu_devices():
    found = k3train("plan", *SMALL, "--devices=2", "--compile")
    assert found["compiled_bytes_per_device"] > found["bytes_by_kind"]["weights"] * 2
    # Each weight is gathered once, but for the few that two devices do not divide.
    assert found["choices"]["keep_weights"]
    assert found["collective_bytes"]["all_gather"] == pytest.approx(found["total_params"] * 4, rel=1e-3)


@pytest.mark.parametrize(
    ("field", "wrong", "failing"),
    [
        ("losses", np.array([5, 4.002]), "losses over 2 steps"),
        ("first_gradients", {"stack.a": np.array([[1e3], [1.0002]])}, "gradients at step 1, relative"),
        ("first_gradients", {"stack.a": np.array([[1e3], [np.nan]])}, "gradients at step 1, relative"),
        ("changes", {"stack.a": np.array([[1e3], [1.03]])}, "change of weights, relative"),
        ("biases", {"stack.a": np.array([[1e3], [1.003]])}, "router biases, in bins"),
    ],
)
def test_each_check_can_fail(field, wrong, failing):
    tensors = {"stack.a": np.array([[1e3], [1]])}
    want = Trajectory(
        np.array([5.0, 4.0]), tensors, tensors, tensors, 1000, [{"stack.moe.load": np.array([3, 5])}]
    )
    got = dataclasses.replace(want, reports=[{"stack.moe.load": np.array([5, 3])}], **{field: wrong})
    assert [check.name for check in compare(got, want) if not check.passed] == [failing]
    assert routing_flips(got, want) == [2]
