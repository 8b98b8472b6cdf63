"""The one training loop."""

import contextlib
import dataclasses
import logging
import os
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from k3train import storage
from k3train.checkpoint.load import open_source
from k3train.checkpoint.saver import Saver
from k3train.config.files import load_config
from k3train.console import console, show_logs
from k3train.errors import InputError, K3Error, Preempted
from k3train.model.kernels import check_backends
from k3train.optim.schedules import learning_rate
from k3train.trainer import hosts, journal, resume
from k3train.trainer.capacity import check_capacity
from k3train.trainer.display import held_out_text
from k3train.trainer.evaluation import evaluate
from k3train.trainer.feed import Feed
from k3train.trainer.inputs import Inputs, open_inputs
from k3train.trainer.monitor import Monitor
from k3train.trainer.preemption import catching_signals, stop_requested
from k3train.trainer.program import Program
from k3train.trainer.recovery import Health, first_bad_layer
from k3train.trainer.rollback import roll_back
from k3train.trainer.runtime import configure_runtime, split_cpu
from k3train.trainer.state import TrainState
from k3train.trainer.watchdog import Watchdog
from k3train.trainer.workdir import Workdir, open_workdir

log = logging.getLogger(__name__)


def train(
    config: Any,
    workdir: str | os.PathLike,
    *,
    init_from: str | os.PathLike | None = None,
    devices: Sequence[Any] | None = None,
) -> dict[str, Any]:
    """Trains in `workdir`, going on from its newest checkpoint if it has one.

    Args:
        config: A ConfigDict, a preset's name or a config file's path.
        init_from: A workdir, a step or a Hugging Face directory, for its weights and model section.
        devices: By default, all of them.

    Returns:
        The last `step`, the `tokens` so far, and that step's `eval_` fields if it was evaluated.
    """
    show_logs()
    configure_runtime()
    with catching_signals():
        if devices is None and not jax.distributed.is_initialized():
            split_cpu(config := load_config(config))
        with hosts.together():
            if not os.fspath(workdir):
                raise InputError("--workdir is empty. Name a folder.")
            path = storage.as_path(workdir)
            inputs = open_inputs(load_config(config), init_from, path)
        hosts.agree(inputs.facts())
        with hosts.together():
            program = Program(inputs.config, devices)
            check_capacity(program.abstract_state, program.mesh)
            check_backends(program.setup)
        try:
            with open_workdir(path) as folder, Watchdog(inputs.config.recovery) as watchdog:
                watchdog.expect_slow("Trying the kernels")
                program = program.with_kernels()
                while True:
                    with contextlib.suppress(_RolledBack):
                        return _Run(inputs, program, folder, watchdog).run()
        except OSError as error:
            raise K3Error(
                f"{error}. The checkpoints in {path} are intact; once that is mended, the same command goes "
                "on from the newest."
            ) from error


class _RolledBack(Exception):
    """The workdir is back at its last good checkpoint, and the run must resume from there."""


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


class _Run:
    """From the newest good checkpoint to the last step, a signal or a rollback."""

    def __init__(self, inputs: Inputs, program: Program, workdir: Workdir, watchdog: Watchdog) -> None:
        self.inputs, self.program, self.workdir, self.watchdog = inputs, program, workdir, watchdog
        self.config, cfg = inputs.config, inputs.config.train
        self.last = cfg.stop_step or cfg.steps
        self.feed = Feed(program.batch_sharding, cfg.batch_size, cfg.seq_len)
        self.saver = Saver(workdir.checkpoints, self.config, inputs.corpus.tokenizer)
        self.ask_hosts, self.stopping = hosts.ballot(program.mesh), False

    def run(self) -> dict[str, Any]:
        if not self.restore():
            return self.summary(f"Nothing to do: {self.workdir.path} has already finished", new=False)
        if self.ask_hosts(stop_requested()):
            raise self.preempted()
        self.compile(self.progress.step + 1)
        with self.watchdog.allowing("Compiling"):
            self.monitor = Monitor(self.config, self.program, self.workdir, self.progress)
        self.batches = self.feed.batches(self.stream, set(self.progress.detours.skipped_batches))
        with self.saver, self.monitor, contextlib.closing(self.batches):
            self.take_steps()
            with self.watchdog.allowing("Saving"), hosts.together():
                if self.progress.step == self.last and not self.progress.health.bad_steps:
                    self.saver.prune()
                self.saver.wait()
        if self.progress.step < self.last:
            raise self.preempted()
        return self.summary("Finished" if self.last == self.config.train.steps else "Stopped", new=True)

    def compile(self, step: int) -> None:
        program = self.program.at(step)
        with self.watchdog.allowing("Compiling"):
            log.info("Compiling the quantised step." if program.setup.qat else "Compiling the step.")
            self.train_step = program.start_compiling().result()

    def restore(self) -> bool:
        """Finds the state to start from. Returns False, having written nothing, if there is nothing to do."""
        inputs, workdir = self.inputs, self.workdir
        self.watchdog.expect_slow("Restoring")
        state, self.progress, damage = resume.restore(workdir, self.program.abstract_state)
        progress = self.progress
        with hosts.together():
            self.stream = inputs.stream(progress.data)
        if progress.step >= self.last and not damage:
            return False
        if self.stream.position(self.stream.next_batch) != progress.data and self.config.data.allow_change:
            progress.health = Health()  # Other data has other losses.
        progress.init_from = inputs.init_from
        self.state: TrainState = state or self.initial_state()
        if not progress.step:
            resume.retire_lost_run(workdir, self.config)
        progress.detours = resume.read_detours(workdir, progress.detours)

        if progress.step:
            resume.drop_undone(workdir)
        resume.clear_wreckage(workdir, damage)  # First, as that may be what makes room on a full disk.
        workdir.begin(self.config, progress.step)
        self.announce()
        return progress.step < self.last

    def announce(self) -> None:
        inputs, workdir, progress = self.inputs, self.workdir, self.progress
        mesh = " x ".join(f"{axis} {size}" for axis, size in self.program.mesh.shape.items() if size > 1)
        where = f"in {workdir.path}, on {f'the mesh {mesh}' if mesh else 'one device'}."
        if progress.step:
            workdir.event(progress.step, "resume", f"Resuming from step {progress.step} {where}")
        else:
            workdir.event(0, "start", f"Starting from {inputs.init_from or 'fresh weights'} {where}")
        if hosts.is_leader():
            console.print(inputs.corpus.describe(self.stream, self.config.train.steps - progress.step))
        if ahead := sum(number >= self.stream.next_batch for number in progress.detours.skipped_batches):
            log.info(f"{ahead} of the coming batches will be skipped, as a rollback decided.")

    def initial_state(self) -> TrainState:
        if self.inputs.init_from is None:
            self.program.at(1).start_compiling()
            return self.program.initial_state()
        return self.program.initial_state(open_source(self.inputs.init_from).weights(self.program.model))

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
                    figures = evaluate(self.inputs, self.program.at(step), self.feed, self.state)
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
        asked = time.perf_counter()
        number, batch = next(self.batches)
        data_wait = time.perf_counter() - asked
        rate = learning_rate(self.config.optimizer, step, self.config.train.steps)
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

        health.observe(self.config, progress.step, report)
        if not report["finite"]:
            layer = first_bad_layer(self.config.model, report, health.peaks)
            log.warning(
                f"Step {progress.step} was not finite: skipped ({row['skipped_steps']} so far); {layer}."
            )
        if not health.bad_steps:
            self.saver.prune()
        elif health.bad_steps >= self.config.recovery.patience:
            self.monitor.write(row)
            self.watchdog.expect_slow("Rolling back")
            self.saver.wait()
            roll_back(self.workdir, self.config.recovery, progress, started.batch)
            del self.state  # The devices may not have room for two.
            raise _RolledBack
        return row

    def save(self) -> None:
        with self.watchdog.allowing("Saving"):
            self.workdir.flush()
            self.progress.data = self.stream.position(self.next_batch)
            self.saver.save(self.progress.step, resume.stored(self.state), dataclasses.asdict(self.progress))

    def preempted(self) -> Preempted:
        step = self.progress.step
        with hosts.together():
            self.workdir.event(step, "preempt", f"Stopping on a signal, at step {step}.")
        saved = f"Step {step} is saved." if step else "No step had been taken."
        return Preempted(f"{saved} Run the same command again to go on.")

    def summary(self, outcome: str, *, new: bool) -> dict[str, Any]:
        progress = self.progress
        held_out = f": {held_out_text(progress.held_out)}" if progress.held_out else ""
        detail = f"{outcome} at step {progress.step}, after {progress.tokens:,} tokens{held_out}."
        if progress.health.bad_steps:
            log.warning(f"The last {progress.health.bad_steps} steps were bad. {progress.health.cause}")
        with hosts.together():
            if new:
                self.workdir.event(progress.step, "finish", detail)
            else:
                log.info(detail)
        return {"step": progress.step, "tokens": progress.tokens, **progress.held_out}
