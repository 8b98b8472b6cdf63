"""A broken environment stops the run, and a test score is of problems that were not trained on."""

import dataclasses
import pathlib

import pytest

from k3train.errors import K3Error
from k3train.objectives.rl import responses
from k3train.objectives.rl.calls import Calls
from k3train.objectives.rl.environment import Environment
from k3train.objectives.rl.workers import Call, Result
from tests.posttrain.test_rollouts import group, reply, sampler, spoken, task


def test_a_verifier_that_always_raises_stops_the_first_step_though_some_responses_are_cut_off():
    ours, one = sampler(spoken(reply("bad")), spoken(reply("x" * 400)), max_tokens=350), group(0, 1)
    ours.sample(None, [one], 1)
    assert [x.status for x in one.rollouts] == ["answered", "unfinished"]
    with pytest.raises(K3Error, match="calls of verify failed"):
        ours.verify([one])


@pytest.mark.parametrize("function", ["verify", "judge", "run_tool"])
def test_a_function_that_has_worked_may_fail_but_not_for_good(function):
    ours = Calls(lambda calls: lambda: [Result(1.0, *call.arguments) for call in calls])
    good, bad = Call("e.py", function, []), Call("e.py", function, ["no route"])
    for calls in ([good], [bad] * 31, [bad, good], [bad] * 31):
        assert len(ours.run(calls)) == len(calls)
    with pytest.raises(K3Error, match=f"32 calls of {function} failed. The last: no route"):
        ours.run([bad])


def test_test_problems_that_are_trained_on_are_not_scored():
    problems = {"train": [{"prompt": x} for x in "abc"], "test": [{"prompt": x} for x in "cdae"]}
    own = dataclasses.replace(
        task(), environment=Environment(pathlib.Path("e.py"), problems, [], True, False, False)
    )
    ours = sampler()
    ours.sample = lambda *_: None
    assert [each.problem["prompt"] for each in responses.try_out(ours, None, own, None)] == ["d", "e"]
