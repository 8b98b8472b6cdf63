"""`rollout --endpoint` and `--solver`, through real workers. The endpoint is k3train's own server."""

import json

import pytest

from k3train.agents.endpoint import _messages
from k3train.agents.playing import Context
from k3train.agents.tools import Picture, as_content
from k3train.chat import xtml
from k3train.cli.main import main
from k3train.data.formats.chat_records import read_conversation
from tests.agents.needs import sandboxed
from tests.agents.playing import reply
from tests.conftest import ROOT
from tests.data.test_xtml import BYTES, tokens
from tests.serve.servers import KEY, reciting


@pytest.fixture
def rollout(capsys):
    def run(*words, code=0):
        assert main(["rollout", *map(str, words), "--json"]) == code
        out, err = capsys.readouterr()
        return err if code else json.loads(out)

    return run


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_the_solvers_episodes_are_data_to_fine_tune_on(rollout, tmp_path):
    (tmp_path / "short.yaml").write_text("modules: [command_line, {summarise: {characters: 900}}]")
    words = ["--environment", "company:3", "--solver", "--limit", 8, "--out", tmp_path / "a.jsonl"]
    words += ["--harness", "direct", "--harness", tmp_path / "short.yaml", "--samples", 2]
    assert rollout(*words)["reward"] == 1
    found = records(tmp_path / "a.jsonl")
    by_episode = {x["episode"]: x["harness"] for x in found}
    assert len(found) > 20 and len(set(by_episode.values())) == 2
    assert all(by_episode[n] == by_episode[n + 1] for n in range(1, 17, 2))
    assert all(xtml.render(BYTES, **read_conversation(record)).scored.any() for record in found)
    assert (tmp_path / "a.html").read_text().count('class="episode"') == 16
    assert "is there already" in rollout(*words, code=2) and records(tmp_path / "a.jsonl") == found


CALL = (
    '</think><response></response><tools><call tool="get" index="1"><argument key="key" type="string">x'
    "</argument></call></tools></message>"
)


def test_a_model_at_an_endpoint_plays_a_plain_environment(rollout, monkeypatch, tmp_path):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with reciting(monkeypatch) as server:
        words = [
            "--environment",
            "lookup",
            "--endpoint",
            server.url,
            "--model",
            "m",
            "--limit",
            1,
            "--show",
            1,
        ]
        monkeypatch.setenv("OPENAI_API_KEY", "wrong")
        assert "401" in rollout(*words, "--out", tmp_path / "a.jsonl", code=2) and not list(
            tmp_path.iterdir()
        )
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        server.model.script = tokens(CALL)
        found = rollout(*words, "--max-turns", 2)
        assert (found["unanswered"], found["response_length"]) == (1, 2 * len(tokens(CALL)))
        assert "no such key" in BYTES.decode(server.model.asked[-1].tokens)
        for flags in ([], ["--max-tokens", 3]):  # The context fills, and a reply is cut off.
            assert rollout(*words, *flags)["shown"][0]["status"] == "unfinished"

        server.model.script = [*b"<script>alert(1)", *tokens("</think><response>7</response></message>")]
        found = rollout(*words, "--out", tmp_path / "a.jsonl")
        assert (found["unanswered"], found["failed_rollouts"]) == (0, 0)
        assert records(tmp_path / "a.jsonl")[0]["thinking"] and KEY not in (tmp_path / "a.jsonl").read_text()
        assert "&lt;script&gt;" in (page := (tmp_path / "a.html").read_text()) and "<script" not in page


def test_the_images_of_results_follow_in_a_users_message():
    results = [{"role": "tool", "name": "f", "content": x} for x in (as_content(["a", Picture(b"p")]), "b")]
    calls, first, second, shown = _messages(Context([], [reply([("f", {}), ("f", {})]), *results], 0))
    assert [x["id"] for x in calls["tool_calls"]] == [first["tool_call_id"], second["tool_call_id"]]
    assert (first["content"], shown) == ("a[image]", {"role": "user", "content": results[0]["content"][1:]})


def test_with_no_sandbox_the_run_stops(rollout, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "bubblewrap" in rollout("--environment", "visual", "--solver", "--limit", 1, code=1)


@sandboxed
def test_the_manuals_world(rollout, tmp_path):
    manual = (ROOT / "docs/agents.md").read_text()
    (tmp_path / "shop.py").write_text(manual.split("```python")[1].partition("```")[0])
    assert rollout("--environment", tmp_path / "shop.py", "--solver")["reward"] == 1


BROKEN = """
from k3train.agents import Limits, Workspace

class WORLD(Workspace):
    limits = Limits(seconds=60, output=100)

    def score(self, answer):
        return 1 / int(self.sandbox.run("cat n").output)

    def solve(self):
        yield "shell", {"command": self.problem["prompt"]}
        return ""

def problems(split):
    return [{"prompt": x} for x in ("echo 1 > n", "echo 0 > n", "seq 999", "echo 2 > n")]
"""


@sandboxed
def test_a_limit_scores_nothing_and_a_broken_verifier_is_left_out(rollout, tmp_path):
    (tmp_path / "own.py").write_text(BROKEN)
    found = rollout("--environment", tmp_path / "own.py", "--solver", "--split", "train", "--show", 4)
    assert [x["status"] for x in found["shown"]] == ["answered", "failed", "stopped", "answered"]
    assert (found["reward"], found["failed_rollouts"]) == (0.5, 1)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "give one of"),
        (["runs/a", "--solver"], "give one of"),
        (["runs/a", "--out", "a.jsonl"], "--out: has no effect with SRC"),
        (["--solver", "--seq-len", 9], "--seq-len: has no effect"),
        (["--endpoint", "localhost:8000", "--model", "m"], "must be a URL"),
        (["--solver", "--harness", "none"], "nor one of delegating"),
        (["--solver", "--environment", "company:9"], "1, 2 or 3"),
    ],
)
def test_bad_flags_are_refused(rollout, words, message):
    assert message in rollout("--environment", "company", *words, code=2)
