"""Where the loop's batches and held-out figures come from: stored data, or the model's own rollouts."""

import contextlib
import functools
from collections.abc import Callable, Collection, Generator, Sequence
from typing import Any

from rich.table import Table

from k3train.core.params import fill
from k3train.data.loader import Loader
from k3train.errors import NotFinite
from k3train.execution.model import Model
from k3train.objectives.batches import Feed
from k3train.objectives.rl.loader import Practice
from k3train.objectives.rl.rollouts import Sampler
from k3train.objectives.rl.tasks import Tasks
from k3train.objectives.rl.teachers import Partners, for_sampling
from k3train.objectives.rl.workers import Call, Result, Workers
from k3train.objectives.text.evaluation import evaluate
from k3train.runtime import hosts
from k3train.trainer.program import Program
from k3train.trainer.resume import Progress
from k3train.trainer.state import TrainState

Batches = Generator[tuple[int, Any], None, None]


class Reading:
    """One stage's stored data."""

    def __init__(self, data: Loader, index: int, program: Program, progress: Progress) -> None:
        cfg, self._corpus, self._program = data.stages[index].train, data.corpora[index], program
        self._feed = Feed(program.batch_sharding, cfg.batch_size, cfg.seq_len)
        self._stream = data.stream(progress.step, progress.data)
        self.next_batch = self._stream.next_batch
        self._warn = functools.partial(data.warn_of_epochs, progress.step, self._stream)

    def describe(self, steps_left: int) -> Table:
        self._warn()
        return self._corpus.describe(self._stream, steps_left)

    def batches(self, skipped: Collection[int], state: Callable[[], TrainState]) -> Batches:
        """With their numbers. Close it when done."""
        return self._feed.batches(self._stream, skipped)

    def figures(self, number: int) -> dict[str, Any]:
        """What is known of a batch beside the step's report."""
        return {}

    def position(self, next_batch: int) -> dict[str, Any]:
        return self._stream.position(next_batch)

    def evaluate(self, step: int, state: TrainState) -> dict[str, Any]:
        return evaluate(self._corpus, self._program.at(step), self._feed, state)


def on_leader(workers: Workers, calls: Sequence[Call]) -> list[Result]:
    """Only process 0 runs the environments' code, so that the hosts cannot disagree."""
    return [Result(*x) for x in hosts.gather(workers.run(calls) if hosts.is_leader() else None)[0]]


class Sampling:
    """The same for rollouts. A batch waits for the step before it, whose weights it needs."""

    def __init__(self, tasks: Tasks, index: int, program: Program, progress: Progress) -> None:
        config, self._tasks, self._program, self._step = tasks.config, tasks, program, progress.step
        self._workers = Workers(config.rl.workers, config.rl.timeout)
        rows, run_calls = (
            config.rl.rows or config.train.batch_size,
            functools.partial(on_leader, self._workers),
        )
        sampler = Sampler(config.rl, tasks.tokenizer, rows, config.train.seq_len, run_calls)
        self._practice = Practice(
            tasks, sampler, Partners(program.model, config.distill.keep_on_host), progress.data
        )
        self._figures: dict[int, dict[str, Any]] = {}
        self.next_batch = self._practice.next_batch

    def describe(self, steps_left: int) -> Table:
        return self._tasks.describe(self._practice.next_prompt + steps_left * self._practice.prompts)

    def _policy(self, step: int, state: TrainState) -> Model:
        """Quantised exactly when that step's update is."""
        model = self._program.at(step).model
        return fill(for_sampling(model, model.cfg, model.setup.qat), state.params | state.biases)

    def batches(self, skipped: Collection[int], state: Callable[[], TrainState]) -> Batches:
        with contextlib.closing(self._workers):
            while True:
                while (number := self._practice.next_batch) in skipped:
                    self._practice.skip()
                self._step += 1
                batch, self._figures[number] = self._practice.batch(
                    self._policy(self._step, state()), self._step
                )
                yield number, self._program.put(batch)

    def figures(self, number: int) -> dict[str, Any]:
        return self._figures.pop(number)

    def position(self, next_batch: int) -> dict[str, Any]:
        assert next_batch == self._practice.next_batch, "the loop saves only when it has caught up"
        return self._practice.position()

    def evaluate(self, step: int, state: TrainState) -> dict[str, Any]:
        with contextlib.suppress(NotFinite):  # The next steps will be bad, and roll back.
            return self._practice.evaluate(self._policy(step, state))
        return {}


def open_supply(data: Loader | Tasks, index: int, program: Program, progress: Progress) -> Reading | Sampling:
    if isinstance(data, Tasks):
        return Sampling(data, index, program, progress)
    return Reading(data, index, program, progress)
