"""The same operations for a GPU, in Triton. The expert is eager PyTorch, and the roofline one pass."""

import functools
import json
import pathlib
from typing import Any, ClassVar

from k3train.agents.families import kernels
from k3train.agents.families.generating import generator
from k3train.agents.sandbox.base import LimitExceeded, Limits, Sandbox, SandboxUnavailable
from k3train.agents.tools import ToolError
from k3train.agents.world import Solution

SHAPE, FILE = (4096, 4096), "kernel.py"
_HOW = (
    f"Write {FILE} with `@triton.jit def kernel(x, y, out)`, which is given three pointers; GRID, a tuple of "
    "up to three numbers; and NUM_WARPS. A call is one launch on a GPU, with none of your Python. It "
    "must compile for sm_80, and your shell has no GPU."
)
_BY_ROW = """\
import triton
import triton.language as tl

GRID, NUM_WARPS = ({rows},), 8


@triton.jit
def kernel(x, y, out):
    j = tl.arange(0, {columns})
    at = tl.program_id(0) * {columns} + j
    u, v = tl.load(x + at), tl.load(y + at)
    tl.store(out + at, {value})
"""
# The IR that is made for sm_80 also compiles for later GPUs. Its pointers are aligned to 16 bytes.
_LOWER = """\
import json, operator, pathlib, sys, triton
from triton.backends.compiler import GPUTarget
sys.path.insert(0, ".")
from kernel import GRID, NUM_WARPS, kernel
GRID, NUM_WARPS = list(map(operator.index, GRID)), operator.index(NUM_WARPS)
aligned = {(at,): [["tt.divisibility", 16]] for at in range(3)}
source = triton.compiler.ASTSource(kernel, dict.fromkeys(kernel.arg_names, "*fp32"), attrs=aligned)
found = triton.compile(source, GPUTarget("cuda", 80, 32), {"num_warps": NUM_WARPS})
program = {"ir": found.asm["ttir"], "grid": [*GRID, 1, 1][: max(3, len(GRID))], "warps": NUM_WARPS}
pathlib.Path("program.json").write_text(json.dumps(program))
"""

problems = generator(functools.partial(kernels.draw, shape=SHAPE, how=_HOW))


def by_row(value: str) -> str:
    """A kernel that stores `value`, which is in terms of u and v: a row of x and of y."""
    return _BY_ROW.format(rows=SHAPE[0], columns=SHAPE[1], value=value)


def _lowered(box: Sandbox, source: bytes) -> dict[str, Any]:
    """The source can forge the result, which is still only a program for the GPU."""
    box.write(FILE, source)
    box.write("lower.py", _LOWER.encode())
    output = box.run("rm -f program.json; exec python3 -IB lower.py").output
    try:
        program = json.loads(box.read("program.json"))
        return {name: program[name] for name in ("ir", "grid", "warps")}
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        raise ToolError(f"It does not compile:\n{output[-1500:]}") from None


class GpuKernel(kernels.Kernel):
    limits = Limits(seconds=120, memory=2**33, processes=128, disk=2**28)
    skills = {
        "fusion": "Making a kernel quick when memory is what it waits for.\nRead each input once and write "
        "the output once. One program for each row can hold the row in registers, and sum it with `tl.sum`."
    }
    has_run: ClassVar[bool] = False
    """Whether this process has seen the bench work."""

    def setup(self) -> None:
        if not GpuKernel.has_run:
            self.fresh_sandbox(gpu=True).close()
            self._check_machine()
            GpuKernel.has_run = True

    def _check_machine(self) -> None:
        """Stops the run unless the solver's kernel passes."""
        try:
            problem = self._verdict(self.job(by_row(self.operation.triton).encode())).get("problem")
        except (ToolError, LimitExceeded) as error:
            problem = str(error)
        if problem:
            raise SandboxUnavailable(f"gpu_kernels cannot run its own kernel on this machine: {problem}")

    def job(self, source: bytes) -> dict[str, Any]:
        """For the bench. The model's Python runs only here, where there is no GPU."""
        job: dict[str, Any] = {"shape": SHAPE, "tolerance": kernels.TOLERANCE}
        with self.fresh_sandbox() as box:
            try:
                job["roofline"] = _lowered(box, by_row("u + v").encode())
            except (ToolError, LimitExceeded) as error:
                raise SandboxUnavailable(
                    f"gpu_kernels cannot run Triton in the sandbox: {str(error)[-300:]}"
                ) from None
            return job | {"kernel": _lowered(box, source), "expression": self.operation.expression}

    def measured(self) -> dict[str, Any]:
        if (source := self.file(FILE)) is None:
            return {"problem": f"There is no {FILE}."}
        try:
            job = self.job(source)
        except ToolError as error:
            return {"problem": str(error)}
        try:
            return self._verdict(job)
        except LimitExceeded:
            self._check_machine()  # A GPU that hangs is not the model's fault.
            raise

    def _verdict(self, job: dict[str, Any]) -> dict[str, Any]:
        with self.fresh_sandbox(gpu=True) as bench:
            bench.write("bench.py", pathlib.Path(__file__).with_name("gpu_bench.py").read_bytes())
            bench.write("job.json", json.dumps(job).encode())
            output = bench.run("exec python3 -I bench.py").output
            try:
                return json.loads(bench.read("verdict.json"))
            except FileNotFoundError:
                raise SandboxUnavailable(
                    "gpu_kernels needs gcc, Python's headers, PyTorch with CUDA, and 3 GiB free on the GPU: "
                    + output[-300:]
                ) from None

    def solve(self) -> Solution:
        yield "write_file", {"path": FILE, "text": by_row(self.operation.triton)}
        yield "bench", {}
        return f"{FILE} makes one pass over the arrays."
