"""`auto`, with a stand-in for an accelerator's kernel; and the table of `bench --kernels`."""

import functools
import itertools
import json
import math

import jax
import numpy as np
import pytest

from k3train.cli.main import main
from k3train.errors import InputError
from k3train.execution import kernels
from k3train.ops import auto, trials
from k3train.ops.backends import backend
from k3train.ops.grouped_matmul.trial import Experts
from k3train.ops.grouped_matmul.xla import looped_matmul
from k3train.trainer.program import Program
from tests.toys import config

pytest_plugins = ["tests.trainer.fixtures"]

TRIAL = Experts(rows=40, experts=3, tile=8, width=4, inner=6)


@pytest.fixture
def choose(use_kernel, monkeypatch):
    """As a new process would, between XLA and `kernel`, which is said to take `seconds` to XLA's 1."""

    def run(kernel, seconds=0.5, trial=TRIAL, xla_fits=True, **options):
        def timed(trial, impl, dtype, **how):
            if (impl, trial) == ("xla", TRIAL) and not xla_fits:
                raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: out of memory")
            outcome = trials.run_trial(trial, impl, dtype, 1, **how)
            return outcome._replace(seconds=1 if impl == "xla" else seconds)

        use_kernel(kernel)
        monkeypatch.setattr(auto, "run_trial", timed)
        return auto.choose.__wrapped__(trial, "float32", jax.devices()[0], **options)

    return run


def wrong_gradient(x, w, tiles):
    return looped_matmul(x, 1.01 * w - jax.lax.stop_gradient(0.01 * w), tiles)


def broken(*inputs):
    raise RuntimeError("out of shared memory")


@pytest.mark.parametrize(
    ("kernel", "seconds", "chosen", "reason"),
    [
        (looped_matmul, 0.5, "pallas_interpret", "takes 500.00 ms and xla 1000.00 ms"),
        (looped_matmul, 2, "xla", "takes 2000.00 ms"),
        (wrong_gradient, 0.5, "xla", "is WRONG: off by 1.0e-02"),
        (lambda *inputs: looped_matmul(*inputs).at[0, 0, 0].set(np.nan), 0.5, "xla", "is WRONG: off by inf"),
        (broken, 0.5, "xla", "could not be tried: RuntimeError: out of shared memory"),
    ],
)
def test_it_keeps_the_faster_correct_backend_and_says_why(choose, said, kernel, seconds, chosen, reason):
    assert choose(kernel, seconds) == chosen
    assert reason in said.text


def test_answers_are_cached_by_size_and_failures_are_not(choose, tmp_path):
    assert choose(broken) == "xla"
    assert choose(looped_matmul) == choose(broken) == "pallas_interpret"
    assert choose(broken, trial=Experts(48, 3, 8, 4, 6)) == "xla"
    [file] = tmp_path.rglob("*.json")
    file.write_text("{")
    assert choose(looped_matmul, seconds=2) == "xla"


@pytest.mark.parametrize(
    ("other", "chosen"),
    [
        ((0, 0.9, 1, 0), "pallas_interpret"),
        ((1, 0.5, 1, 0), "xla"),
        ((0, 3, 1, 0), "xla"),
        ((0, 0.5, 1, 1), "xla"),
        ((math.inf, math.inf, math.inf, 0), "xla"),
    ],
)
def test_the_worst_host_decides(choose, monkeypatch, other, chosen):
    monkeypatch.setattr(auto.multihost_utils, "process_allgather", lambda own: np.stack([own, other]))
    assert choose(looped_matmul, together=True) == chosen


@pytest.mark.parametrize(("kernel", "chosen"), [(looped_matmul, "pallas_interpret"), (wrong_gradient, "xla")])
def test_where_xla_has_no_room_they_are_compared_on_less(choose, kernel, chosen):
    assert choose(kernel, seconds=9, xla_fits=False) == chosen


@pytest.mark.parametrize(
    ("second", "other_host", "chosen"),
    [
        ((0, 0.2, 1), None, "triton:2"),
        ((0, 0.7, 1), None, "triton:3"),
        ((math.inf,) * 3, None, "triton:3"),
        ((1, 0.7, 1), None, "xla"),
        ((0, 0.2, 1), [0.5, 0.6, 0.55], "triton"),
    ],
)
def test_the_tiling_that_is_fastest_on_the_slowest_host_is_chosen_and_remembered(
    monkeypatch, tmp_path, second, other_host, chosen
):
    times = {"triton": (0, 0.5, 1), "triton:2": second, "triton:3": (0, 0.4, 1)}
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setitem(auto.FAST, "cpu", "triton")
    monkeypatch.setattr(auto, "why_not", lambda *_: None)
    monkeypatch.setattr(auto, "triton_fault", lambda *_: None)
    monkeypatch.setattr(auto, "_measure", lambda trial, impl, *_: auto.Figures(*times.pop(impl)))
    theirs = itertools.cycle(other_host or [0])
    monkeypatch.setattr(auto, "_of_all_hosts", lambda own: np.array([own, (0, next(theirs), 1, 0)]))
    for _ in range(2):  # The second time, there is nothing left to measure.
        assert auto.choose.__wrapped__(TRIAL, "float32", jax.devices()[0], bool(other_host)) == chosen


def test_related_kernels_are_tried_with_the_chosen_tiling(monkeypatch):
    tried = {}

    def verdict(trial, *_, only=None):
        return tried.setdefault(trial.op, only) or "triton:3"

    monkeypatch.setattr(kernels, "choose", verdict)
    cfg = config()
    assert kernels.for_loading(cfg.model, cfg.compute, cfg.mesh, None).experts == "triton:3"
    assert tried["experts_network"] == tried["kda_step"] == "triton:3"


def test_kernels_can_be_switched_off(choose, monkeypatch):
    monkeypatch.setenv("K3TRAIN_KERNELS", "off")
    assert choose(looped_matmul) == "xla"


def test_it_works_inside_a_trace(choose):
    assert jax.jit(lambda x: x + (choose(looped_matmul) != "xla"))(1) == 2


def test_trials_have_the_sizes_of_the_step(monkeypatch):
    """Each op gets arrays of the same shapes in the traced step as in its trial."""
    cfg = config(mesh__data=2, mesh__expert=2, mesh__context=2, train__microbatches=2, train__seq_len=96)
    tried, seen = [], {}

    def spy(backends, impl):
        def call(*inputs):
            first, *rest = jax.tree.leaves(inputs)
            op = backends["xla"].split(".")[2]
            # Beside the first: the values, the keys' ids, or the weights.
            seen[op] = [first.shape, rest[{"kda": 1, "attention": -2}.get(op, 0)].shape]
            return backend(backends, "xla")(*inputs)

        return call

    monkeypatch.setattr(kernels, "choose", lambda trial, *_: tried.append(trial) or "xla")
    program = Program(cfg, jax.devices()[:8])
    kernels.for_training(cfg, program.mesh)
    for module in ("kda", "attention", "grouped_matmul"):
        monkeypatch.setattr(f"k3train.ops.{module}.api.backend", spy)
    program.trace()
    in_step, seen = seen, {}
    for trial in tried[:3]:
        inputs = jax.eval_shape(functools.partial(trials.make_inputs, trial, "float32"))
        jax.eval_shape(functools.partial(trial.apply, spy(trial.backends, "xla")), *inputs)
    assert seen == in_step and len(seen) == 3 and tried[0].summary


@pytest.mark.parametrize(
    "wrong", [None, "kda_step", "kda_conv", "kda_norm", "restarts", "down", "experts_network"]
)
def test_every_call_of_an_op_must_be_right(monkeypatch, wrong):
    def verdict(trial, *_, only=None):
        kinds = {trial.op: True, "down": getattr(trial, "width", 0) == 64}
        kinds["restarts"] = trial.op == "kda" and not trial.summary
        return "xla" if kinds.get(wrong) else "triton"

    monkeypatch.setattr(kernels, "choose", verdict)
    cfg = config(mesh__context=2, model__moe_intermediate_size=64)
    compute = kernels.for_loading(cfg.model, cfg.compute, cfg.mesh, None)
    lost = {op for op in kernels.OPS if getattr(compute, op) == "xla"}
    assert lost == {None: set(), "down": {"experts"}, "experts_network": {"experts"}}.get(wrong, {"kda"})


def test_a_named_backend_that_cannot_run_is_refused(tmp_path, capsys):
    assert main(["train", "--config=smoke", f"--workdir={tmp_path}/run", "--config.compute.kda=pallas"]) == 2
    assert not (tmp_path / "run").exists()
    with pytest.raises(InputError, match="compute.experts: triton"):
        Program(
            config(compute__experts="triton", compute__dtype="bfloat16"), jax.devices()[:1]
        ).with_kernels()


@pytest.mark.long
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_tolerance_admits_the_real_kernels(dtype):
    cfg = config(mesh__context=2, model__kda_head_dim=128, model__kda_num_heads=1)
    for trial in kernels.trials_of(cfg.model, cfg.mesh, 1, 256).values():
        impls = ["pallas_interpret"] * ("pallas" in trial.backends) + ["triton"] * (dtype == "float32")
        for impl in impls if jax.default_backend() == "cpu" else [auto.FAST[jax.default_backend()]]:
            got, want = (trials.run_trial(trial, each, dtype, 1).results for each in (impl, "xla"))
            print(trial.op, impl, dtype, found := trials.worst_error(got, want))
            assert found < auto.TOLERANCE[dtype] / 2


@pytest.mark.long
def test_the_table_has_every_backend(capsys):
    assert main(["bench", "--kernels", "--config=smoke", "--json"]) == 0
    rows = {(row["op"], row["backend"]): row for row in json.loads(capsys.readouterr().out)["kernels"]}
    assert 0 < rows["kda", "reference"]["error"] < 1e-4
    for op in (
        "kda",
        "kda_step",
        "kda_conv",
        "kda_norm",
        "attention",
        "experts",
        "experts_network",
        "attn_res",
    ):
        assert rows[op, "xla"]["seconds"] > 0 and rows[op, "xla"]["roofline"] > 0
        assert "seconds" in rows[op, "triton"] or "GPU" in rows[op, "triton"]["skipped"]
    assert ("kda", "flash-linear-attention") in rows
