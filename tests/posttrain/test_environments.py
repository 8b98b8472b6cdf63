"""Users' environments: reading them, and surviving their code."""

import contextlib
import textwrap

import pytest

from k3train.errors import InputError
from k3train.objectives.rl.environment import open_environment
from k3train.objectives.rl.tasks import Task
from k3train.objectives.rl.workers import Call, Result, Workers
from k3train.tokenizers.base import ByteTokenizer

GOOD = "def problems(split): return [{'prompt': 'hi'}]\ndef verify(problem, replies): return 1\n"


def write(folder, text):
    (folder / "mine.py").write_text(textwrap.dedent(text))
    return str(folder / "mine.py")


def test_a_call_that_goes_wrong_costs_only_itself(tmp_path):
    (tmp_path / "neighbour.py").write_text("HALF = 0.5")
    path = write(
        tmp_path,
        """
        import os, re, sys
        import neighbour

        def verify(how):
            print("chatter")
            if how == "raise": {}["missing"]
            if how == "spin": re.match("(a+)+$", "a" * 99 + "b")
            if how == "exit": sys.exit(3)
            if how == "crash": os._exit(1)
            if how == "read": return len(sys.stdin.read())
            return {"fine": neighbour.HALF, "nan": float("nan"), "large": 2, "none": None}[how]
        """,
    )
    troubles = ["raise", "spin", "exit", "crash", "nan", "large", "none"]
    calls = [Call(path, "verify", [how]) for trouble in troubles for how in (trouble, "fine", "read")]
    with contextlib.closing(Workers(2, 3)) as workers:
        results = workers.run(calls)
    assert results[1::3] == [Result(0.5)] * 7 and results[2::3] == [Result(0.0)] * 7
    errors = dict(zip(troubles, (result.error for result in results[::3]), strict=True))
    assert all(errors.values())
    assert "line 7: KeyError" in errors["raise"] and "took more than 3 s" in errors["spin"]
    assert "ended its process" in errors["crash"] and "from 0 to 1" in errors["large"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "defines no problems"),
        ("def problems(split): return []", "neither verify"),
        (GOOD + "TOOLS = [{'name': 'x'}]", "both TOOLS and run_tool"),
        (GOOD + "def problems(split): return []", "gives none"),
        (GOOD + "TOOLS = {'name': 'x'}", "a list of dicts"),
        (GOOD + "1 / 0", "line 3: ZeroDivisionError"),
        (GOOD + "def problems(split): return [{'prompt': 'a', 'x': {1}}]", "not JSON serializable"),
        (GOOD + "def problems(split): return ['hi']", "problem 0 of 'train' has a bad prompt"),
        (GOOD + "def problems(split): return [{'prompt': [{'content': 'a'}]}]", "has a bad prompt"),
        (GOOD + "def problems(split): return [{'prompt': 'a' * 99}]", r"no room in train.seq_len \(128\)"),
    ],
)
def test_a_bad_environment_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        Task(open_environment(write(tmp_path, text)), ByteTokenizer()).check(128, "train.seq_len")


def test_each_environment_has_its_own_neighbours_and_prints_to_standard_error(tmp_path, capsys):
    text = """
        import shared
        print("chatter")
        def problems(split): return [{"prompt": [{"from": "human", "value": str(shared.SCORE)}]}]
        def verify():
            import shared
            return shared.SCORE
        """
    for score in "01":
        (tmp_path / score).mkdir()
        (tmp_path / score / "shared.py").write_text(f"SCORE = {score}")
    paths = [write(tmp_path / score, text) for score in "01"]
    for score, path in zip("01", paths, strict=True):
        task = Task(open_environment(path), ByteTokenizer())
        assert task.prompt(task.environment.problems["test"][0]) == task.prompt({"prompt": score})
    assert not capsys.readouterr().out
    with contextlib.closing(Workers(1, 30)) as workers:
        assert [x.value for x in workers.run([Call(path, "verify", []) for path in paths * 2])] == [
            0,
            1,
            0,
            1,
        ]


def test_a_result_that_cannot_be_tokenised_is_a_failure(tmp_path):
    with contextlib.closing(Workers(1, 30)) as workers:
        (result,) = workers.run([Call(write(tmp_path, "def run_tool(): return chr(0xDC80)"), "run_tool", [])])
    assert "surrogates" in result.error


def test_an_unknown_name_lists_the_shipped_ones():
    with pytest.raises(InputError, match="one of .*lookup, sorting, sums"):
        open_environment("summs")


@pytest.mark.parametrize("name", ["sums", "sorting", "lookup"])
def test_shipped_environments_hold_problems_out_and_verify(name):
    environment = open_environment(name)
    train, test = ({problem["prompt"] for problem in each} for each in environment.problems.values())
    assert len(train) >= 2000 and len(test) == 400 and not train & test
    problem, path = environment.problems["test"][7], str(environment.path)
    given = problem["prompt"].split()[1]
    with contextlib.closing(Workers(1, 30)) as workers:
        if name == "lookup":
            asked = [Call(path, "run_tool", [problem, [], "get", {"key": key}]) for key in (given, "zzz")]
            answer, missing = (result.value for result in workers.run(asked))
            assert missing == "no such key"
        else:
            answer = str(sum(map(int, given[::2]))) if name == "sums" else "".join(sorted(given))
        scores = workers.run(
            [Call(path, "verify", [problem, [{"content": x}]]) for x in (answer, answer + "1")]
        )
    assert [score.value for score in scores] == [1, 0]


def test_the_policy_sees_nothing_but_the_prompt():
    task = Task(open_environment("lookup"), ByteTokenizer())
    problem = task.environment.problems["train"][0]
    assert task.prompt(problem) == task.prompt({"prompt": problem["prompt"], "answer": "other"})
