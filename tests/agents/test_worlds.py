"""Worlds and plain environments as users write them, played at a scripted endpoint."""

import json
import pathlib

import pytest

from k3train.agents import episode
from k3train.cli.main import main
from k3train.objectives.rl.environment import open_environment
from tests.agents.needs import sandboxed
from tests.agents.playing import play
from tests.synthesis.endpoint import serving

PROBLEMS = "\ndef problems(split): return [{'prompt': f'{split} {n}'} for n in range(12)]\n"
SHOP = """
from k3train.agents import Limits, Workspace, tool

class WORLD(Workspace):
    limits = Limits(seconds=3)

    @tool
    def buy(self):
        self.state["bought"] = True

    def score(self, answer):
        return self.state.get("bought", 0)

    def solve(self):
        yield "buy", {}
"""


@pytest.fixture
def rollout(tmp_path, monkeypatch, capsys):
    """From an environment's code and flags, the figures; or if it is to fail, the message."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(tmp_path)

    def run(source, *words, code=0):
        pathlib.Path("own.py").write_text(source + PROBLEMS)
        assert main(["rollout", "--environment", "own.py", *map(str, words), "--json"]) == code
        out, err = capsys.readouterr()
        return err if code else json.loads(out)

    return run


def said(**message):
    return 200, json.dumps(
        {"choices": [{"message": {"role": "assistant"} | message, "finish_reason": "stop"}]}
    )


def test_a_solver_need_not_return_anything(rollout):
    assert rollout(SHOP, "--solver", "--limit", 1, "--out", "a.jsonl")["reward"] == 1


@sandboxed
def test_an_endless_command_is_punished_even_if_it_outlasts_the_timeout(rollout):
    call = {
        "id": "1",
        "type": "function",
        "function": {"name": "shell", "arguments": '{"command": "sleep 99"}'},
    }
    with serving(lambda body: said(tool_calls=[call])) as server:
        found = rollout(
            SHOP, *server.flags, "--limit", 1, "--harness", "plain", "--timeout", 2.5, "--show", 1
        )
    assert found["shown"][0]["status"] == "stopped"


def test_calls_after_a_replys_time_is_up_are_not_made_and_the_episode_goes_on(tmp_path, monkeypatch):
    (tmp_path / "shop.py").write_text(SHOP + PROBLEMS)
    clock = iter(range(0, 999, 2))
    monkeypatch.setattr(episode, "time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    found = play(tmp_path / "shop.py", {"prompt": "Buy."}, [[("buy", {})] * 3])
    assert found.score == 1 and ["not made" in x for x in found.results] == [False, False, True]


def test_a_plain_verifier_gets_the_real_replies_and_may_have_a_constant_named_world(rollout):
    source = "WORLD = ['..#']\ndef verify(problem, replies): return replies[-1]['reasoning_content'] == 'Hm.'"
    with serving(lambda body: said(content="a", reasoning_content="Hm.")) as server:
        assert rollout(source, *server.flags)["reward"] == 1 and not open_environment("own.py").has_world


def test_a_refused_request_costs_its_episode_and_is_never_taken_for_a_score(rollout):
    with serving(lambda body: (400, '"no"') if "test 11" in str(body) else "Done.") as server:
        assert rollout(SHOP, *server.flags, "--workers", 1)["failed_rollouts"] == 1
        server.answer = lambda body: (400, '"max_tokens is past the context"')
        assert "Every episode failed" in rollout(SHOP, *server.flags, code=1)
