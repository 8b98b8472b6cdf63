"""Kernels for a CPU, in C or NumPy. The expert is plain NumPy, and the roofline one pass over the arrays."""

import json
import math
import pathlib
import random
import secrets
from typing import Any, NamedTuple

from k3train.agents.families.generating import Problem, generator
from k3train.agents.sandbox.base import Limits, SandboxUnavailable
from k3train.agents.tools import tool
from k3train.agents.world import Solution, Workspace

MAX_TURNS, SHAPE, TOLERANCE = 16, (512, 1024), 2e-5
FILES = "kernel.c", "kernel.py"
SIGNATURE = "void kernel(const float *x, const float *y, float *out, int rows, int columns)"
_HOW = (
    f"Write kernel.c with `{SIGNATURE}`, or else kernel.py with `def kernel(x, y, out)` in NumPy. It has one "
    "thread."
)
_BY_ROW = """\
#include <math.h>
{signature} {{
    for (int i = 0; i < rows; i++, x += columns, y += columns, out += columns) {{
        {body}
    }}
}}
"""
_EACH = "for (int j = 0; j < columns; j++) "
_SUM = "float s = 0;\n        #pragma omp simd reduction(+:s)\n        " + _EACH


class Operation(NamedTuple):
    """In words, in NumPy, and for one row in C and in Triton; with the constants a and b."""

    formula: str
    expression: str
    body: str
    triton: str


_SHIFTED = "np.pad(x, ((0, 0), ({n}, 0)))[:, :-{n}]".format
OPERATIONS = {
    1: [
        Operation(
            "the larger of {a} x[i][j] + y[i][j] and {b} y[i][j]",
            "np.maximum({a} * x + y, {b} * y)",
            _EACH + "{{ float u = {a}f * x[j] + y[j], v = {b}f * y[j]; out[j] = u > v ? u : v; }}",
            "tl.maximum({a} * u + v, {b} * v)",
        ),
        Operation(
            "(x[i][j] - y[i][j]) (x[i][j] + {a}) + {b}",
            "(x - y) * (x + {a}) + {b}",
            _EACH + "out[j] = (x[j] - y[j]) * (x[j] + {a}f) + {b}f;",
            "(u - v) * (u + {a}) + {b}",
        ),
    ],
    2: [
        Operation(
            "{b} x[i][j] y[i][j] / sqrt({a} + the mean of the squares in row i of x)",
            "{b} * x * y / np.sqrt({a} + (x * x).mean(1, keepdims=True))",
            _SUM
            + "s += x[j] * x[j];\n        s = {b}f / sqrtf({a}f + s / columns);\n        "
            + _EACH
            + "out[j] = s * x[j] * y[j];",
            "{b} * tl.rsqrt({a} + tl.sum(u * u) / u.shape[0]) * u * v",
        ),
        Operation(
            "{b} x[i][j] - {a} m y[i][j], where m is the mean over k of x[i][k] y[i][k]",
            "{b} * x - {a} * (x * y).mean(1, keepdims=True) * y",
            _SUM
            + "s += x[j] * y[j];\n        s *= {a}f / columns;\n        "
            + _EACH
            + "out[j] = {b}f * x[j] - s * y[j];",
            "{b} * u - {a} * tl.sum(u * v) / u.shape[0] * v",
        ),
    ],
    3: [
        Operation(
            "y[i][j] (x[i][j] + {a} x[i][j-1] - {b} x[i][j-2]) / (1 + the mean of |x| in row i), where x "
            "is 0 before a row",
            f"y * (x + {{a}} * {_SHIFTED(n=1)} - {{b}} * {_SHIFTED(n=2)}) / (1 + abs(x).mean(1, "
            "keepdims=True))",
            _SUM + "s += fabsf(x[j]);\n        s = 1 / (1 + s / columns);\n"
            "        out[0] = s * y[0] * x[0];\n        out[1] = s * y[1] * (x[1] + {a}f * x[0]);\n        "
            "for (int j = 2; j < columns; j++) out[j] = s * y[j] * (x[j] + {a}f * x[j - 1] - {b}f * x[j - "
            "2]);",
            "v * (u + {a} * tl.load(x + at - 1, j > 0, 0.0) - {b} * tl.load(x + at - 2, j > 1, 0.0))"
            " / (1 + tl.sum(tl.abs(u)) / u.shape[0])",
        )
    ],
}


def draw(rng: random.Random, level: int, shape: tuple[int, int] = SHAPE, how: str = _HOW) -> Problem:
    number, constants = rng.randrange(len(OPERATIONS[level])), {x: rng.randint(11, 199) / 100 for x in "ab"}
    prompt = (
        f"x, y and out are float32 arrays of {shape[0]} rows and {shape[1]} columns, by row. Set out[i][j] "
        f"to {OPERATIONS[level][number].formula.format(**constants)}.\n{how} Its error must stay within "
        f"{TOLERANCE} (1 + |out|), and then the quicker it is, the better."
    )
    return {"prompt": prompt, "operation": number, "constants": constants, "identity": prompt}


problems = generator(draw)


def speed_score(kernel: float, expert: float, roofline: float) -> float:
    """From seconds: 0.5 at the expert's, and from there by their logarithm to 1 at the roofline's."""
    if kernel >= expert:
        return 0.5 * expert / kernel
    # In case noise has brought the two together.
    return min(1, 0.5 + 0.5 * math.log(expert / kernel) / math.log(max(expert / roofline, 1.25)))


class Kernel(Workspace):
    limits = Limits(seconds=20)
    skills = {
        "fusion": "Making a kernel quick when memory is what it waits for.\nRead each input once, write the "
        "output once, and keep what lies between in registers. Let the compiler vectorise a sum with "
        "`#pragma omp simd reduction(+:s)`."
    }

    @property
    def operation(self) -> Operation:
        chosen = OPERATIONS[self.problem["level"]][self.problem["operation"]]
        return Operation(*(text.format(**self.problem["constants"]) for text in chosen))

    def measured(self) -> dict[str, Any]:
        """The seconds of the `kernel`, the `expert` and the `roofline`; or the `problem`."""
        if not (found := [(name, source) for name in FILES if (source := self.file(name)) is not None]):
            return {"problem": f"There is no {' or '.join(FILES)}."}
        job = {"mark": (mark := secrets.token_hex(16)), "shape": SHAPE, "tolerance": TOLERANCE}
        job |= {
            "expression": (expression := self.operation.expression),
            "kernel": (found[0][0], found[0][1].decode(errors="replace")),
            "expert": (
                "kernel.py",
                f"import numpy as np\ndef kernel(x, y, out):\n    out[...] = {expression}",
            ),
            "roofline": (
                "kernel.c",
                _BY_ROW.format(signature=SIGNATURE, body=_EACH + "out[j] = x[j] + y[j];"),
            ),
        }
        with self.fresh_sandbox() as bench:
            bench.write("bench.py", pathlib.Path(__file__).with_name("kernel_bench.py").read_bytes())
            bench.write("job.json", json.dumps(job).encode())
            output = bench.run("exec python3 -I bench.py").output
        if not (verdicts := [x.partition("\n")[0] for x in output.split(mark)[1:]]):
            raise SandboxUnavailable(
                f"kernels needs cc, and python3 with NumPy, in the sandbox: {output[-300:]}"
            )
        if len(verdicts) == 1:
            raise RuntimeError(f"the expert and the roofline could not be timed: {output[-300:]}")
        return json.loads(verdicts[2]) if len(verdicts) == 3 else {"problem": "It broke the bench."}

    @tool
    def bench(self) -> str:
        """Checks and times your kernel, as it will be at the end."""
        if "problem" in (found := self.measured()):
            return found["problem"]
        return "It is right. Milliseconds: " + ", ".join(f"{name} {1e3 * x:.3g}" for name, x in found.items())

    def score(self, answer: str) -> float:
        return 0.0 if "problem" in (found := self.measured()) else speed_score(**found)

    def solve(self) -> Solution:
        yield (
            "write_file",
            {"path": FILES[0], "text": _BY_ROW.format(signature=SIGNATURE, body=self.operation.body)},
        )
        yield "bench", {}
        return "kernel.c makes one pass over the arrays."
