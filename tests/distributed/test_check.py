"""The check that a job makes of its cluster: known answers for its collectives, and each host's speed."""

import collections
import re
import sys

import jax
import pytest

from k3train.config.execution import MeshConfig
from k3train.core.mesh import build_mesh
from k3train.trainer.cluster import collectives, speeds
from k3train.trainer.cluster.check import check_cluster
from k3train.trainer.cluster.collectives import KINDS, Collective, Trials, used_by
from k3train.trainer.program import Program, equations
from tests.trainer.commands import assert_exit
from tests.trainer.runs import events, toy, toy_file

pytest_plugins = ["tests.trainer.fixtures"]

# The last device adds one to what it gives to every reduce-scatter. The step has that collective only
# in its backward pass, and would train on without noticing.
WITH_A_WRONG_COLLECTIVE = """
import sys
import jax
from k3train.cli.main import main

scatter = jax._src.lax.parallel.reduce_scatter_p
right = scatter.bind
is_last = lambda: jax.lax.axis_index(("data", "expert")) == 3
scatter.bind = lambda x, **params: right(x + is_last().astype(x.dtype), **params)
sys.exit(main())
"""
RING = ((0, 1), (1, 2), (2, 3), (3, 0))


def every_kind(axes, dtype, elements=3000):
    return {Collective(kind, axes, dtype, RING[:3] * (kind == "ppermute")): elements for kind in KINDS}


@pytest.fixture(scope="module")
def mesh():
    return build_mesh(MeshConfig(data=2, expert=4, context=2))


def test_numpys_answers_are_jaxs(mesh):
    crossed = every_kind(("context", "data"), "float32")
    crossed = {each: size for each, size in crossed.items() if each.kind != "ppermute"}
    assert Trials(every_kind(("expert",), "bfloat16") | crossed, mesh, {}).wrong_answers() == []


def test_sums_to_which_only_some_ranks_add(mesh, monkeypatch):
    """As on a large mesh, where a sum over all the ranks would not be exact."""
    collectives._table("bfloat16")
    monkeypatch.setattr(collectives, "_TERMS", 3)
    axes = "data", "expert", "context"
    sums = {Collective(kind, axes, "bfloat16"): 9000 for kind in ("psum", "reduce_scatter", "pmax")}
    assert Trials(sums, mesh, {}).wrong_answers() == []


def test_one_wrong_value_on_one_device_is_found_in_each_kind_and_direction(mesh):
    trials = Trials(every_kind(("expert",), "float32"), mesh, {})
    right = trials.compiled

    def spoil(x):
        values = jax.device_get(x).copy()
        values[-1, -1] += 1
        return jax.device_put(values, x.sharding)

    trials.compiled = lambda inputs: [spoil(x) for x in right(inputs)]
    found = [
        re.fullmatch(r"(\w+) of .*, (\w+): 1 of .* device 15", x).groups() for x in trials.wrong_answers()
    ]
    both = {(kind, direction) for kind in KINDS for direction in ("forward", "backward")}
    assert set(found) == both - {("pmax", "backward")}


@pytest.mark.long
def test_the_step_has_no_collective_that_goes_untried(corpus):
    changes = {
        "model": {"num_hidden_layers": 3},
        "mesh": {"stage": 2, "expert": 2, "context": 2},
        "train": {"batch_size": 8, "microbatches": 2},
        "qat": {"start_step": 0},
    }
    program = Program(toy(corpus, **changes))
    traced, mesh = program.trace(), program.mesh
    named = {
        each.primitive.name
        for each in equations(traced.jaxpr.jaxpr)
        if "axis_name" in each.params or "axis_index_groups" in each.params
    }
    used = used_by(traced, mesh)
    assert {each.kind for each in used} == named - {"axis_index"}
    assert Trials(used, mesh, program.compiler_options()).wrong_answers() == []


@pytest.mark.parametrize("devices", [1, 4])
def test_one_process_on_cpu_has_nothing_to_check(corpus, devices, monkeypatch):
    monkeypatch.setattr(Program, "trace", lambda self: pytest.fail("traced"))
    check_cluster(Program(toy(corpus, cluster={"check": True}), jax.devices()[:devices]), None)


@pytest.mark.parametrize("count", [3, 4, 5, 8])
@pytest.mark.parametrize("processes", [1, 4])
def test_only_the_host_with_a_slow_link_is_named(count, processes):
    places = [(f"node{device // 4}", device * processes // 4) for device in range(4 * count)]
    for slow in range(count):
        best = collections.defaultdict(float)
        for pairs in speeds.pairings(places):
            for a, b in pairs:
                speed = 5e9 if f"node{slow}" in (places[a][0], places[b][0]) else 50e9
                best[places[a]] = max(best[places[a]], speed)
        lines = speeds.judge({at: speeds.Speed(host, 7e14, x) for (host, at), x in best.items()})[1]
        process = slow * processes
        assert lines == [f"node{slow} (process {process}) is slow: links at 5.00 GB/s, 10% of the median."]
    for pairs in speeds.pairings(places):
        assert len(dict(pairs)) == len(pairs) and all(places[a][0] != places[b][0] for a, b in pairs)


def test_the_slower_of_two_hosts_is_named_for_its_matmuls():
    median, slow = speeds.judge({0: speeds.Speed("a", 7e14, 5e10), 1: speeds.Speed("b", 3.5e14, 4e10)})
    assert median == "matmuls at 700,000 GFLOP/s and links at 50.00 GB/s"
    assert slow == ["b (process 1) is slow: matmuls at 350,000 GFLOP/s, 50% of the median."]


def test_a_wrong_collective_stops_two_processes_before_step_1(corpus, commands, tmp_path):
    config = toy_file(tmp_path / "toy.yaml", corpus, mesh={"expert": 2}, cluster={"check": True})
    words = ["-c", WITH_A_WRONG_COLLECTIVE, "train", "--config", config, "--workdir", tmp_path / "run"]
    flags = commands.group(2)
    both = [commands.start(sys.executable, *words, *flags, f"--process-id={i}") for i in range(2)]
    assert_exit(both, 2)  # Which no launcher restarts.
    for process in both:
        assert "wrong answers on localhost" in process.output and "Traceback" not in process.output
        assert "all_gather of float32 over data, backward" in process.output
        assert "all_gather of float32 over data, forward" not in process.output
    assert not (tmp_path / "run/metrics.jsonl").exists()


@pytest.mark.long
def test_a_sound_cluster_passes_and_trains(corpus, commands, tmp_path):
    changes = {"mesh": {"expert": 2}, "cluster": {"check": True}, "train": {"steps": 2}}
    both = commands.train(toy_file(tmp_path / "toy.yaml", corpus, **changes), tmp_path / "run", processes=2)
    assert_exit(both, 0)
    print(both[0].output)
    assert both[0].output.count("Checked the cluster") == 1
    assert "on 4 CPU devices in 2 processes, as the mesh data 2 x expert 2" in both[0].output
    assert events(tmp_path / "run") == [("start", 0), ("finish", 2)]
