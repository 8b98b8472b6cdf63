"""The one training loop."""

import contextlib
import dataclasses
import functools
import gc
import logging
import os
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from etils import epath

from k3train import storage
from k3train.checkpoint.checkpointer import Checkpointer
from k3train.checkpoint.load import read_weights
from k3train.checkpoint.source import open_source
from k3train.config.changes import as_lines, changes
from k3train.config.files import load_config, with_implied
from k3train.console import console, show_logs
from k3train.core.params import variables
from k3train.errors import K3Error, Preempted
from k3train.execution.kernels import check_backends
from k3train.execution.model import Model
from k3train.optim.schedules import learning_rate
from k3train.runtime import hosts
from k3train.runtime.devices import configure_runtime
from k3train.runtime.signals import catching_signals, stop_requested
from k3train.runtime.watchdog import Watchdog
from k3train.trainer import journal, resume
from k3train.trainer.callbacks.display import held_out_text
from k3train.trainer.capacity import check_capacity
from k3train.trainer.cluster.check import check_cluster
from k3train.trainer.devices import start_for
from k3train.trainer.inputs import Inputs, open_inputs, workdir_path
from k3train.trainer.monitor import Monitor
from k3train.trainer.program import Program
from k3train.trainer.recovery import Health, first_bad_layer
from k3train.trainer.rollback import roll_back
from k3train.trainer.stages import naming_stage, stage_text
from k3train.trainer.state import TrainState
from k3train.trainer.supply import open_supply
from k3train.trainer.workdir import Workdir, open_workdir

log = logging.getLogger(__name__)


def train(
    config: Any,
    workdir: str | os.PathLike,
    *,
    init_from: str | os.PathLike | None = None,
    branch_from: str | os.PathLike | None = None,
    devices: Sequence[Any] | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Trains in `workdir`, going on from its newest checkpoint if it has one.

    Args:
        config: A ConfigDict, a preset's name or a config file's path.
        init_from: A workdir, a step or a Hugging Face directory, for its weights and model section.
        branch_from: Another workdir or one of its steps, to go on from with its optimiser and data position.
        devices: By default, all of them.
        overrides: Values by dotted key, as the command line's flags give them. A run that resumes may change
            what it learns only in these keys, unless `train.allow_change` is set.

    Returns:
        The last `step`, the `tokens` so far, and that step's `eval_` fields if it was evaluated.
    """
    show_logs()

    def opening() -> Inputs:
        named = with_implied(overrides)
        return open_inputs(
            load_config(config, overrides), init_from, workdir_path(workdir), branch_from, named
        )

    configure_runtime()
    with catching_signals():
        if devices is None:
            start_for(load_config(config, overrides), init_from)
        return run(opening, workdir, devices)


def run(
    opening: Callable[[], Inputs], workdir: str | os.PathLike, devices: Sequence[Any] | None = None
) -> dict[str, Any]:
    """`train`, for a caller that has started the devices, and may have opened the inputs."""
    with catching_signals():
        with hosts.sync_errors():
            inputs, path = opening(), storage.as_path(workdir)
        hosts.require_equal(inputs.facts())
        stages = inputs.data.stages
        with hosts.sync_errors():
            for index, stage in enumerate(stages):
                with naming_stage(inputs.config, index):
                    program = Program(stage, devices)
                    check_capacity(program.abstract_state, program.mesh)
                    check_backends(program.setup)
        # One at a time, so that a finished stage's compiled step is let go.
        programs = functools.lru_cache(1)(lambda index: Program(stages[index], devices).with_kernels())
        try:
            with open_workdir(path) as folder, Watchdog(inputs.config.recovery) as watchdog:
                watchdog.expect_slow("Trying the kernels")
                for index in reversed(range(len(stages))):  # While the devices are empty.
                    programs(index)
                while True:
                    with contextlib.suppress(_Resume):
                        return _Run(inputs, programs, folder, watchdog).run()
                    inputs = dataclasses.replace(inputs, before=None)
                    gc.collect()  # The devices may not have room for two states.
        except K3Error:
            raise
        except OSError as error:
            raise storage.fault(path, error) or K3Error(
                f"{error}. The checkpoints in {path} are intact; once that is mended, the same command goes "
                "on from the newest."
            ) from error


class _Resume(Exception):
    """The run must go on from the workdir's newest checkpoint: after a rollback, or for the next stage."""


class _Started(NamedTuple):
    """A step that the devices may still be working on."""

    batch: int
    rate: float
    data_wait: float
    report: Any
    stop: Any
    ended: float | None
    """On a CPU, whose steps return only when done."""


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def _devices_text(mesh: jax.sharding.Mesh) -> str:
    first, processes = mesh.devices.flat[0], len({device.process_index for device in mesh.devices.flat})
    name = "CPU device" if first.platform == "cpu" else first.platform.upper()
    kind = "" if first.platform == "cpu" else f" ({first.device_kind})"
    if mesh.size == 1:
        return f"one {name}{kind}"
    axes = " x ".join(f"{axis} {size}" for axis, size in mesh.shape.items() if size > 1)
    return (
        f"{mesh.size:,} {name}s{kind}{f' in {processes:,} processes' * (processes > 1)}, as the mesh {axes}"
    )


class _Run:
    """From the newest good checkpoint to the end of its stage, a signal or a rollback."""

    def __init__(
        self, inputs: Inputs, programs: Callable[[int], Program], workdir: Workdir, watchdog: Watchdog
    ) -> None:
        self.inputs, self.programs, self.workdir, self.watchdog = inputs, programs, workdir, watchdog
        self.config, self.stopping = inputs.config, False
        self.saver = Checkpointer(workdir.checkpoints, self.config, inputs.data.tokenizer)

    def run(self) -> dict[str, Any]:
        if not self.restore():
            state = "finished" if self.progress.step >= self.config.steps else "reached train.stop_step"
            return self.summary(f"Nothing to do: {self.workdir.path} has already {state}", new=False)
        if self.ask_hosts(stop_requested()):
            raise self.preempted()
        self.compile(self.progress.step + 1)
        with self.watchdog.allowing("Starting"), hosts.sync_errors():
            self.monitor = Monitor(
                self.inputs.data.stages[self.index], self.program, self.workdir, self.progress
            )
        self.batches = self.supply.batches(set(self.progress.detours.skipped_batches), lambda: self.state)
        with self.saver, self.monitor, contextlib.closing(self.batches):
            self.take_steps()
            with self.watchdog.allowing("Saving"), hosts.sync_errors():
                if self.progress.step == self.last and not self.progress.health.bad_steps:
                    self.saver.prune()
                self.saver.wait()
        if self.progress.step < self.last:
            raise self.preempted()
        if self.last < self.config.last_step:
            del self.state
            raise _Resume
        return self.summary("Finished" if self.last == self.config.steps else "Stopped", new=True)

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
            return self.programs(self.config.stage_of(done + 1)).abstract_state

        state, progress, damage = resume.restore(workdir, layout)
        if branch := None if state else inputs.branch:
            state, progress = resume.read_step(branch, layout)
            progress.branch_from, progress.run_id = inputs.branch_from, uuid.uuid4().hex
        self.enter_stage(progress)
        if progress.step >= self.last and not damage:
            return False
        check_cluster(
            self.program.at(progress.step + 1), self.watchdog
        )  # Before a compile spoils its timings.
        self.watchdog.expect_slow("Restoring")
        may_differ = self.config.data.allow_change or progress.step + 1 == self.span.first
        if may_differ and self.supply.position(self.supply.next_batch) != progress.data:
            progress.health = Health()  # Other data has other losses.
        progress.init_from = inputs.init_from
        self.state: TrainState = state or self.initial_state()
        if not state:
            resume.retire_lost_run(workdir, self.config)
        progress.detours = resume.read_detours(workdir, progress.detours)

        if state:
            resume.drop_undone(workdir)
        resume.clear_wreckage(workdir, damage)  # First, as that may be what makes room on a full disk.
        with hosts.sync_errors():
            workdir.begin(self.config, progress.init_from, progress.branch_from)
            if branch:
                workdir.inherit_metrics(branch)
            workdir.cut_metrics(progress.step)
        self.announce(branch)
        if branch:  # So that it no longer depends on the other run, which may delete that step.
            self.saver.save(progress.step, resume.stored(self.state), dataclasses.asdict(progress))
            self.saver.wait()
        return progress.step < self.last

    def enter_stage(self, progress: resume.Progress) -> None:
        """Takes up the stage of the step that follows `progress`."""
        self.progress, self.index = progress, self.config.stage_of(progress.step + 1)
        self.program, self.span = self.programs(self.index), self.config.spans[self.index]
        self.last = min(self.span.last, self.config.last_step)
        self.ask_hosts = hosts.any_host(self.program.mesh)
        with hosts.sync_errors():
            self.supply = open_supply(self.inputs.data, self.index, self.program, progress)

    def announce(self, branch: epath.Path | None) -> None:
        inputs, workdir, progress = self.inputs, self.workdir, self.progress
        where = f"in {workdir.path}, on {_devices_text(self.program.mesh)}."
        if changed := changes(inputs.before or self.config, self.config):
            where += f" These keys change:{as_lines(changed)}"
        if branch:
            workdir.event(progress.step, "branch", f"Branching from {branch} {where}", changes=changed)
        elif progress.step:
            workdir.event(
                progress.step, "resume", f"Resuming from step {progress.step} {where}", changes=changed
            )
        else:
            workdir.event(0, "start", f"Starting from {inputs.init_from or 'fresh weights'} {where}")
        if self.config.stages:
            workdir.event(progress.step, "stage", stage_text(self.config, self.index))
        if hosts.is_leader():
            console.print(self.supply.describe(self.span.last - progress.step))
        if ahead := sum(number >= self.supply.next_batch for number in progress.detours.skipped_batches):
            log.info(f"{ahead} of the coming batches will be skipped, as a rollback decided.")

    def initial_state(self) -> TrainState:
        if self.inputs.init_from is None:
            self.program.at(1).start_compiling()
            return self.program.initial_state()
        source, program = open_source(self.inputs.init_from), self.program
        weights = read_weights(source, Model(source.model_config(), program.setup, program.mesh))
        return program.initial_state(
            {path: weights[path] for path in weights.keys() & variables(program.model)}
        )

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
                    figures = self.supply.evaluate(step, self.state)
                row, self.progress.held_out = row | figures, journal.strict(figures)
            self.monitor.write(row)
            if saving or self.stopping or step == self.last:
                self.save()
            if self.stopping:
                return
            if switching:
                self.compile(step + 1)
            self.monitor.restart_clock()

    def start_step(self, step: int) -> _Started:
        self.monitor.before_step(step)
        if self.config.samples:  # Long responses and slow tools are no hang.
            self.watchdog.expect_slow("Sampling")
        asked = time.perf_counter()
        number, batch = next(self.batches)
        data_wait = time.perf_counter() - asked
        if self.config.samples:
            self.watchdog.expect_step()
        rate = learning_rate(self.config, step)
        self.state, report = self.train_step(self.state, batch, np.float32(rate))
        ended = time.perf_counter() if self.program.setup.platform == "cpu" else None
        self.watchdog.expect_step()
        return _Started(number, rate, data_wait, report, self.ask_hosts(stop_requested()), ended)

    def finish_step(self, started: _Started) -> dict[str, Any]:
        """Waits for the step, judges it, and returns its row of metrics."""
        report, progress, health = jax.device_get(started.report), self.progress, self.progress.health
        self.stopping |= bool(started.stop)
        self.watchdog.expect_step()
        self.saver.raise_failures()
        progress.step, progress.tokens = progress.step + 1, progress.tokens + int(report["tokens"])
        progress.held_out, self.next_batch = {}, started.batch + 1
        row = self.monitor.row(report, started.rate, started.data_wait, started.ended)
        row |= self.supply.figures(started.batch)

        health.observe(self.config, progress.step, report)
        if not report["finite"]:
            layer = first_bad_layer(self.config.model, report, health.peaks)
            log.warning(
                f"Step {progress.step} was not finite: skipped ({row['skipped_steps']} so far); {layer}."
            )
        # At the end, no later step can show that a spike has passed, and these weights are the result.
        patience = self.config.recovery.patience // (2 if progress.step == self.config.steps else 1)
        if not health.bad_steps:
            self.saver.prune()
        elif health.bad_steps >= patience:
            self.monitor.write(row)
            self.watchdog.expect_slow("Rolling back")
            self.saver.wait()
            roll_back(self.workdir, self.config, progress, started.batch)
            del self.state
            raise _Resume
        return row

    def save(self) -> None:
        with self.watchdog.allowing("Saving"):
            self.workdir.flush()
            self.progress.data = self.supply.position(self.next_batch)
            self.saver.save(self.progress.step, resume.stored(self.state), dataclasses.asdict(self.progress))

    def preempted(self) -> Preempted:
        step = self.progress.step
        with hosts.sync_errors():
            self.workdir.event(step, "preempt", f"Stopping on a signal, at step {step}.")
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
