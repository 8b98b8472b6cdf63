"""The one training loop. To follow a step, read `Trainer.take_steps`, and then `step.train_step`."""

import contextlib
import functools
import time
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from etils import epath

from k3train.checkpoint.checkpointer import Checkpointer
from k3train.checkpoint.load import read_base, read_weights
from k3train.checkpoint.source import open_source
from k3train.config.changes import as_lines, changes
from k3train.console import console, log
from k3train.core.params import fill
from k3train.errors import Preempted
from k3train.execution.model import Model
from k3train.optim.schedules import learning_rate
from k3train.runtime import hosts
from k3train.runtime.signals import stop_requested
from k3train.runtime.watchdog import Watchdog
from k3train.trainer import journal, resume
from k3train.trainer.announce import devices_text, stage_text
from k3train.trainer.callbacks.display import held_out_text
from k3train.trainer.callbacks.guard import UserCallbacks
from k3train.trainer.cluster.check import check_cluster
from k3train.trainer.inputs import Inputs
from k3train.trainer.monitor import Monitor
from k3train.trainer.parking import Parked
from k3train.trainer.program import Program
from k3train.trainer.recovery import Health, first_bad_layer
from k3train.trainer.rollback import roll_back
from k3train.trainer.state import TrainState, stored
from k3train.trainer.workdir import Workdir


class Restart(Exception):
    """The run must go on from the workdir's newest checkpoint: after a rollback, or for the next stage."""


class _Running(NamedTuple):
    """A step that the devices may still be working on."""

    batch: int
    figures: dict[str, Any]
    """Those that the host already knows."""
    report: Any
    stop: Any
    ended: float | None
    """On a CPU, whose steps return only when done."""


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


class Trainer:
    """Trains from the newest good checkpoint to the end of its stage, a signal or a rollback."""

    state: TrainState

    def __init__(
        self,
        inputs: Inputs,
        programs: Callable[[int], Program],
        workdir: Workdir,
        watchdog: Watchdog,
        callbacks: UserCallbacks,
    ) -> None:
        self.inputs, self.programs, self.workdir, self.watchdog = inputs, programs, workdir, watchdog
        self.config, self.callbacks, self.stopping = inputs.config, callbacks, False
        self.checkpointer = Checkpointer(workdir.checkpoints, self.config, inputs.tokenizer)

    def run(self) -> dict[str, Any]:
        if not self.restore():
            state = "finished" if self.progress.step >= self.config.steps else "reached train.stop_step"
            if self.progress.step < self.config.steps:
                log.info("To go on past train.stop_step, give --config.train.stop_step=None.")
            return self.summary(f"Nothing to do: {self.workdir.path} has already {state}", new=False)
        if self.should_stop():
            raise self.preempted()
        self.compile(self.progress.step + 1)
        with self.watchdog.allowing("Starting"), hosts.sync_errors():
            stage = self.config.stage(self.stage)
            self.monitor = Monitor(stage, self.program, self.workdir, self.progress, self.callbacks)
        with self.checkpointer, self.monitor, contextlib.closing(self.batches):
            self.take_steps()
            with self.watchdog.allowing("Saving"), hosts.sync_errors():
                if self.progress.step == self.last and not self.progress.health.bad_steps:
                    self.checkpointer.prune()
                self.checkpointer.wait()
        if self.progress.step < self.last:
            raise self.preempted()
        if self.last < self.config.last_step:
            del self.state
            raise Restart
        return self.summary("Finished" if self.last == self.config.steps else "Stopped", new=True)

    def take_steps(self) -> None:
        """The host stays one step behind the devices, and catches up only to evaluate, save or compile."""
        cfg, running = self.config, None
        for step in range(self.progress.step + 1, self.last + 1):
            previous, running = running, self.start_step(step)
            if previous:
                self.monitor.write(self.finish_step(previous))
            evaluating = _due(step, cfg.eval.every) or (step == self.last and cfg.eval.every > 0)
            saving = _due(step, cfg.checkpoint.every) or _due(step, cfg.checkpoint.milestone_every)
            switching = step < self.last and self.program.at(step + 1) is not self.program.at(step)
            if not (evaluating or saving or switching or self.stopping or step == self.last):
                continue
            row, running = self.finish_step(running), None
            # An evaluation could outlast the time that a signal leaves for saving.
            if evaluating and (step == self.last or not self.stopping):
                with self.watchdog.allowing("Evaluating"):
                    figures = self.objective.evaluate(self.model(step), self.batches)
                row, self.progress.held_out = row | figures, journal.strict(figures)
            self.monitor.write(row)
            if saving or self.stopping or step == self.last:
                self.save()
            if self.stopping:
                return
            if switching:
                self.compile(step + 1)
            self.monitor.restart_clock()

    def start_step(self, step: int) -> _Running:
        """Gets a batch, and sets the devices to work on it."""
        self.monitor.before_step(step)
        if self.objective.samples:  # Long responses and slow tools are no hang.
            self.watchdog.expect_slow("Sampling")
        asked = time.perf_counter()
        while (number := self.batches.next_batch) in self.progress.rollbacks.skipped_batches:
            self.batches.skip()
        batch, figures = self.next_batch(step)
        batch, rate = self.program.put(batch), learning_rate(self.config, step)
        figures = {"lr": rate, "data_wait": time.perf_counter() - asked, **figures}
        if self.objective.samples:
            self.watchdog.expect_step()
        self.state, report = self.train_step(self.state, batch, np.float32(rate))
        ended = time.perf_counter() if self.program.setup.platform == "cpu" else None
        self.watchdog.expect_step()
        return _Running(number, figures, report, self.should_stop(), ended)

    def next_batch(self, step: int) -> tuple[Any, dict[str, Any]]:
        take = functools.partial(self.batches.take, step, functools.partial(self.model, step))
        if not self.batches.optimizer_folder:
            return take()
        with hosts.sync_errors():
            parked = Parked(self.state.optimizer, self.batches.optimizer_folder)
        parked.free()
        self.state, self.batches.lent_bytes = self.state._replace(optimizer=None), parked.host_bytes
        taken = take()
        with hosts.sync_errors():
            self.state = self.state._replace(optimizer=parked.restored())
        return taken

    def finish_step(self, running: _Running) -> dict[str, Any]:
        """Waits for the step, judges it, and returns its row of metrics."""
        report, progress, health = jax.device_get(running.report), self.progress, self.progress.health
        self.stopping |= bool(running.stop)
        self.watchdog.expect_step()
        self.checkpointer.raise_failures()
        progress.step, progress.tokens = progress.step + 1, progress.tokens + int(report["tokens"])
        progress.held_out, row = {}, self.monitor.row(report, running.ended) | running.figures

        health.observe(self.config, progress.step, report)
        if not report["finite"]:
            layer = first_bad_layer(self.config.model, report, health.peaks)
            log.warning(
                f"Step {progress.step} was not finite: skipped ({row['skipped_steps']} so far); {layer}."
            )
        # At the end, no later step can show that a spike has passed, and these weights are the result.
        patience = self.config.recovery.patience // (2 if progress.step == self.config.steps else 1)
        if not health.bad_steps:
            self.checkpointer.prune()
        elif health.bad_steps >= patience:
            self.monitor.write(row)
            self.watchdog.expect_slow("Rolling back")
            self.checkpointer.wait()
            roll_back(self.workdir, self.config, progress, running.batch, hint=not self.objective.samples)
            del self.state
            raise Restart
        return row

    def model(self, step: int) -> Model:
        """With the present weights, and quantised exactly when that step's update is."""
        return fill(self.program.at(step).model, self.state.params | self.state.biases)

    def should_stop(self) -> Any:
        """On any host. Nothing waits until the answer is read."""
        return self.any_host(stop_requested() or self.callbacks.failure is not None)

    def save(self) -> None:
        with self.watchdog.allowing("Saving"):
            self.workdir.flush()
            self.progress.data = self.batches.position()
            self.checkpointer.save(
                self.progress.step, stored(self.program.saved(self.state)), self.progress.to_json()
            )

    def compile(self, step: int) -> None:
        program = self.program.at(step)
        check_cluster(program, self.watchdog)
        # Together, or a host that is ready first would wait for the others on a step's clock.
        with self.watchdog.allowing("Compiling"), hosts.sync_errors():
            log.info("Compiling the quantised step." if program.setup.qat else "Compiling the step.")
            self.train_step = program.start_compiling().result()

    def restore(self) -> bool:
        """Finds the state to start from. Returns False, having written nothing, if there is nothing to do."""
        inputs, workdir = self.inputs, self.workdir
        self.watchdog.expect_slow("Restoring")

        def layout(done: int) -> TrainState:
            program = self.programs(self.config.stage_of(done + 1))
            return program.saved(program.abstract_state)

        state, progress, damage = resume.restore(workdir, layout)
        if branch := None if state else inputs.branch:
            state, progress = resume.read_step(branch, layout)
            progress.branch_from, progress.run_id = inputs.branch_from, uuid.uuid4().hex
        self.enter_stage(progress)
        if progress.step >= self.last and not damage:
            return False
        # Before a compile spoils its timings.
        check_cluster(self.program.at(progress.step + 1), self.watchdog)
        self.watchdog.expect_slow("Restoring")
        may_differ = self.config.data.allow_change or progress.step + 1 == self.span.first
        if may_differ and self.batches.position() != progress.data:
            progress.health = Health()  # Other data has other losses.
        progress.init_from = inputs.init_from
        progress.base = inputs.base.to_json(workdir.path) if inputs.base else None
        self.state = self.on_its_base(state) if state else self.initial_state()
        if inputs.base and hosts.is_leader():
            inputs.base.keep()
        if not state:
            resume.retire_lost_run(workdir, self.config)
        progress.rollbacks = resume.read_rollbacks(workdir, progress.rollbacks)

        # First, as that may be what makes room on a full disk.
        resume.tidy_checkpoints(workdir, damage, restored=bool(state))
        with hosts.sync_errors():
            workdir.begin(self.config, progress.init_from, progress.branch_from)
            if branch:
                workdir.inherit_metrics(branch)
            workdir.cut_metrics(progress.step)
        self.announce(branch)
        if branch:  # So that it no longer depends on the other run, which may delete that step.
            self.checkpointer.save(progress.step, stored(self.program.saved(self.state)), progress.to_json())
            self.checkpointer.wait()
        return progress.step < self.last

    def enter_stage(self, progress: resume.Progress) -> None:
        """Takes up the stage of the step that follows `progress`."""
        self.progress, self.stage = progress, self.config.stage_of(progress.step + 1)
        self.program, self.span = self.programs(self.stage), self.config.spans[self.stage]
        self.objective, self.last = self.program.objective, min(self.span.last, self.config.last_step)
        self.any_host = hosts.any_host(self.program.mesh)
        with hosts.sync_errors():
            self.batches = self.objective.batches(
                self.inputs.data, progress.step, progress.data, self.program.model
            )

    def initial_state(self) -> TrainState:
        if self.inputs.init_from is None:
            self.program.at(1).start_compiling()
            return self.program.initial_state()
        source = self.inputs.base.source if self.inputs.base else open_source(self.inputs.init_from)
        return self.program.initial_state(read_weights(source, self.program.model))

    def on_its_base(self, state: TrainState) -> TrainState:
        """A checkpoint's state, with the frozen weights that an adapter's leaves out."""
        if not self.inputs.base:
            return state
        weights = read_base(self.inputs.base, self.program.model) | state.params | state.biases
        params, biases = (
            {path: weights[path] for path in group} for group in self.program.abstract_state[:2]
        )
        return state._replace(params=params, biases=biases)

    def announce(self, branch: epath.Path | None) -> None:
        inputs, workdir, step = self.inputs, self.workdir, self.progress.step
        where = f"in {workdir.path}, on {devices_text(self.program.mesh)}."
        if changed := changes(inputs.before or self.config, self.config):
            where += f" These keys change:{as_lines(changed)}"
        if branch:
            workdir.event(step, "branch", f"Branching from {branch} {where}", changes=changed)
        elif step:
            workdir.event(step, "resume", f"Resuming from step {step} {where}", changes=changed)
        else:
            workdir.event(0, "start", f"Starting from {inputs.init_from or 'fresh weights'} {where}")
        if self.config.stages:
            workdir.event(step, "stage", stage_text(self.config, self.stage))
        if hosts.is_leader():
            console.print(self.batches.describe(self.span.last - step))
        if ahead := sum(x >= self.batches.next_batch for x in self.progress.rollbacks.skipped_batches):
            log.info(f"{ahead} of the coming batches will be skipped, as a rollback decided.")

    def preempted(self) -> Preempted:
        step, cause = self.progress.step, "a callback's error" if self.callbacks.failure else "a signal"
        with hosts.sync_errors():
            self.workdir.event(step, "preempt", f"Stopping on {cause}, at step {step}.")
        saved = f"Step {step} is saved." if step else "No step had been taken."
        return Preempted(f"{saved} Run the same command again to go on.")

    def summary(self, outcome: str, *, new: bool) -> dict[str, Any]:
        progress = self.progress
        held_out = f": {held_out_text(progress.held_out)}" if progress.held_out else ""
        detail = f"{outcome} at step {progress.step}, after {progress.tokens:,} tokens{held_out}."
        if progress.health.bad_steps:
            log.warning(f"The last {progress.health.bad_steps} steps were bad. {progress.health.cause}")
        with hosts.sync_errors():
            if new:
                self.workdir.event(progress.step, "finish", detail)
            else:
                log.info(detail)
        return {"step": progress.step, "tokens": progress.tokens, **progress.held_out}
