"""A program to write alone. Its score is of the source that is left, built anew and run on hidden cases."""

import itertools
import random
from collections.abc import Callable
from typing import Any, NamedTuple

from k3train.agents.families.generating import Problem, generator
from k3train.agents.sandbox.base import SandboxUnavailable
from k3train.agents.tools import ToolError, tool
from k3train.agents.world import Solution, Workspace, clipped

MAX_TURNS, COMMANDS, SUBMISSIONS, SUBMISSION_COST, MOST_BYTES = 24, 12, 3, 0.05, 2000
PUBLIC_CASES, HIDDEN_CASES = 3, 20
Case = tuple[list[int], list[int]]


class Stage(NamedTuple):
    """In words, in Python, and in C on `v[0..n)`; with the constants a and b."""

    text: str
    apply: Callable[[list[int], int, int], list[int]]
    code: str


_EACH = "for (i = 0; i < n; i++) "
STAGES = [
    Stage(
        "multiply each by {a} and add {b}",
        lambda v, a, b: [x * a + b for x in v],
        _EACH + "v[i] = v[i] * {a} + {b};",
    ),
    Stage(
        "add {b} to each, and keep those that {a} does not divide",
        lambda v, a, b: [x + b for x in v if (x + b) % a],
        "m = 0; " + _EACH + "if ((v[i] + {b}) % {a}) v[m++] = v[i] + {b}; n = m;",
    ),
    Stage(
        "replace each by the sum of itself and all before it, modulo {b}",
        lambda v, a, b: [x % b for x in itertools.accumulate(v)],
        "t = 0; " + _EACH + "{{ t += v[i]; v[i] = t % {b}; }}",
    ),
    Stage(
        "replace each by {b} plus the largest of itself and the {a} before it, or as many as there are",
        lambda v, a, b: [b + max(v[max(0, i - a) : i + 1]) for i in range(len(v))],
        "for (i = n - 1; i >= 0; i--) {{ for (m = i - 1; m >= 0 && m >= i - {a}; m--) if (v[m] > v[i]) "
        "v[i] = v[m]; v[i] += {b}; }}",
    ),
]
_MAIN = """\
#include <stdio.h>
int main(void) {{
    long long v[100], t;
    int n = 0, i, m;
    while (scanf("%lld", &v[n]) == 1) n++;
    {stages}
    for (i = 0; i < n; i++) printf("%lld\\n", v[i]);
    return 0;
}}
"""
# Only inputs go into the sandbox, so the program has no answer to find.
_CHECK = "for f in *.in; do timeout 1 ./program < $f 2>/dev/null | head -c 9999 > ${f%in}out; done"


def _result(stages: list[Any], numbers: list[int]) -> list[int]:
    for at, a, b in stages:
        numbers = STAGES[at].apply(numbers, a, b)
    return numbers


def _draw(rng: random.Random, level: int) -> Problem:
    stages = [(at, rng.randint(2, 9), rng.randint(11, 499)) for at in rng.sample(range(len(STAGES)), level)]
    if len(set(_result(stages, rng.sample(range(1000), 20)))) < 3:  # One stage may leave nothing to the next.
        return _draw(rng, level)
    steps = "; then ".join(STAGES[at].text.format(a=a, b=b) for at, a, b in stages)
    prompt = (
        "Objective: a program that reads up to 40 integers from 0 to 999 on standard input, and does this: "
        f"{steps}. It prints the results, one on each line.\nConstraints: it is all in main.c, of at most "
        f"{MOST_BYTES} bytes, and is built with `cc main.c`.\nBudget: {COMMANDS} shell commands, and "
        f"{SUBMISSIONS} submissions to the public verifier, each of which costs {SUBMISSION_COST:.0%} of "
        "the reward. What counts is main.c as you leave it, on hidden cases."
    )
    return {"prompt": prompt, "stages": stages, "seed": rng.getrandbits(48), "identity": steps}


problems = generator(_draw)


def _lines(numbers: list[int]) -> bytes:
    return "".join(f"{x}\n" for x in numbers).encode()


class Project(Workspace):
    skills = {
        "testing": "Checking a program without spending a submission.\n"
        "`cc main.c && ./a.out < examples/0.in | diff - examples/0.out` prints nothing if it passes."
    }

    def cases(self, kind: str, count: int) -> list[Case]:
        rng, found = random.Random(f"{self.problem['seed']} {kind}"), list[Case]()
        while len(found) < count:
            given = [rng.randrange(1000) for _ in range(rng.randint(5, 8 if kind == "public" else 40))]
            result = _result(self.problem["stages"], given)
            found += [(given, result)] * bool(result)
        return found

    def setup(self) -> None:
        self.state.update(commands=0, submissions=0)
        for number, case in enumerate(self.cases("public", PUBLIC_CASES)):
            for suffix, numbers in zip(("in", "out"), case, strict=True):
                self.sandbox.write(f"examples/{number}.{suffix}", _lines(numbers))

    def _spend(self, name: str, most: int) -> None:
        if self.state[name] == most:
            raise ToolError(f"all {most} {name} are spent")
        self.state[name] += 1

    @tool
    def shell(self, command: str) -> str:
        """Runs a command in the working folder, which has examples/. It counts against the budget."""
        self._spend("commands", COMMANDS)
        return super().shell(command)

    def _failures(self, cases: list[Case]) -> list[str]:
        """What is wrong with each case that fails."""
        if (source := self.file("main.c")) is None or len(source) > MOST_BYTES:
            return [f"There must be a main.c of at most {MOST_BYTES} bytes."] * len(cases)
        with self.fresh_sandbox() as fresh:
            fresh.write("main.c", source)
            if (build := fresh.run("cc main.c -o program")).code == 127:
                raise SandboxUnavailable("autonomous needs a C compiler, cc, in the sandbox.")
            if build.code:
                return [f"It does not build:\n{clipped(build.output, 1500)}"] * len(cases)
            for number, (given, _) in enumerate(cases):
                fresh.write(f"{number}.in", _lines(given))
            fresh.run(_CHECK)
            failures = []
            for number, (given, want) in enumerate(cases):
                try:
                    found = fresh.read(f"{number}.out")
                except FileNotFoundError:
                    found = b""
                if found.split() != _lines(want).split():
                    failures.append(
                        f"For {given} it must print {want}, and printed "
                        f"{found[:200].decode(errors='replace')!r}."
                    )
        return failures

    @tool
    def submit(self) -> str:
        """Has the public verifier build main.c, run it on the examples, and say what is wrong."""
        self._spend("submissions", SUBMISSIONS)
        return next(iter(self._failures(self.cases("public", PUBLIC_CASES))), "All the examples pass.")

    def score(self, answer: str) -> float:
        passed = 1 - len(self._failures(self.cases("hidden", HIDDEN_CASES))) / HIDDEN_CASES
        return passed * (1 - SUBMISSION_COST * self.state["submissions"])

    def solve(self) -> Solution:
        stages = "\n    ".join(STAGES[at].code.format(a=a, b=b) for at, a, b in self.problem["stages"])
        yield "write_file", {"path": "main.c", "text": _MAIN.format(stages=stages)}
        yield "shell", {"command": "cc main.c && ./a.out < examples/0.in | diff - examples/0.out"}
        return "main.c is written, and passes the first example."
