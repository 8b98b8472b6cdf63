"""Turns, tools, pauses and rewards, with an engine that recites a script."""

import dataclasses
import json
import math
import pathlib
import types

import jax
import numpy as np
import pytest

from k3train.chat import xtml
from k3train.config.posttrain import RlConfig
from k3train.inference.request import Request
from k3train.objectives.rl import responses, rewards, teachers
from k3train.objectives.rl.environment import Environment
from k3train.objectives.rl.iterator import _from_version_1
from k3train.objectives.rl.policy import policy_losses
from k3train.objectives.rl.rollouts import Context, Group, Rollout
from k3train.objectives.rl.sampler import Sampler
from k3train.objectives.rl.tasks import Task
from k3train.objectives.rl.workers import Result
from k3train.tokenizers.base import ByteTokenizer

BYTES = ByteTokenizer()
TOOLS = [{"type": "function", "function": {"name": "get"}}]
USER = {"role": "user", "content": "q"}


def task(agentic=True, **keys):
    return Task(Environment(pathlib.Path("e.py"), {}, TOOLS, True, False, agentic), BYTES, **keys)


def reply(content="", thinking="", call=None, tool="get"):
    calls = [{"type": "function", "function": {"name": tool, "arguments": {"key": call}}}] if call else []
    return {"role": "assistant", "reasoning_content": thinking, "content": content, "tool_calls": calls}


def spoken(message):
    return xtml.render(BYTES, [message]).ids.tolist()[len(xtml.render_turns(BYTES, [])) :]


class Reciter:
    """Every request says one token of its seed's script at each step, with log-probability -1 a load."""

    def __init__(self, *scripts):
        self.scripts, self.running, self.loads = [list(script) for script in scripts], [], 0

    def load(self, model, lent_bytes):
        self.loads += 1

    def unload(self):
        self.running = []

    def submit(self, ids, params, images):
        self.running.append(Request(list(ids), params))
        return self.running[-1]

    def step(self):
        self.running = [request for request in self.running if not request.done]
        for request in self.running:
            request.append(self.scripts[request.params.seed].pop(0), -self.loads)
        return list(self.running)


def run_calls(calls):
    def answer(call):
        if call.function == "run_tool":
            return Result(error="boom") if call.arguments[3]["key"] == "bad" else Result("<|sep|>42")
        content = call.arguments[1][-1]["content"]
        return Result(error="boom") if content == "bad" else Result(float(content == "42"))

    return lambda: list(map(answer, calls))


def sampler(*scripts, **keys):
    found = Sampler(RlConfig(**keys), BYTES, 8, 700, run_calls)
    found.engine = Reciter(*scripts)
    return found


def group(*keys, **how):
    return Group(task(**how), {"prompt": "q"}, [Rollout(key) for key in keys])


def test_a_row_is_the_conversation_as_sft_renders_it_and_only_sampled_tokens_count():
    turns = [reply(thinking="hm", call="a"), reply("42", "so")]
    ours, one = sampler(spoken(turns[0]) + spoken(turns[1])), group(0)
    ours.sample(None, [one], 1)
    ours.verify([one])
    result = {"role": "tool", "name": "get", "content": "<|sep|>42"}
    (rollout,) = one.rollouts
    assert (rollout.replies, rollout.score, rollout.thinking) == ([turns[0], result, turns[1]], 1, 4)
    batch, want = (
        responses.as_batch([one], [[0.5]], 700),
        xtml.render(BYTES, [USER, *rollout.replies], tools=TOOLS),
    )
    assert batch.inputs[batch.segment_ids > 0].tolist() == want.ids.tolist()
    assert batch.targets[batch.weights > 0].tolist() == spoken(turns[0]) + spoken(turns[1])
    np.testing.assert_array_equal(batch.old_log_probs, -batch.weights)
    np.testing.assert_array_equal(batch.signal, 0.5 * batch.weights)


def test_each_way_to_go_wrong_costs_one_rollout():
    scripts = {
        "answered": spoken(reply("42")),
        "failed": spoken(reply(call="bad")),
        "failed ": spoken(reply("bad")),
        "malformed": spoken(reply("42"))[3:],
        "malformed ": spoken(reply(call="a", tool="other")),
        "unfinished": spoken(reply("x" * 400)),
        "unfinished ": spoken(reply(call="a")) * 2,
    }
    ours, one = sampler(*scripts.values(), max_turns=2, max_tokens=350), group(*range(7))
    ours.sample(None, [one], 1)
    ours.verify([one])
    assert [x.status for x in one.rollouts] == [name.strip() for name in scripts] and ours.calls.failures == 2
    figures = responses.figures([one])
    assert (figures["reward"], figures["failed_rollouts"], figures["unanswered"]) == (0.2, 2, 0.8)
    found = rewards.advantages(one, [x.score for x in one.rollouts])
    np.testing.assert_allclose(found, [0.8, 0, 0, -0.2, -0.2, -0.2, -0.2])
    assert responses.as_batch([one], [found], 700).segment_ids.any(1).tolist() == [1, 0, 0, 1, 1, 1, 1]


def test_a_paused_rollout_keeps_the_log_probabilities_that_it_was_sampled_with():
    short, long = spoken(reply("42")), spoken(reply("42", "x" * 30))
    ours, groups = sampler(short, long, short, short), [group(0, 1), group(2, 3)]
    ours.sample(None, groups, 1)
    start = len(groups[0].prompt.ids)
    assert [each.done for each in groups] == [False, True]
    assert groups[0].rollouts[1].contexts[0].ids[start:] == long[: len(short)]
    groups[0].rollouts = [
        Rollout.from_json(json.loads(json.dumps(dataclasses.asdict(x)))) for x in groups[0].rollouts
    ]
    ours.sample(None, groups[:1], 1)
    resumed = groups[0].rollouts[1]
    assert (resumed.contexts[0].ids[start:], resumed.status, resumed.thinking) == (long, "answered", 30)
    assert resumed.contexts[0].log_probs[start:] == [-1] * len(short) + [-2] * 30


def test_a_paused_rollout_of_version_1_goes_on():
    first, second = spoken(reply(call="a")), spoken(reply("42", "so"))
    result = {"role": "tool", "name": "get", "content": "<|sep|>42"}
    shown, one = xtml.render_turns(BYTES, [result]).tolist(), group()
    saved = {"key": 0, "ids": first + shown + second[:1], "turn_start": len(first + shown), "thinking": 0}
    saved |= {"log_probs": [-7] * len(first) + [None] * len(shown) + [-7], "status": "running", "score": 0}
    one.rollouts = [Rollout.from_json(_from_version_1(one, saved | {"replies": [reply(call="a"), result]}))]
    sampler(second[1:]).sample(None, [one], 1)
    batch = responses.as_batch([one], [[1]], 700)
    assert one.rollouts[0].replies[-1] == reply("42", "so")
    assert batch.targets[batch.weights > 0].tolist() == first + second
    assert batch.old_log_probs[batch.weights > 0].tolist() == [-7] * (len(first) + 1) + [-1] * len(second[1:])


@pytest.mark.parametrize("steps", [0, 24])
def test_decoding_goes_on_while_a_tool_runs(steps):
    calling, seen = spoken(reply(call="a")), []
    ours = sampler(calling + spoken(reply("42")), spoken(reply("42", "x" * 300)), tool_steps=steps)

    def start(calls):
        seen.append(len(ours.engine.scripts[1]))
        return lambda: seen.append(len(ours.engine.scripts[1])) or run_calls(calls)()

    ours.calls._start = start
    ours.sample(None, [one := group(0, 1)], 1)
    assert steps <= seen[0] - seen[1] < steps + 8 and [x.status for x in one.rollouts] == ["answered"] * 2


def finished(*rollouts, **how):
    """From each one's status, score, thinking and length."""
    made = [
        Rollout(0, [Context([1] * n, [-1.0] * n)], 0, [], thinking, *ending)
        for *ending, thinking, n in rollouts
    ]
    return Group(task(**how), {"prompt": "q"}, made)


def test_budgets_count_thinking_or_everything_and_come_from_the_best_responses():
    rollouts = (
        ("answered", 1, 10, 30),
        ("answered", 1, 20, 50),
        ("answered", 0, 0, 5),
        ("unfinished", 0, 90, 90),
    )
    general, agentic = finished(*rollouts, agentic=False), finished(*rollouts)
    assert rewards.reference_length(general) == (15, 40) and rewards.reference_length(agentic) == (40, 40)
    assert rewards.floored([(0, 40), (30, 4), (30, 16)]) == [(10, 40), (30, 10), (30, 16)]
    assert rewards.over_budget(general, 20) == [False, False, False, True]
    assert rewards.over_budget(agentic, 20) == [True, True, False, True]
    cfg = RlConfig(budget=1.0, budget_start=3.0, anneal_steps=10)
    assert [cfg.budget_at(step, 99) for step in (0, 5, 10, 50)] == [3, 2, 1, 1]


def test_a_verbose_response_loses_whatever_the_judge_would_say():
    lengths = ("answered", 10), ("answered", 11), ("answered", 12), ("answered", 99), ("failed", 1)
    one = finished(*((status, 0, 0, length) for status, length in lengths))
    pairs = rewards.pairs_to_judge(one, 20)
    assert sorted(map(sorted, pairs)) == [[0, 1], [0, 2], [1, 2]] and len({a for a, _ in pairs}) == 3
    longer_wins = {(a, b): float(a > b) for a, b in pairs}
    np.testing.assert_allclose(rewards.win_rates(one, 20, longer_wins)[:4], [1 / 3, 2 / 3, 1, 0])
    np.testing.assert_allclose(rewards.win_rates(one, 20, longer_wins | {(0, 1): None})[:4], [0.5, 0.5, 1, 0])


def test_each_teacher_scores_its_own_responses_without_the_effort(monkeypatch):
    ids, seen = spoken(reply("42")), []
    groups = [group(0, effort="low", teacher=name) for name in "aba"]
    sampler(ids * 3).sample(None, groups[:1], 1)
    for each in groups:
        each.rollouts = groups[0].rollouts

    def log_probs(model, batch, at_once):
        seen.append((model.name, len(batch.inputs), "effort" in BYTES.decode(batch.inputs[0])))
        return batch.targets * {"a": 1.0, "b": 2.0}[model.name]

    monkeypatch.setattr(teachers, "log_probs", log_probs)
    scores = responses.teacher_scores(groups, lambda name: types.SimpleNamespace(name=name), 700, 4)
    assert seen == [("a", 2, False), ("b", 1, False)]
    batch = responses.as_batch(groups, scores, 700)
    assert "effort" in BYTES.decode(batch.inputs[0])
    np.testing.assert_array_equal(batch.signal, batch.targets * batch.weights * [[1], [2], [1]])


@pytest.mark.parametrize("advantage", [-1.5, 1.5])
@pytest.mark.parametrize("ratio", [1e-30, 0.49, 0.51, 1.0, 1.99, 2.01, 1e30])
def test_the_mask_is_two_sided_whatever_the_sign_and_the_penalty_is_not_masked(ratio, advantage):
    loss, slope = jax.value_and_grad(policy_losses, 1)(RlConfig(), math.log(ratio), advantage)
    assert -loss == pytest.approx(min(max(ratio, 0.5), 2) * advantage - 0.01 * math.log(ratio) ** 2, rel=1e-5)
    assert -slope == pytest.approx((0.5 < ratio < 2) * ratio * advantage - 0.02 * math.log(ratio), rel=1e-5)
