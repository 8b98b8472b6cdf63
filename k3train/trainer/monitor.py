"""Times the steps, and hands each one's figures to the callbacks."""

import contextlib
import statistics
import time
from collections.abc import Iterator
from typing import Any

import jax

from k3train.config.schema import Config
from k3train.console import log
from k3train.planning.choices import predicted_seconds
from k3train.planning.counts import flops_per_token
from k3train.planning.peak import peak_flops
from k3train.runtime import hosts
from k3train.trainer.callbacks import dashboards
from k3train.trainer.callbacks.display import progress_bar
from k3train.trainer.callbacks.guard import Callback
from k3train.trainer.metrics import layer_figures, step_figures
from k3train.trainer.program import Program
from k3train.trainer.recovery import Report
from k3train.trainer.resume import Progress
from k3train.trainer.workdir import Workdir

_TIMED = 5


class Monitor(contextlib.ExitStack):
    """Only the leader measures and writes. Close it when done."""

    def __init__(
        self, config: Config, program: Program, workdir: Workdir, progress: Progress, users: Callback
    ) -> None:
        super().__init__()
        self._config, self._workdir, self._progress = config, workdir, progress
        self._flops = flops_per_token(config.model, config.train.seq_len, config.tuning)
        self._trace = self.enter_context(contextlib.ExitStack())
        self._tracing, self._peak = False, float("nan")
        self._callbacks: list[Callback] = []
        self._program, self._seconds = program, list[float]()
        if hosts.is_leader():
            peak, origin = peak_flops(program.mesh.local_devices[0], program.setup.dtype)
            self._peak = peak * program.mesh.size
            log.info(f"MFU is against a peak of {self._peak / 1e12:,.3g} TFLOP/s in all ({origin}).")
            self._callbacks = [workdir.write_metrics, *map(self.enter_context, self._built_in()), users]
        self.restart_clock()

    def _built_in(self) -> Iterator[contextlib.AbstractContextManager[Callback]]:
        config, workdir, progress = self._config, self._workdir, self._progress
        if config.monitor.wandb_project:
            yield dashboards.weights_and_biases(config, workdir.path, workdir.path.name, progress.run_id)
        yield progress_bar(progress.step, config.last_step)
        if config.monitor.tensorboard:
            yield dashboards.tensorboard(workdir.local / "tensorboard", progress.step + 1)

    def restart_clock(self) -> None:
        """Leaves the time since the last step, such as a save's, out of the next one's speed."""
        self._clock = time.perf_counter()

    def before_step(self, step: int) -> None:
        steps = self._config.monitor.profile_steps
        if steps and steps[0] <= step <= steps[1] and hosts.is_leader() and not self._tracing:
            self._trace.enter_context(jax.profiler.trace(self._workdir.local / "profile"))
            self._tracing = True

    def _compare(self, seconds: float) -> None:
        """Once for each program, when a few steps have followed its first."""
        if len(self._seconds) > _TIMED or not hosts.is_leader():
            return
        self._seconds.append(seconds)
        is_last = len(self._seconds) > _TIMED or self._progress.step == self._config.last_step
        if is_last and len(self._seconds) > 1:
            program, took = self._program, statistics.median(self._seconds[1:])
            predicted = predicted_seconds(program.chosen, list(program.mesh.devices.flat))
            beside = ", with its rollouts" * self._config.samples
            log.info(f"A step takes {took:.3g} s{beside}; `k3train plan` predicted {predicted:.3g} s.")

    def row(self, report: Report, ended: float | None) -> dict[str, Any]:
        """The figures of a step that has finished: at `ended`, or else just now."""
        now, step, every = (
            ended or time.perf_counter(),
            self._progress.step,
            self._config.monitor.layers_every,
        )
        seconds, self._clock = now - self._clock, now
        speed = int(report["tokens"]) / seconds
        self._compare(seconds)
        row: dict[str, Any] = {"step": step, "tokens": self._progress.tokens}
        row |= {"seq_len": self._config.train.seq_len} | step_figures(report)
        row |= {"tokens_per_second": speed, "mfu": speed * self._flops / self._peak, "peak_flops": self._peak}
        if every and (step % every == 0 or step in (1, self._config.last_step)):
            return row | {"layers": layer_figures(self._config, report)}
        return row

    def write(self, row: dict[str, Any]) -> None:
        for callback in self._callbacks:
            callback(row["step"], row)
        if self._tracing and row["step"] == self._config.monitor.profile_steps[1]:
            self._trace.close()
