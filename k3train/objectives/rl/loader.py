"""A step's batch, from the present weights: the prompts in flight, their rollouts and their rewards."""

import dataclasses
import logging
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from k3train.config.parse import differences
from k3train.errors import InputError, K3Error, NotFinite
from k3train.execution.model import Model
from k3train.objectives.rl import responses, rewards
from k3train.objectives.rl.policy import NO_ADVANTAGE, Responses
from k3train.objectives.rl.rewards import Usual
from k3train.objectives.rl.rollouts import Group, Rollout, Sampler
from k3train.objectives.rl.tasks import Tasks
from k3train.objectives.rl.teachers import Partners

# Covers the order of prompts and the keys of draws as well as the fields.
VERSION = 1
# The reference model is fetched once for this many steps' prompts.
_STEPS_AHEAD = 8
_IDLE_STEPS = 3

log = logging.getLogger(__name__)


class Practice:
    """Prompts are known by their serial number in the run."""

    def __init__(
        self, tasks: Tasks, sampler: Sampler, partners: Partners, saved: dict[str, Any] | None
    ) -> None:
        self.tasks, self.sampler, self.partners = tasks, sampler, partners
        self.cfg, self.train = tasks.config.rl, tasks.config.train
        self.prompts = self.train.batch_size // self.cfg.group_size
        self.next_batch = self.next_prompt = self._idle = 0
        self.groups: dict[int, Group] = {}
        self.usual: dict[int, Usual] = {}
        if saved is not None:
            self._resume(saved)

    def _settings(self) -> dict[str, Any]:
        """What the paused rollouts depend on."""
        return {
            "problems": ", ".join(f"{task.name} {task.environment.fingerprint}" for task in self.tasks.items),
            "rl": {"group_size": self.cfg.group_size, "thinking": self.cfg.thinking},
            "train": {"seed": self.train.seed, "seq_len": self.train.seq_len},
        }

    def position(self) -> dict[str, Any]:
        return {
            "rollouts_version": VERSION,
            "settings": self._settings(),
            "next_batch": self.next_batch,
            "next_prompt": self.next_prompt,
            "groups": [
                [n, [dataclasses.asdict(x) for x in group.rollouts]] for n, group in self.groups.items()
            ],
            "usual": [[serial, *usual] for serial, usual in self.usual.items()],
        }

    def _resume(self, saved: dict[str, Any]) -> None:
        if (version := saved.get("rollouts_version")) != VERSION:
            raise InputError(
                f"The checkpoint's rollouts have version {version}; this k3train reads {VERSION}."
            )
        self.next_batch, self.next_prompt = saved["next_batch"], saved["next_prompt"]
        self.sampler.is_resumed = True
        if changes := "".join(f"\n  {line}" for line in differences(saved["settings"], self._settings())):
            if not self.tasks.config.data.allow_change:
                raise InputError(
                    f"The rollouts are not those of the checkpoint:{changes}\nUndo that, or set "
                    "data.allow_change=true to drop its paused rollouts and go on."
                )
            log.warning(f"Dropping the paused rollouts, as data.allow_change asks:{changes}")
            return
        self.groups = {
            n: Group(*self.tasks.problem(n), [Rollout(**x) for x in own]) for n, own in saved["groups"]
        }
        self.usual = {serial: Usual(*usual) for serial, *usual in saved["usual"]}

    def skip(self) -> None:
        """Leaves out a batch's worth of prompts, earliest first."""
        self._top_up()
        for serial in list(self.groups)[: self.prompts]:
            del self.groups[serial]
            self.usual.pop(serial, None)
        self.next_batch += 1

    def _begin(self, serial: int, size: int, purpose: str) -> Group:
        return Group.begin(*self.tasks.problem(serial), size, purpose, self.train.seed, serial)

    def _top_up(self) -> None:
        while len(self.groups) < math.ceil(self.prompts / self.cfg.finish_fraction):
            self.groups[self.next_prompt] = self._begin(self.next_prompt, self.cfg.group_size, "train")
            self.next_prompt += 1

    def _measure_usual(self, reference: str, step: int) -> None:
        if missing := [serial for serial in self.groups if serial not in self.usual]:
            ahead = min(_STEPS_AHEAD - 1, self.tasks.config.steps - step) * self.prompts
            serials = [*missing, *range(self.next_prompt, self.next_prompt + ahead)]
            groups = [self._begin(serial, self.cfg.reference_samples, "usual") for serial in serials]
            self.sampler.sample(self.partners.fetch(reference), groups, len(groups))
            self.sampler.verify(groups)
            usual = rewards.floored([rewards.usual_lengths(group) for group in groups])
            self.usual |= dict(zip(serials, usual, strict=True))

    def _judge(self, groups: Sequence[Group], usual: Sequence[Usual]) -> list[np.ndarray]:
        longest = [each.length * (self.cfg.verbosity or math.inf) for each in usual]
        pairs = list(map(rewards.pairs_to_judge, groups, longest))
        calls = [
            group.call("judge", group.rollouts[a].replies, group.rollouts[b].replies)
            for group, own in zip(groups, pairs, strict=True)
            for a, b in own
        ]
        results = iter(self.sampler.run_calls(calls))
        verdicts = [{pair: next(results).value for pair in own} for own in pairs]
        return list(map(rewards.win_rates, groups, longest, verdicts))

    def _advantages(self, groups: Sequence[Group], usual: Sequence[Usual], step: int) -> tuple[list, dict]:
        found, figures = np.array([[rollout.score for rollout in group.rollouts] for group in groups]), {}
        if self.tasks.judged:
            before = self.sampler.failures
            found += self._judge(groups, usual)
            figures["failed_judgements"] = float(self.sampler.failures - before)
        if budget := self.cfg.budget_at(step, self.tasks.config.steps):
            over = np.array(
                [rewards.over_budget(g, budget * u.effort) for g, u in zip(groups, usual, strict=True)]
            )
            found, figures = (
                np.where(over, -1.0, found),
                figures | {"budget": budget, "over_budget": over.mean()},
            )
        return list(map(rewards.advantages, groups, found)), figures

    def teacher_scores(self, groups: Sequence[Group]) -> responses.Scores:
        at_once = max(1, self.train.batch_size // max(self.train.microbatches, len(self.tasks.items)))
        return responses.teacher_scores(groups, self.partners.fetch, self.train.seq_len, at_once)

    def batch(self, policy: Model, step: int) -> tuple[Responses, dict[str, Any]]:
        """The responses to the first prompts that are done, and their fields of `metrics.jsonl`."""
        self._top_up()
        if self.tasks.reference:
            self._measure_usual(self.tasks.reference, step)
        engine = self.sampler.engine
        prefilled, reused = engine.prefilled, engine.reused
        try:
            self.sampler.sample(policy, list(self.groups.values()), self.prompts)
        except NotFinite:
            self.skip()
            return responses.not_finite(self.train.batch_size, self.train.seq_len), {}
        prefilled, reused = engine.prefilled - prefilled, engine.reused - reused
        serials = [serial for serial, group in self.groups.items() if group.done][: self.prompts]
        groups = [self.groups.pop(serial) for serial in serials]
        usual = [self.usual.pop(serial, Usual(math.inf, math.inf)) for serial in serials]
        self.sampler.verify(groups)
        figures = responses.figures(groups)
        if figures["failed_rollouts"] == self.train.batch_size:
            raise K3Error(f"Every rollout of step {step} failed. The last: {self.sampler.last_failure}")
        figures["paused_rollouts"] = sum(
            x.status == "running" for g in self.groups.values() for x in g.rollouts
        )
        figures["prefix_hits"] = reused / max(prefilled + reused, 1)
        signals, more = (
            (self.teacher_scores(groups), {})
            if self.tasks.config.distill.teachers
            else self._advantages(groups, usual, step)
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

    def evaluate(self, policy: Model) -> dict[str, Any]:
        """On held-out problems, at temperature 1. Each task counts alike."""
        limit, by_task = self.tasks.config.eval.batches * self.train.batch_size, {}
        for task in self.tasks.items:
            if groups := responses.try_out(self.sampler, policy, task, limit):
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
