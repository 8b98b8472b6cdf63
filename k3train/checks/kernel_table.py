"""Times every backend of every op against the device's roofline."""

import dataclasses
import importlib.util
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from k3train.config.schema import Config
from k3train.console import log
from k3train.execution.kernels import trials_of
from k3train.model.setup import Setup
from k3train.ops.backends import FAST, kind_of, why_not, with_tilings
from k3train.ops.kda.trial import Kda
from k3train.ops.trials import Outcome, Trial, best_seconds, make_inputs, run_trial, worst_error
from k3train.planning.peak import measure_peak

FLA = "flash-linear-attention"
_TOKENS = 8192
# The recurrence's gradient keeps a few states for every token.
_MOST_STATE_BYTES = 2**30


def memory_speed() -> float:
    """Bytes a second, read and written, of an update in place that is too large for any cache."""
    held, double = [jnp.ones(2**27, jnp.float32)], jax.jit(lambda x: -x, donate_argnums=0)
    return 2 * held[0].nbytes / best_seconds(lambda: held.append(double(held.pop()).block_until_ready()), 5)


def _run_fla(trial: Kda, dtype: str) -> Outcome:
    """Its results are the output alone, and only up to the first document's end: it gets unpacked rows."""
    import torch
    from fla.ops.kda import chunk_kda

    (q, k, v, gate, beta, state), starts_BT = make_inputs(trial, dtype)
    arrays = q, k, v, gate.f_BTHK, beta, state, jnp.log(gate.rate_HK[:, 0]), gate.bias_HK.ravel()
    *tokens, state, a_log, bias = tensors = [torch.from_dlpack(x).clone().requires_grad_() for x in arrays]
    # Its fastest mode, for gates with a floor. As ours do, its kernels work out the gate.
    options = {"safe_gate": True, "use_gate_in_kernel": True, "lower_bound": gate.floor}
    options |= {"A_log": a_log, "dt_bias": bias}

    def both() -> Any:
        outputs = chunk_kda(*tokens, initial_state=state, output_final_state=True, **options)
        torch.autograd.grad(outputs, tensors, [x.detach() for x in outputs])
        torch.cuda.synchronize()
        return outputs[0].detach()

    whole = int((np.cumsum(starts_BT[0]) == 0).sum())
    return Outcome(best_seconds(both, 5), [both()[:, :whole].float().cpu().numpy()], 0)


def why_no_peer(platform: str) -> str | None:
    return None if platform == "gpu" and importlib.util.find_spec("fla") else "needs a GPU and its package"


def _skipped(trial: Trial, impl: str, platform: str, dtype: str) -> str | None:
    if impl == FLA:
        return why_no_peer(platform)
    if kind_of(impl) in FAST.values() and platform == "cpu":
        return f"needs a {'TPU' if impl == 'pallas' else 'GPU'}"
    if impl == "reference" and trial.flops / 18 * 4 > _MOST_STATE_BYTES:
        return "too large for a per-token scan"
    return why_not(impl, platform, dtype)


def measure_op(trial: Trial, dtype: str) -> Iterator[dict[str, Any]]:
    """A row for each backend. `bytes` are the least that it must move."""
    exact, moved, platform = None, 0, jax.default_backend()
    try:
        exact = run_trial(trial, "xla", "float32", repeats=5 if dtype == "float32" else 1)
    except jax.errors.JaxRuntimeError as error:
        log.warning(f"{trial.op} has no errors to show: xla fails in float32: {str(error).strip()[:300]}")
    # The other ops' references would not fit at these sizes, or are their `xla`.
    impls = [*trial.backends, FLA] if trial.op == "kda" else [x for x in trial.backends if x != "reference"]
    tilings = trial.tilings if platform == "gpu" else 1
    for impl in (each for name in impls for each in with_tilings(name, tilings)):
        row: dict[str, Any] = {"op": trial.op, "sizes": dataclasses.asdict(trial), "backend": impl}
        if reason := _skipped(trial, impl, platform, dtype):
            yield row | {"skipped": reason}
            continue
        try:
            if impl == FLA and isinstance(trial, Kda):
                outcome = _run_fla(trial, dtype)
                want = exact and [exact.results[0][:, : outcome.results[0].shape[1]]]
            else:
                outcome = (
                    exact if exact and (impl, dtype) == ("xla", "float32") else run_trial(trial, impl, dtype)
                )
                want = exact and exact.results
        except Exception as error:  # The other rows are still wanted.
            yield row | {"skipped": f"failed: {type(error).__name__}: {str(error).strip()[:300]}"}
            continue
        if want:
            row["error"] = found if np.isfinite(found := worst_error(outcome.results, want)) else None
        yield row | {"seconds": outcome.seconds, "bytes": (moved := outcome.bytes or moved)}


def measure_kernels(config: Config) -> dict[str, Any]:
    """On one device, at the model's sizes, with whole rows of about 8,192 tokens in all."""
    device, train = jax.local_devices()[0], config.train
    dtype = Setup(config.compute, platform=device.platform).dtype.name
    length = min(train.seq_len, _TOKENS)
    mesh, rows = dataclasses.replace(config.mesh, context=1), min(train.batch_size, _TOKENS // length)
    peak, bandwidth, table = measure_peak(device, dtype), memory_speed(), list[dict[str, Any]]()
    for op, trial in trials_of(config.model, mesh, rows, length).items():
        log.info(f"Timing {op}.")
        for row in measure_op(trial, dtype):
            if "seconds" in row:
                row["roofline"] = max(trial.flops / peak, row["bytes"] / bandwidth) / row["seconds"]
            table.append(row)
    facts = {"device": device.device_kind, "jax": jax.__version__, "dtype": dtype}
    return facts | {"peak_flops": peak, "bytes_per_second": bandwidth, "kernels": table}
