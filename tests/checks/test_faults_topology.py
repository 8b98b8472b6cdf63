"""Compiles for GPUs that are not here, which needs the `cuda` extra."""

import importlib.util
import re

import pytest

from k3train.checks import compile as absent
from k3train.checks.hlo import collectives
from tests.trainer.runs import toy

needs_cuda = pytest.mark.skipif(
    not any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13)),
    reason="needs the cuda extra",
)


@pytest.fixture
def config():
    sizes = {"num_experts": 16, "routed_expert_hidden_size": 24}
    compute = dict.fromkeys(("kda", "attention", "experts"), "xla")
    mesh = {"expert": 16, "dispatch": "moonep"}
    return toy("unread.txt", model=sizes, mesh=mesh, train={"batch_size": 16}, compute=compute)


def test_gpus_are_described_as_hosts_of_eight_with_an_nvlink_domain_each(config, monkeypatch):
    def describe(*args, topology, **others):
        raise LookupError(topology)

    monkeypatch.setattr(absent.importlib.util, "find_spec", lambda name: True)
    monkeypatch.setattr(absent.topologies, "get_topology_desc", describe)
    with pytest.raises(LookupError, match=r"^256x1x8$"):
        absent.compile_step(config, "h100", 2048)


@needs_cuda
@pytest.mark.long
def test_the_ragged_exchange_between_hosts_is_not_made_dense(config, monkeypatch):
    describe = absent.topologies.get_topology_desc
    monkeypatch.setattr(
        absent.topologies, "get_topology_desc", lambda *x, **y: describe(*x, **y | {"topology": "2x1x8"})
    )
    text = absent.compile_step(config, "h100", 16).text
    exchanges = [line for line in text.splitlines() if re.search(r" ragged-all-to-all\(", line)]
    everyone = "{{" + ",".join(map(str, range(16))) + "}}"
    assert exchanges and all(f"replica_groups={everyone}" in line for line in exchanges), exchanges[0]
    assert any(each.opcode == "ragged-all-to-all" for each in collectives(text))


@needs_cuda
@pytest.mark.long
def test_the_clusters_check_compiles_for_gpus_with_the_steps_flags(config):
    from k3train.trainer.cluster.collectives import Trials, used_by
    from k3train.trainer.program import Program

    program = Program(config, absent.gpus("h100", 16))
    options = program.compiler_options(8)
    assert options["xla_gpu_enable_latency_hiding_scheduler"] is False
    trials = Trials(
        used_by(program.trace(), program.mesh), program.mesh, options | {"xla_gpu_autotune_level": 0}
    )
    kinds = {each.opcode for each in collectives(trials.compiled.as_text())}
    assert kinds >= {"all-gather", "all-reduce", "all-to-all", "ragged-all-to-all", "reduce-scatter"}
