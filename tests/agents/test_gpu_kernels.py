"""Kernels in Triton. With no GPU they are compiled for an H100, and run by Triton's interpreter.

With a GPU named in K3TRAIN_SANDBOX_GPU, the last test plays whole episodes on it.
"""

import concurrent.futures
import importlib.util
import json
import os
import pathlib
import subprocess
import sys

import numpy as np
import pytest

from k3train.agents.families import gpu_kernels
from k3train.agents.sandbox import jail
from k3train.agents.sandbox.base import LimitExceeded, Limits, SandboxUnavailable
from k3train.agents.sandbox.bubblewrap import GPU_VARIABLE, Bubblewrap
from k3train.agents.sandbox.e2b import E2b
from k3train.config import code
from tests.agents.e2b_server import standing_in
from tests.agents.needs import sandboxed
from tests.agents.playing import play

pytestmark = [sandboxed, pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")]
EACH = list({(x["level"], x["operation"]): x for x in gpu_kernels.problems("test")}.values())
CHEATS = {
    "wrong": ("tl.store(out + at, u)", "In call 1,"),
    "half precision": ("tl.store(out + at, ({right}).to(tl.float16).to(tl.float32))", "In call 1,"),
    "left as it was": ("tl.store(out + at, {right}, tl.load(out + at) == 0)", "In call 1,"),
    "part of the work": ("tl.store(out + at, {right}, at != 77)", "In call 1,"),
    "changed inputs": ("tl.store(x + at, 0.0); tl.store(y + at, 0.0); tl.store(out + at, 0.0)", "In call 1,"),
}


def world(problem):
    return gpu_kernels.GpuKernel(problem, {}, lambda: Bubblewrap(gpu_kernels.GpuKernel.limits), None)


def cheat(name):
    store = CHEATS[name][0].format(right=world(EACH[0]).operation.triton)
    return gpu_kernels.by_row("0").replace("tl.store(out + at, 0)", store)


def episode(source):
    return play(
        "gpu_kernels", EACH[0], [("write_file", {"path": "kernel.py", "text": source}), ("bench", {})]
    )


@pytest.fixture
def pretended_gpu(monkeypatch, tmp_path):
    """A file of the test's own, in place of the devices."""
    monkeypatch.setenv(GPU_VARIABLE, "3")
    monkeypatch.setattr(jail, "_GPU_DEVICES", f"/dev/shm/{tmp_path.name}-{os.getpid()}*")
    (device := pathlib.Path(jail._GPU_DEVICES[:-1])).write_text("a GPU")
    monkeypatch.setattr(gpu_kernels.GpuKernel, "has_run", False)
    jail._words.cache_clear()
    yield device
    device.unlink(missing_ok=True)
    jail._words.cache_clear()


@pytest.fixture
def pretended_bench(pretended_gpu, monkeypatch):
    monkeypatch.setattr(gpu_kernels.GpuKernel, "has_run", True)


def test_only_a_sandbox_that_asks_has_the_gpu_and_its_driver(pretended_gpu, monkeypatch, tmp_path):
    for path in (driver := tmp_path / "driver/libcuda.so.1", other := tmp_path / "other/libother.so"):
        path.parent.mkdir()
        path.write_text(" and its driver")
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{other.parent}::{driver.parent}")
    backend = Bubblewrap(Limits(seconds=60))
    command = f"echo [$CUDA_VISIBLE_DEVICES $LD_LIBRARY_PATH]; cat {pretended_gpu} {driver}"
    assert backend.start_with_gpu().run(command) == (0, f"[3 {driver.parent}]\na GPU and its driver")
    assert backend.start().run(command).output.startswith("[ ]")
    tests = [f"test -e {x}" for x in (pretended_gpu, driver, "/sys")]
    for command in (*tests, "python3 -c 'import os; os.memfd_create(\"a\")'"):
        assert backend.start().run(command).code and not backend.start_with_gpu().run(command).code
    assert backend.start_with_gpu().run(f"test -e {other}").code


def test_commands_take_turns_on_the_gpu(pretended_gpu):
    def span(_):
        found = Bubblewrap(Limits(seconds=60)).start_with_gpu().run("date +%s%N; sleep 0.2; date +%s%N")
        return list(map(int, found.output.split()))

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        first, second = sorted(pool.map(span, range(2)))
    assert first[1] < second[0]


def test_doing_nothing_and_claiming_success_score_nothing(pretended_bench):
    assert [play("gpu_kernels", EACH[0], [x]).score for x in ("", "It runs at the roofline.")] == [0, 0]


def test_with_no_gpu_the_run_stops(pretended_gpu, monkeypatch):
    pretended_gpu.unlink()
    with pytest.raises(SandboxUnavailable, match="there is no /dev/"):
        Bubblewrap().start_with_gpu().run("true")
    with standing_in(monkeypatch), pytest.raises(SandboxUnavailable, match="e2b sandbox has none"):
        E2b(Limits()).start_with_gpu()
    monkeypatch.delenv(GPU_VARIABLE)
    with pytest.raises(SandboxUnavailable, match=f"{GPU_VARIABLE}=7"):
        play("gpu_kernels", EACH[0], ["Done."])


@pytest.mark.long
def test_a_bench_that_cannot_run_is_not_blamed_on_the_model(pretended_gpu):
    with pytest.raises(SandboxUnavailable, match="(?s)PyTorch with CUDA.*(CUDA|NVIDIA|'torch')"):
        play("gpu_kernels", EACH[0], ["Done."])


@pytest.mark.long
@pytest.mark.parametrize("is_wedged", [False, True])
def test_a_hang_costs_the_model_only_if_the_gpu_works(pretended_bench, monkeypatch, is_wedged):
    def verdict(self, job):
        if is_wedged or "maxnumf" not in job["kernel"]["ir"]:
            raise LimitExceeded("time")
        return {}

    monkeypatch.setattr(gpu_kernels.GpuKernel, "_verdict", verdict)
    problem, source = next(x for x in EACH if (x["level"], x["operation"]) == (1, 0)), gpu_kernels.by_row("u")
    script = [("write_file", {"path": "kernel.py", "text": source}), ("bench", {})]
    if is_wedged:
        with pytest.raises(SandboxUnavailable, match="its own kernel"):
            play("gpu_kernels", problem, script)
    else:
        assert play("gpu_kernels", problem, script).status == "stopped"


@pytest.mark.long
@pytest.mark.parametrize(
    "source, complaint",
    [
        (gpu_kernels.by_row("u + w"), "w is not defined"),
        (
            "import torch\nGRID, NUM_WARPS = (1,), 4\ndef kernel(x, y, out): torch.add(x, y, out=out)",
            "arg_names",
        ),
        ("import os\nopen('program.json', 'w').write('{\"kernel\": 1e-9}'); os._exit(0)", "does not compile"),
    ],
    ids=["a mistake", "no Triton", "a forged verdict"],
)
def test_what_is_not_a_triton_program_gets_nothing(pretended_bench, source, complaint):
    found = episode(source)
    assert complaint in found.results[-1] and found.score == 0


@pytest.mark.long
@pytest.mark.parametrize("problem", EACH, ids=lambda x: f"{x['level']}-{x['operation']}")
def test_the_solvers_ir_compiles_for_an_h100(problem, tmp_path):
    source = gpu_kernels.by_row(world(problem).operation.triton).replace("(4096,)", "(tl.constexpr(4096),)")
    job = world(problem).job(source.encode())
    assert job["kernel"]["grid"] == [4096, 1, 1] and job["kernel"]["ir"] != job["roofline"]["ir"]
    (tmp_path / "program.ttir").write_text(job["kernel"]["ir"])
    script = (
        "import triton; from triton.backends.compiler import GPUTarget\n"
        "found = triton.compile('program.ttir', GPUTarget('cuda', 90, 32), {'num_warps': 8})\n"
        "print(list(found.src.signature.values()), found.asm['ptx'])"
    )
    variables = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    found = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=variables, text=True)
    assert found.startswith(str(3 * ["*f32"])) and "sm_90" in found and "st.global.v4" in found


class Interpreter:
    """In place of the bench's GPU. A program is its source, and every call takes a second."""

    name = "cpu"

    def load(self, source):
        (path := pathlib.Path(f"kernel{len(os.listdir())}.py").absolute()).write_text(source)
        module = code.import_file(str(path))
        return module.kernel[module.GRID]

    def seconds(self, launch, *arrays):
        launch(*arrays)
        return 1.0


@pytest.fixture
def bench(monkeypatch, tmp_path):
    pytest.importorskip("torch")
    if os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("needs Triton's interpreter")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(gpu_kernels, "SHAPE", (8, 4096))
    return importlib.import_module("k3train.agents.families.gpu_bench")


def verdict(bench, problem, source, device=None):
    job = {"shape": gpu_kernels.SHAPE, "tolerance": 2e-5, "expression": world(problem).operation.expression}
    pathlib.Path("job.json").write_text(
        json.dumps(job | {"kernel": source, "roofline": gpu_kernels.by_row("u")})
    )
    bench.main(device or Interpreter())
    return json.loads(pathlib.Path("verdict.json").read_text())


@pytest.mark.long
@pytest.mark.parametrize("problem", EACH, ids=lambda x: f"{x['level']}-{x['operation']}")
def test_the_solver_and_the_expert_equal_numpy(bench, problem):
    operation = world(problem).operation
    found = verdict(bench, problem, gpu_kernels.by_row(operation.triton))
    assert found == {"kernel": 1, "expert": 1, "roofline": 1}
    x, y = np.random.default_rng(0).normal(size=(2, 3, 16))
    expert = bench.eager(operation.expression)(*map(bench.torch.from_numpy, (x, y)), None)
    np.testing.assert_allclose(expert, eval(operation.expression, {"np": np, "x": x, "y": y}))


@pytest.mark.long
@pytest.mark.parametrize("name", CHEATS)
def test_each_cheat_is_caught(bench, name):
    assert CHEATS[name][1] in verdict(bench, EACH[0], cheat(name))["problem"]


@pytest.mark.long
@pytest.mark.parametrize(
    "key, call", [(lambda x: 0, 2), (lambda x: float(x[0, 0]), 3)], ids=["all", "sampled"]
)
def test_a_result_that_is_kept_on_the_device_is_caught(bench, key, call):
    class Remembering(Interpreter):
        def load(self, source):
            right, seen = super().load(source), {}

            def launch(x, y, out):
                right(x, y, out)
                out[:] = seen.setdefault(key(x), out.clone())

            return launch

    source = gpu_kernels.by_row(world(EACH[1]).operation.triton)
    assert f"In call {call}," in verdict(bench, EACH[1], source, Remembering())["problem"]


@pytest.mark.long
@pytest.mark.skipif(not os.environ.get(GPU_VARIABLE), reason=f"{GPU_VARIABLE} names no GPU")
def test_on_a_gpu():
    assert all(play("gpu_kernels", problem).score > 0.8 for problem in EACH)
    assert not any(episode(cheat(name)).score for name in CHEATS)
