"""Checks and times a Triton program. It is copied into a sandbox that has a GPU, and run there.

The program comes as Triton's IR, so none of the model's Python is here to replay a graph, use another stream
or move the clock. Every call has new inputs, and its output is checked on the host.
"""

import json
import pathlib
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

Launch = Callable[..., object]
"""From x, y and out."""
TRIALS, _SCRATCH_BYTES = 6, 2**30
# What the operations use of NumPy, so that each is PyTorch too.
_NUMPY = types.SimpleNamespace(
    maximum=torch.maximum, sqrt=torch.sqrt, pad=lambda x, widths: torch.nn.functional.pad(x, widths[1])
)


class Gpu:
    name = "cuda"

    def __init__(self) -> None:
        self._scratch = torch.empty(_SCRATCH_BYTES, dtype=torch.uint8, device=self.name)

    def load(self, program: dict[str, Any]) -> Launch:
        import triton

        pathlib.Path("program.ttir").write_text(program["ir"])
        return triton.compile("program.ttir", options={"num_warps": program["warps"]})[tuple(program["grid"])]

    def seconds(self, launch: Launch, *arrays: torch.Tensor) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._scratch.zero_()  # It clears the cache, and keeps the GPU busy while the rest is queued.
        start.record()
        launch(*arrays)
        end.record()
        torch.cuda.synchronize()
        return start.elapsed_time(end) / 1e3


def eager(expression: str) -> Launch:
    code = compile(expression, "expert", "eval")
    return lambda x, y, out: eval(code, {"np": _NUMPY, "x": x, "y": y})


def checked(job: dict[str, Any], device: Gpu) -> float:
    """Seconds of its quickest call on wholly new inputs. Between those, only a few numbers change."""
    rng, launch, times = np.random.default_rng(), device.load(job["kernel"]), []
    arrays = torch.empty(3, *job["shape"], device=device.name)
    for trial in range(TRIALS):
        if is_new := trial % 3 != 2:
            inputs = 4 * rng.random((2, *job["shape"]), np.float32) - 2
        else:
            inputs.reshape(-1)[rng.integers(inputs.size, size=8)] += 1
        arrays[:2], arrays[2] = torch.from_numpy(inputs), np.nan
        times += [device.seconds(launch, *arrays)] * is_new
        found, (x, y) = arrays[2].cpu().numpy(), inputs.astype(np.float64)
        want = eval(job["expression"], {"np": np, "x": x, "y": y})
        if not (error := np.max(abs(found - want) / (1 + abs(want)))) <= job["tolerance"]:
            raise ValueError(
                f"In call {trial + 1}, its error is {error:.2g}, and at most {job['tolerance']} is allowed."
            )
    return min(times)


def main(device: Gpu) -> None:
    """There is a verdict once the expert and the roofline have run. A later failure is the kernel's."""
    job, verdict = json.loads(pathlib.Path("job.json").read_text()), pathlib.Path("verdict.json")
    arrays = torch.rand(3, *job["shape"], device=device.name)
    baselines = {"roofline": device.load(job["roofline"]), "expert": eager(job["expression"])}
    found = {name: min(device.seconds(x, *arrays) for _ in range(TRIALS)) for name, x in baselines.items()}
    verdict.write_text(json.dumps({"problem": "It broke the bench."}))
    try:
        verdict.write_text(json.dumps(found | {"kernel": checked(job, device)}))
    except (MemoryError, torch.OutOfMemoryError):  # A program allocates nothing, so it is the machine's.
        verdict.unlink()
        raise
    except Exception as error:  # Of the compiler, the driver or the check.
        verdict.write_text(json.dumps({"problem": str(error)[:1500]}))


if __name__ == "__main__":
    main(Gpu())
