"""Times the steps, and sends each one's figures wherever the config asks."""

import contextlib
import logging
import time
from typing import Any

import jax

from k3train.config.schema import Config
from k3train.planning.counts import flops_per_token
from k3train.planning.peak import peak_flops
from k3train.runtime import hosts
from k3train.trainer.callbacks import dashboards
from k3train.trainer.callbacks.display import progress_bar
from k3train.trainer.metrics import layer_figures, step_figures
from k3train.trainer.program import Program
from k3train.trainer.recovery import Report
from k3train.trainer.resume import Progress
from k3train.trainer.workdir import Workdir

log = logging.getLogger(__name__)


class Monitor(contextlib.ExitStack):
    """Only the leader measures and writes. Close it when done."""

    def __init__(self, config: Config, program: Program, workdir: Workdir, progress: Progress) -> None:
        super().__init__()
        self._config, self._workdir, self._progress = config, workdir, progress
        self._last = config.last_step
        self._flops = flops_per_token(config.model, config.train.seq_len)
        self._sinks: list[dashboards.Sink] = []
        self._trace = self.enter_context(contextlib.ExitStack())
        self._tracing, self._peak = False, float("nan")
        if hosts.is_leader():
            self._open(program)
        self.restart_clock()

    def _open(self, program: Program) -> None:
        cfg, workdir, progress = self._config.monitor, self._workdir, self._progress
        peak, origin = peak_flops(program.mesh.local_devices[0], program.setup.dtype)
        self._peak = peak * program.mesh.size
        log.info(f"MFU is against a peak of {self._peak / 1e12:,.3g} TFLOP/s in all ({origin}).")
        sinks: list[contextlib.AbstractContextManager[dashboards.Sink]] = [
            progress_bar(progress.step, self._last)
        ]
        if cfg.tensorboard:
            sinks.append(dashboards.tensorboard(workdir.local / "tensorboard", progress.step + 1))
        if cfg.wandb_project:
            name = workdir.path.name
            sinks.insert(0, dashboards.weights_and_biases(self._config, workdir.path, name, progress.run_id))
        self._sinks = [workdir.write_metrics, *map(self.enter_context, sinks)]

    def restart_clock(self) -> None:
        """Leaves the time since the last step, such as a save's, out of the next one's speed."""
        self._clock = time.perf_counter()

    def before_step(self, step: int) -> None:
        steps = self._config.monitor.profile_steps
        if steps and steps[0] <= step <= steps[1] and hosts.is_leader() and not self._tracing:
            self._trace.enter_context(jax.profiler.trace(self._workdir.local / "profile"))
            self._tracing = True

    def row(self, report: Report, rate: float, data_wait: float, ended: float | None) -> dict[str, Any]:
        """The figures of a step that has finished: at `ended`, or else just now."""
        now, step, every = (
            ended or time.perf_counter(),
            self._progress.step,
            self._config.monitor.layers_every,
        )
        speed, self._clock = int(report["tokens"]) / (now - self._clock), now
        row: dict[str, Any] = {
            "step": step,
            "tokens": self._progress.tokens,
            "seq_len": self._config.train.seq_len,
        }
        row |= step_figures(report) | {"lr": rate, "tokens_per_second": speed, "data_wait": data_wait}
        row |= {"mfu": speed * self._flops / self._peak, "peak_flops": self._peak}
        if every and (step % every == 0 or step in (1, self._last)):
            return row | {"layers": layer_figures(self._config, report)}
        return row

    def write(self, row: dict[str, Any]) -> None:
        for sink in self._sinks:
            sink(row)
        if self._tracing and row["step"] == self._config.monitor.profile_steps[1]:
            self._trace.close()
