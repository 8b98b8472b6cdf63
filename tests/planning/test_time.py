"""`plan`'s formulas, against counts of the real traced step."""

import dataclasses
import json
import shlex
import types

import jax
import pytest

from k3train.checks.costs import bytes_by_link, flops_by_precision
from k3train.cli.main import main
from k3train.config.files import load_config
from k3train.core.hardware import CPU, HARDWARE
from k3train.core.mesh import device_count
from k3train.planning import choices
from k3train.planning.choices import choose
from k3train.planning.plan import plan_as_given, suggest
from k3train.planning.work import estimate_work
from k3train.trainer.program import Program
from tests.distributed.test_meshes import case
from tests.planning.test_plan import plan
from tests.toys import config

K3 = "--config=k3", "--hardware=h100", "--devices=2048"


def traced(**overrides):
    sizes = {"train__batch_size": 64, "compute__remat": "auto", "compute__scan_layers": True}
    cfg = config("bench", **sizes | {"compute__dtype": "bfloat16", "mesh__domain": 2} | overrides)
    program = Program(cfg, jax.devices()[: device_count(cfg.mesh)])
    return program.chosen, program.trace().jaxpr


STREAM = {"keep_weights": False, "train__microbatches": 2}


@pytest.mark.parametrize(
    "overrides",
    [
        case(data=2, expert=4, compute__offload_activations=True, **STREAM),
        case(long=True, data=4),
        case(long=True, replica=4, gradient_dtype="float32"),
        case(long=True, data=4, in_flight=1, compute__remat="full", **STREAM),
        case(long=True, data=4, compute__remat="none", **STREAM),
        case(long=True, context=4, model__mtp_layers=1, **STREAM),
        case(long=True, stage=2, data=4, interleave=2, keep_weights=False, train__microbatches=4),
        case(long=True, stage=4, data=2, keep_weights=True, train__microbatches=4),
    ],
)
def test_bytes_by_link_are_those_of_the_traced_step(overrides):
    chosen, jaxpr = traced(**overrides)
    counted, estimated = bytes_by_link(jaxpr, chosen.mesh), estimate_work(chosen, "cpu").total
    assert counted["far"] and all(
        estimated[link] == pytest.approx(counted[link], rel=0.1) for link in counted
    )


@pytest.mark.parametrize("keep", [pytest.param(True, marks=pytest.mark.long), False])
def test_weights_travel_as_much_for_sixteen_microbatches_as_for_one(keep):
    steps = (traced(mesh__data=4, mesh__keep_weights=keep, train__microbatches=count) for count in (1, 16))
    one, many = (bytes_by_link(jaxpr, chosen.mesh) for chosen, jaxpr in steps)
    assert many == pytest.approx(one, rel=0.01)


@pytest.mark.long
def test_k3s_step_repeats_under_a_third_of_its_arithmetic(capsys):
    """One rank's share: 28 experts, and the pairs of 16,384 tokens."""
    sizes = {"model__num_experts": 56, "mesh__expert": 2, "mesh__domain": 1, "train__batch_size": 4}
    cfg = config(
        "k3", **sizes, compute__dtype="bfloat16", compute__remat="selective", optimizer__name="adamw"
    )
    program = Program(cfg, jax.devices()[:2])
    flops, work = flops_by_precision(program.trace().jaxpr), estimate_work(program.chosen, "cpu").kernels
    assert flops.total() / 16384 / plan(capsys, *K3)["flops_per_token"] < 1.32
    assert flops.total() == pytest.approx(work.total() - work["memory"], rel=0.05)
    assert flops["bfloat16"] > 0.98 * flops.total()


def test_k3s_time_and_cost(capsys):
    found = plan(capsys, *K3, "--price=2")
    assert found["mesh"]["data"] == 64 and found["choices"]["dispatch"] == "gather"
    assert found["cross_host_bytes_per_token"] < 50e6 and found["bytes_per_device"] < 68 * 2**30
    assert found["step_seconds"] == pytest.approx(sum(found["seconds_by_cause"].values()))
    assert found["tokens_per_second"] * found["step_seconds"] == pytest.approx(4096 * 8192)
    assert found["mfu"] == pytest.approx(
        found["tokens_per_second"] * found["flops_per_token"] / 2048 / 989e12
    )
    assert found["days"] == pytest.approx(250_000 * found["step_seconds"] / 86400)
    assert found["cost"] == pytest.approx(found["days"] * 24 * 2048 * 2)


@pytest.mark.parametrize("rate", [5e9, 12.5e9, 50e9])
def test_no_step_is_faster_than_its_links(rate):
    chosen, rates = (
        plan_as_given(config("k3"), 2048, HARDWARE["h100"]),
        HARDWARE["h100"].rates | {"far": rate},
    )
    sent = estimate_work(chosen.config, "gpu").total
    assert chosen.seconds(rates) >= sent["far"] / rate + sent["near"] / rates["near"]


def test_choices_respect_the_hosts_memory_and_take_the_faster_dispatch():
    gb200, large = HARDWARE["gb200"], config("k3", train__batch_size=16384, train__microbatches=4)
    chosen = plan_as_given(large, 2048, gb200)
    assert 0 < chosen.host_bytes <= gb200.host_bytes and chosen.config.mesh.in_flight < 4
    exact = plan_as_given(load_config(large, {"mesh.dispatch": "moonep"}), 2048, gb200)
    assert chosen.config.mesh.dispatch == "gather" and chosen.seconds(gb200.rates) < exact.seconds(
        gb200.rates
    )


@pytest.mark.parametrize(("pool", "assumed"), [(59.4, 59), (75.9, 76)])
def test_choices_follow_a_pool_that_the_user_made_smaller(monkeypatch, pool, assumed):
    gpu = types.SimpleNamespace(platform="gpu", device_kind="NVIDIA H100 80GB HBM3")
    gpu.memory_stats = lambda: {"bytes_limit": int(pool * 2**30)}
    monkeypatch.setattr(jax, "local_devices", lambda: [gpu])
    monkeypatch.setattr(choices, "domain_of", len)
    assert choices.described([gpu]).memory_bytes == assumed * 2**30


def test_the_flags_suggested_for_a_stage_change_that_stage_alone(capsys):
    asked = "--config=curriculum", "--hardware=h100", "--devices=2", "--config.mesh.context=2"
    flags = shlex.split((before := plan(capsys, *asked, "--stage=2"))["suggested"])
    after, first = (plan(capsys, *asked, *flags, f"--stage={number}") for number in (2, 1))
    assert after["step_seconds"] == pytest.approx(before["suggested_step_seconds"])
    assert after["mesh"] != before["mesh"] == first["mesh"]


def test_a_curriculums_days_are_those_of_its_stages(capsys):
    stages = [plan(capsys, "--config=curriculum", f"--stage={number}") for number in range(1, 5)]
    assert stages[0]["days_of_all_stages"] == pytest.approx(sum(each["days"] for each in stages))
    assert stages[0]["cost"] is None


def accepted(path, device="NVIDIA H100 80GB HBM3", **rates):
    part = {"passed": True, "machine": {"platform": "gpu", "device": device}, "figures": rates}
    path.write_text(
        json.dumps({"format": "k3train-acceptance", "format_version": 1, "parts": {"rates": part}})
    )
    return f"--rates={path}"


def test_measured_rates_replace_assumed_ones(capsys, tmp_path):
    one = "--config=one_gpu", "--hardware=h100"
    before = plan(capsys, *one)
    after = plan(capsys, *one, accepted(tmp_path / "a.json", matmul=325e12, memory=1), "--rate=memory=2.8e12")
    assert after["seconds_by_cause"] == pytest.approx(
        before["seconds_by_cause"] | {"matmul": 2 * before["seconds_by_cause"]["matmul"]}
    )
    assert set(before["assumed_rates"]) - set(after["assumed_rates"]) == {"matmul", "memory"}
    assert main(["plan", *one, "--rate=far=1e9"]) == 0
    shown = capsys.readouterr().out
    assert "estimated" in shown and "Assumed FLOPs or bytes a second: matmul 6.5e+14" in shown


def test_rates_that_cannot_be_right_are_refused(capsys, tmp_path):
    (tmp_path / "text").write_text("[")
    for flag, words in [
        (accepted(tmp_path / "a", "NVIDIA B200", matmul=1e15), "measured on NVIDIA B200"),
        (accepted(tmp_path / "b", matmul=None), "must be a positive number"),
        (accepted(tmp_path / "c"), "accept.sh rates"),
        (f"--rates={tmp_path / 'text'}", "holds no measured rates"),
        (f"--rates={tmp_path / 'missing'}", "No such file"),
        ("--rate=infiniband=1", "the rates are matmul"),
        ("--rate=matmul=1e-320", "at least 1"),
        ("--rate=grouped=2e15", "above the hardware's peak"),
        ("--rate=far=0", "must be a positive number"),
    ]:
        assert main(["plan", "--config=one_gpu", "--hardware=h100", flag]) == 2
        assert words in capsys.readouterr().err


def test_weights_are_kept_only_if_they_fit_and_then_activations_give_way():
    cfg = config("bench", mesh__data=4, train__batch_size=256, train__microbatches=16, compute__remat="auto")
    seen = []
    for mebibytes in (4096, 1024, 600, 300, 1):
        chosen = choose(cfg, dataclasses.replace(CPU, memory_bytes=mebibytes * 2**20))
        seen.append((chosen.mesh.keep_weights, chosen.mesh.in_flight))
    assert seen[0] == (True, None) and seen[-1] == (False, 1)


def test_the_search_offloads_when_it_must_and_is_no_slower_than_the_presets():
    h100 = HARDWARE["h100"]
    best = suggest(config("k3", compute__offload_activations=False, mesh__expert=1), h100, 2048)
    assert best.has_room and best.config.compute.offload_activations and best.config.mesh.expert > 8
    assert best.seconds(h100.rates) <= plan_as_given(config("k3"), 2048, h100).seconds(h100.rates)
