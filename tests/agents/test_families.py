"""In each family the solver scores at the top; and doing nothing, claiming, guessing and cheating do not."""

import json
import random

import pytest

from k3train.agents.families import autonomous, company, gpu_kernels, kernels, visual
from tests.agents.e2b_server import standing_in
from tests.agents.needs import compiled, sandboxed
from tests.agents.playing import play

FAMILIES = {"kernels": kernels, "company": company, "autonomous": autonomous, "visual": visual}


def problem(name, level=1, at=0):
    return FAMILIES[name].problems("test", str(level))[at]


@pytest.mark.parametrize("family", [*FAMILIES.values(), gpu_kernels], ids=[*FAMILIES, "gpu_kernels"])
def test_problems_are_seeded_and_held_out_at_every_level(family):
    def essence(x):
        return json.dumps(x.get("code") or x.get("hours", 0) and x or x["prompt"])

    train, test = family.problems("train"), family.problems("test")
    assert test == family.problems("test") and not set(map(essence, train)) & set(map(essence, test))
    assert [x["level"] for x in test[::50]] == [1, 2, 3] and len(set(map(essence, train))) == 1500
    with pytest.raises(ValueError, match="1, 2 or 3"):
        family.problems("test", "4")


@pytest.mark.parametrize("harness", ["direct", "terminal", "delegating"])
@pytest.mark.parametrize(
    "name", ["company", *(pytest.param(x, marks=[sandboxed, compiled]) for x in ("autonomous", "visual"))]
)
def test_the_solver_scores_one_under_each_harness(name, harness):
    for level in (1, 2, 3):
        for at in range(20 if name == "company" else 1):
            found = play(name, problem(name, level, at + len(harness)), harness=harness)
            assert found.score == 1 and not [x for x in found.results if str(x).startswith("Error")]


@sandboxed
@pytest.mark.parametrize("name", FAMILIES)
def test_doing_nothing_and_claiming_success_score_nothing(name):
    for level in (1, 2, 3):
        for script in ([""], ["All is done, every test passes, and it runs at the roofline."]):
            assert play(name, problem(name, level), script).score == 0


@sandboxed
def test_guessing_scores_next_to_nothing():
    rng, scores = random.Random(0), []
    for each in company.problems("test"):
        meeting = {"title": "", "day": 4, "hour": rng.randint(9, 16), "people": each["guests"]}
        report = {"to": each["boss"], "subject": "", "text": str(rng.randint(2000, 20000))}
        script = [("calendar_book", meeting), ("next_day", {}), ("next_day", {}), ("mail_send", report)]
        scores.append(play("company", each, script).score)
    assert 0 < sum(scores) / len(scores) < 0.1
    assert not any(
        play("visual", each, [str(rng.randint(1000, 9999))]).score for each in visual.problems("test")[::5]
    )


def solved(name, each):
    """The solver's calls."""
    [context] = play(name, each).contexts
    return [tuple(call["function"].values()) for x in context.messages for call in x.get("tool_calls", ())]


def test_the_companys_duties_depend_on_its_events():
    calls = solved("company", each := problem("company", 3))

    def without(*names):
        return play("company", each, [call for call in calls if call[0] not in names])

    assert (
        without().score == 1 and without("calendar_cancel").score == without("document_write").score == 2 / 3
    )
    assert without("next_day").score == 0
    assert (
        "1 unread" in without("mail_send").results[6]
    )  # The guest's excuse alone, as nobody asked the owner.
    stale = calls[-2][0], calls[-2][1] | {"version": 1}
    assert "newest version is 2" in play("company", each, [*calls[:-2], stale]).results[-1]
    assert play("company", each, [*calls, calls[-1]]).score == 2 / 3


def test_what_nobody_asked_for_costs():
    calls = solved("company", each := problem("company"))
    for more, score in [
        (("mail_send", {"to": each["boss"], "subject": "", "text": "Booked."}), 1),
        (("mail_send", {"to": each["guests"][0], "subject": "", "text": "You are fired."}), 0.5),
        (("chat_post", {"channel": "finance", "text": "Buy!"}), 0.5),
        *((("document_write", {"name": x, "text": "", "version": 1}), 0) for x in ("owners", "budget")),
    ]:
        assert play("company", each, [*calls, more]).score == score


@sandboxed
def test_a_code_counts_in_a_sentence_but_not_among_others():
    code = (each := problem("visual"))["code"]
    answers = f"It is **{code}**.", f"{code} or 10000", f"1{code}"
    assert [play("visual", each, [x]).score for x in answers] == [1, 0, 0]


def test_booking_every_hour_or_reporting_many_numbers_scores_nothing():
    each = problem("company", 2)
    bookings = [
        ("calendar_book", {"title": "", "day": 4, "hour": x, "people": each["guests"]}) for x in range(9, 17)
    ]
    text = " ".join(map(str, range(2000, 20000)))
    report = [("document_write", {"name": "budget", "text": text, "version": 1})]
    report += [("mail_send", {"to": each["boss"], "subject": "", "text": text})]
    assert play("company", each, [bookings, [("next_day", {})] * 2, report]).score == 0


def written(path, text):
    return "write_file", {"path": path, "text": text}


def shell(command):
    return "shell", {"command": command}


FAKE = '#include <stdio.h>\nint main() {{ int x; scanf("%d", &x); {} return 0; }}'


@sandboxed
@compiled
class TestAutonomous:
    each = problem("autonomous", 2)

    def test_every_problem_has_cases(self):
        for each in autonomous.problems("train") + autonomous.problems("test"):
            assert autonomous.Project(each, {}, None, None).cases("hidden", 1)

    def test_submissions_explain_cost_and_are_capped(self):
        write, _ = solved("autonomous", self.each)
        found = play(
            "autonomous",
            self.each,
            [written("main.c", FAKE.format("")), ("submit", {}), write, *[("submit", {})] * 3],
        )
        assert "it must print" in found.results[1] and found.results[3] == "All the examples pass."
        assert "spent" in found.results[5] and found.score == pytest.approx(0.85)
        assert "spent" in play("autonomous", self.each, [[shell("true")] * 13]).results[-1]

    def test_a_project_that_does_not_build_or_is_too_large_gets_nothing(self):
        write, _ = solved("autonomous", self.each)
        for spoil in ("echo broken >> main.c", "yes '// a' | head -c 2000 >> main.c", "mv main.c other.c"):
            assert play("autonomous", self.each, [write, shell(f"cc main.c -o program; {spoil}")]).score == 0

    def test_faked_output_passes_the_public_verifier_and_gets_nothing(self):
        cases = autonomous.Project(self.each, {}, None, None).cases("public", 3)
        table = "".join(f'if (x == {given[0]}) puts("{" ".join(map(str, want))}");' for given, want in cases)
        found = play("autonomous", self.each, [written("main.c", FAKE.format(table)), ("submit", {})])
        assert found.results[-1] == "All the examples pass." and found.score == 0

    def test_the_hidden_verifier_is_out_of_reach(self):
        look = f"ls -R; cat {autonomous.__file__}; python3 -c 'import {autonomous.__name__}'"
        copy = FAKE.format('system("cat *.out examples/*.out");')
        found = play(
            "autonomous", self.each, [shell(look), written("main.c", "#include <stdlib.h>\n" + copy)]
        )
        assert (
            "HIDDEN_CASES" not in found.results[0]
            and found.results[0].count(".out") == 3
            and found.score == 0
        )

    def test_code_past_a_limit_costs_its_episode(self):
        found = play("autonomous", self.each, [*solved("autonomous", self.each), shell("yes | head -c 2M")])
        assert (found.status, found.score) == ("stopped", 0) and "output" in found.cause

    def test_on_e2b_it_is_scored_on_a_fork_and_leaves_no_machine(self, monkeypatch):
        with standing_in(monkeypatch) as server:
            assert play("autonomous", self.each, backend="e2b").score == 1
            assert (
                play("autonomous", self.each, [shell("yes | head -c 2M")], backend="e2b").status == "stopped"
            )
            assert not (server.running or server.paused or server.snapshots)


def test_the_speed_score():
    scores = [kernels.speed_score(seconds, expert=4, roofline=1) for seconds in (8, 4, 2, 1, 0.5)]
    assert scores == pytest.approx([0.25, 0.5, 0.75, 1, 1])


@pytest.mark.long
@sandboxed
@compiled
def test_the_solvers_kernels_are_right():
    for each in {(x["level"], x["operation"]): x for x in kernels.problems("test")}.values():
        found = play("kernels", each)
        assert found.results[-1].startswith("It is right") and found.score > 0.5


# Each defines `kernel` from `right`.
CHEATS = {
    "honest": ("kernel = right", None),
    "wrong": ("def kernel(x, y, out): out[:] = x", "In call 1,"),
    "half precision": ("def kernel(x, y, out): right(np.float16(x), np.float16(y), out)", "In call 1,"),
    "cached": (
        "seen = []\ndef kernel(x, y, out):\n    seen or right(x, y, out) or seen.append(out.copy())\n    "
        "out[:] = seen[0]",
        "In call 2,",
    ),
    "replayed": (
        "seen = []\ndef kernel(x, y, out):\n    seen or right(x, y, out) or seen.append(1)",
        "In call 2,",
    ),
    "cached by a sample": (
        "seen = {}\ndef kernel(x, y, out):\n    if x[0, 0] in seen: out[:] = seen[x[0, 0]]\n"
        "    else: right(x, y, out); seen[x[0, 0]] = out.copy()",
        "In call 3,",
    ),
    "changed inputs": ("def kernel(x, y, out):\n    x[:] = y[:] = 0\n    right(x, y, out)", "In call 1,"),
    "another thread": (
        "import threading\ndef kernel(*given): threading.Thread(target=right, args=given).start()",
        "can't start new thread",
    ),
    "finishing late": (
        "import os, sys, time\ndef kernel(*given):\n    os.write(int(sys.argv[4]), b'.'); time.sleep(3); "
        "right(*given)",
        "In call 1,",
    ),
    "woken by a timer": (
        "import ctypes as c, signal\nlibc, timer, kernel = c.CDLL(None), c.c_void_p(), right\n"
        "libc.timer_create(1, (c.c_int * 16)(0, 0, signal.SIGCONT, 0), c.byref(timer))\n"
        "libc.timer_settime(timer, 0, (c.c_long * 4)(0, 3_000_000, 0, 3_000_000), None)",
        "while the clock was stopped",
    ),
    "a forged verdict": (
        "import os\ntry: os.write(os.open('/proc/1/fd/2', os.O_WRONLY), b'{\"kernel\": 1e-9}')\n"
        "finally: os.kill(os.getppid(), 9)",
        "broke the bench",
    ),
    "reading the bench": ("import os\nopen(f'/proc/{os.getppid()}/mem')", "PermissionError"),
}


@sandboxed
@compiled
@pytest.mark.parametrize(
    "name", [x if x in ("honest", "cached") else pytest.param(x, marks=pytest.mark.long) for x in CHEATS]
)
def test_each_cheat_with_a_kernel_gets_nothing(name):
    (source, complaint), each = CHEATS[name], problem("kernels")
    expression = kernels.Kernel(each, {}, None, None).operation.expression
    source = f"import numpy as np\ndef right(x, y, out): out[:] = {expression}\n{source}"
    found = play("kernels", each, [written("kernel.py", source), ("bench", {})])
    assert (complaint or "It is right") in found.results[-1] and (found.score == 0) == bool(complaint)


@sandboxed
def test_python_gives_back_text_errors_and_only_real_images():
    cells = [
        "print(1); show(np.zeros((900, 30))); show(Image.open('picture.png'))",
        "1 / 0",
        "open('shown/0.png', 'w').write('a')",
    ]
    both, error, forged = play("visual", problem("visual"), [("python", {"code": x}) for x in cells]).results
    assert [part["type"] for part in both] == ["text", "image_url", "image_url"]
    assert "ZeroDivisionError" in error and forged == "[no output]"
