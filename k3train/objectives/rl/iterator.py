"""A step's batch, from the present weights: the prompts in flight, their rollouts and their rewards."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from rich.table import Table

from k3train.config.changes import as_lines, differences
from k3train.console import log
from k3train.core.params import fill, values
from k3train.errors import InputError, K3Error, NotFinite
from k3train.execution.model import Model
from k3train.objectives.data import BatchIterator, Position
from k3train.objectives.rl import responses, rewards
from k3train.objectives.rl.calls import on_leader
from k3train.objectives.rl.responses import NO_ADVANTAGE, Responses
from k3train.objectives.rl.rewards import ReferenceLength
from k3train.objectives.rl.rollouts import Group, Rollout
from k3train.objectives.rl.sampler import Sampler, ending
from k3train.objectives.rl.tasks import PromptSet
from k3train.objectives.rl.teachers import FrozenModels, for_sampling
from k3train.objectives.rl.workers import Workers
from k3train.runtime import hosts

# Covers the order of prompts and the keys of draws as well as the fields.
VERSION = 2
# The reference model is fetched once for this many steps' prompts.
_STEPS_AHEAD = 8
_IDLE_STEPS = 3


def _from_version_1(group: Group, saved: dict[str, Any]) -> dict[str, Any]:
    """A rollout had one context, which was kept without its prompt."""
    ids, log_probs, start = (saved[name] for name in ("ids", "log_probs", "turn_start"))
    size = len(prompt := group.prompt.ids)
    context = {"ids": prompt + ids, "log_probs": [None] * size + log_probs, "turn_start": size + start}
    return {name: x for name, x in saved.items() if name not in context} | {"contexts": [context]}


def as_policy(model: Model) -> Model:
    return fill(for_sampling(model, model.cfg, model.setup.qat), values(model))


class RolloutIterator(BatchIterator):
    """A batch waits for the step before it, whose weights it needs. Prompts go by their serial number."""

    def __init__(self, tasks: PromptSet, saved: Position, model: Model) -> None:
        self.tasks, self.cfg, self.train = tasks, tasks.config.rl, tasks.config.train
        self.frozen = FrozenModels(model, tasks.config.distill.keep_on_host)
        self.optimizer_folder = self.cfg.optimizer_folder
        self._workers = Workers(self.cfg.workers, self.cfg.timeout)
        rows, start = self.cfg.rows or self.train.batch_size, functools.partial(on_leader, self._workers)
        self.sampler = Sampler(self.cfg, tasks.tokenizer, rows, self.train.seq_len, start)
        self.prompts = self.train.batch_size // self.cfg.group_size
        self.next_batch = self.next_prompt = self._idle = 0
        self.groups: dict[int, Group] = {}
        self.lengths: dict[int, ReferenceLength] = {}
        if saved is not None:
            self._resume(saved)

    def describe(self, steps_left: int) -> Table:
        return self.tasks.describe(self.next_prompt + steps_left * self.prompts)

    def _members(self) -> list[tuple[Group, Rollout]]:
        """Those whose sandboxes are on a server, and not in their own state."""
        groups = self.groups.values() if self.cfg.sandbox != "bubblewrap" else ()
        return [(group, x) for group in groups for x in group.rollouts if x.episode and x.episode["sandbox"]]

    def close(self) -> None:
        """A checkpoint has copies of the sandboxes that it needs."""
        if hosts.is_leader():
            self._workers.run([call for member in self._members() if (call := ending(*member, False))])
        self._workers.close()

    def _settings(self) -> dict[str, Any]:
        """What the paused rollouts depend on."""
        of_episodes = {"sandbox": self.cfg.sandbox} if any(x.harnesses for x in self.tasks.items) else {}
        return {
            "problems": ", ".join(f"{task.name} {task.fingerprint}" for task in self.tasks.items),
            "rl": {"group_size": self.cfg.group_size, "thinking": self.cfg.thinking} | of_episodes,
            "train": {"seed": self.train.seed, "seq_len": self.train.seq_len},
        }

    def _saved_groups(self) -> list[Any]:
        """A server's sandbox goes on changing, so it is saved as a checkpoint of its own."""
        members, held = self._members(), {}
        results = self.sampler.calls.run([group.call("episode.hold", x.episode) for group, x in members])
        for (_, rollout), result in zip(members, results, strict=True):
            if result.error:
                raise K3Error(f"A paused rollout's sandbox cannot be saved: {result.error}")
            rollout.episode, held[id(rollout)] = result.value
        return [
            [n, [dataclasses.asdict(x) | {"episode": held.get(id(x), x.episode)} for x in group.rollouts]]
            for n, group in self.groups.items()
        ]

    def position(self) -> dict[str, Any]:
        return {
            "rollouts_version": VERSION,
            "settings": self._settings(),
            "next_batch": self.next_batch,
            "next_prompt": self.next_prompt,
            "groups": self._saved_groups(),
            "usual": [[serial, *lengths] for serial, lengths in self.lengths.items()],
        }

    def _resume(self, saved: dict[str, Any]) -> None:
        if (version := saved.get("rollouts_version")) not in (1, VERSION):
            raise InputError(
                f"The checkpoint's rollouts have version {version}; this k3train reads 1 to {VERSION}."
            )
        self.next_batch, self.next_prompt = saved["next_batch"], saved["next_prompt"]
        self.sampler.calls.is_resumed = True
        if changes := as_lines(differences(saved["settings"], self._settings())):
            if not self.tasks.config.data.allow_change:
                raise InputError(
                    f"The rollouts are not those of the checkpoint:{changes}\nUndo that, or set "
                    "data.allow_change=true to drop its paused rollouts and go on."
                )
            log.warning(f"Dropping the paused rollouts, as data.allow_change asks:{changes}")
            return
        for serial, own in saved["groups"]:
            group = self.groups[serial] = self._begin(serial, 0, "train")
            group.rollouts = [
                Rollout.from_json(_from_version_1(group, x) if version == 1 else x) for x in own
            ]
        self.lengths = {serial: ReferenceLength(*lengths) for serial, *lengths in saved["usual"]}

    def skip(self) -> None:
        """Leaves out a batch's worth of prompts, earliest first."""
        self._top_up()
        serials = list(self.groups)[: self.prompts]
        self.sampler.verify([self.groups.pop(serial) for serial in serials], scoring=False)
        for serial in serials:
            self.lengths.pop(serial, None)
        self.next_batch += 1

    def _begin(self, serial: int, size: int, purpose: str) -> Group:
        return Group.begin(*self.tasks.problem(serial), size, purpose, self.train.seed, serial)

    def _top_up(self) -> None:
        while len(self.groups) < math.ceil(self.prompts / self.cfg.finish_fraction):
            self.groups[self.next_prompt] = self._begin(self.next_prompt, self.cfg.group_size, "train")
            self.next_prompt += 1

    def _measure_reference(self, reference: str, step: int) -> None:
        if missing := [serial for serial in self.groups if serial not in self.lengths]:
            ahead = min(_STEPS_AHEAD - 1, self.tasks.config.steps - step) * self.prompts
            serials = [*missing, *range(self.next_prompt, self.next_prompt + ahead)]
            groups = [self._begin(serial, self.cfg.reference_samples, "usual") for serial in serials]
            self.sampler.sample(self.frozen.fetch(reference), groups, len(groups))
            self.sampler.verify(groups)
            lengths = rewards.floored([rewards.reference_length(group) for group in groups])
            self.lengths |= dict(zip(serials, lengths, strict=True))

    def _score(self, groups: Sequence[Group], lengths: Sequence[ReferenceLength]) -> tuple[np.ndarray, dict]:
        """The verifier's scores, and any judge's win rates. The judge goes first, while sandboxes last."""
        longest = [each.length * (self.cfg.verbosity or math.inf) for each in lengths]
        pairs = list(map(rewards.pairs_to_judge, groups, longest)) if self.tasks.judged else []
        verdicts = self.sampler.judge(groups, pairs)
        self.sampler.verify(groups)
        found = np.array([[rollout.score for rollout in group.rollouts] for group in groups])
        if not self.tasks.judged:
            return found, {}
        failed = float(sum(x is None for own in verdicts for x in own.values()))
        return found + list(map(rewards.win_rates, groups, longest, verdicts)), {"failed_judgements": failed}

    def _advantages(
        self, groups: Sequence[Group], found: np.ndarray, lengths: Sequence[ReferenceLength], step: int
    ) -> tuple[list, dict]:
        figures = {}
        if budget := self.cfg.budget_at(step, self.tasks.config.steps):
            over = np.array(
                [rewards.over_budget(g, budget * u.effort) for g, u in zip(groups, lengths, strict=True)]
            )
            found = np.where(over, -1.0, found)
            figures = {"budget": budget, "over_budget": over.mean()}
        return list(map(rewards.advantages, groups, found)), figures

    def teacher_scores(self, groups: Sequence[Group]) -> responses.Scores:
        at_once = max(1, self.train.batch_size // max(self.train.microbatches, len(self.tasks.items)))
        return responses.teacher_scores(groups, self.frozen.fetch, self.train.seq_len, at_once)

    def take(self, step: int, model: Callable[[], Model]) -> tuple[Responses, dict[str, Any]]:
        """The responses to the first prompts that are done, and their fields of `metrics.jsonl`."""
        self._top_up()
        if self.tasks.reference:
            self._measure_reference(self.tasks.reference, step)
        counts = self.sampler.engine.counts
        counts.clear()
        try:
            self.sampler.sample(
                as_policy(model()), list(self.groups.values()), self.prompts, lent_bytes=self.lent_bytes
            )
        except NotFinite:
            self.skip()
            vision = self.tasks.config.model.vision if self.cfg.images else None
            return responses.not_finite(vision, self.train.batch_size, self.train.seq_len), {}
        serials = [serial for serial, group in self.groups.items() if group.done][: self.prompts]
        groups = [self.groups.pop(serial) for serial in serials]
        lengths = [self.lengths.pop(serial, ReferenceLength(math.inf, math.inf)) for serial in serials]
        scores, figures = self._score(groups, lengths)
        figures = responses.figures(groups) | figures
        if figures["failed_rollouts"] == self.train.batch_size:
            raise K3Error(f"Every rollout of step {step} failed. The last: {self.sampler.calls.last_failure}")
        figures["paused_rollouts"] = sum(
            x.status == "running" for g in self.groups.values() for x in g.rollouts
        )
        figures["prefix_hits"] = counts["reused"] / max(counts["prefilled"] + counts["reused"], 1)
        distils = self.tasks.config.distill.teachers
        signals, more = (
            (self.teacher_scores(groups), {}) if distils else self._advantages(groups, scores, lengths, step)
        )
        self.next_batch += 1
        batch = responses.as_batch(groups, signals, self.train.seq_len)
        self._idle = 0 if np.abs(batch.signal).max() > NO_ADVANTAGE else self._idle + 1
        if self._idle == _IDLE_STEPS:
            log.warning(
                f"For {_IDLE_STEPS} steps, the responses to each prompt have had equal rewards, so nothing "
                "was learnt. RL needs problems that the model solves sometimes, and not always."
            )
        return batch, figures | more

    def evaluate(self, model: Model) -> dict[str, Any]:
        """On held-out problems, at temperature 1. Each task counts alike."""
        policy, limit, by_task = as_policy(model), self.tasks.config.eval.batches * self.train.batch_size, {}
        for task in self.tasks.items:
            try:
                groups = responses.try_out(self.sampler, policy, task, limit)
            except NotFinite:  # The next steps will be bad, and roll back.
                return {}
            if groups:
                by_task[task.name] = responses.figures(groups)
                if task.teacher:
                    by_task[task.name]["teacher_kl"] = responses.kl_to_teacher(
                        groups, self.teacher_scores(groups)
                    )
        overall = {
            f"eval_{name}": float(np.mean(known))
            for name in ("reward", "response_length", "teacher_kl")
            if (known := [own[name] for own in by_task.values() if own.get(name) is not None])
        }
        return overall | {"eval_sources": by_task} if by_task else {}
