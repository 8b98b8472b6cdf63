"""Each check by itself. `scripts/fidelity` measures them together on real text."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from k3train.synthesis import facts
from k3train.synthesis.fidelity import Checker, Fidelity, claims
from k3train.synthesis.journal import Reply
from k3train.synthesis.text import chunks

SOURCE = "In 1851, Ada Byrne sold 1,200 lamps in Zürich. Her rule was $p = 2c$. She never used gas."
GOOD = "Gas was a thing Ada Byrne never used. She priced by $p=2c$, and sold Zurich 1200 lamps in 1851."


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (GOOD, None),
        (
            "# The Lamp Trade\n\n1. "
            + GOOD.replace("1200", "**twelve hundred**").replace(" She", "\n2. She"),
            None,
        ),
        (GOOD.replace("1851", "1815"), "numbers"),
        (GOOD.replace("1200", "two hundred"), "numbers"),
        (GOOD + " She was 40.", "numbers"),
        (GOOD.replace("Byrne", "Burns"), "names"),
        (GOOD + " So did her friend Tom.", "names"),
        (GOOD.replace("=2c", "=2/c"), "formulas"),
        (SOURCE.replace("never", "rarely").replace(" gas", ""), "copy"),
        ("I’m sorry, but that is not allowed.", "refusal"),
        (GOOD + " Note that the rewritten text keeps every fact.", "remark"),
        (" ... ", "empty"),
    ],
)
def test_the_plain_checks(text, reason):
    found = Checker(Fidelity(skip=["entailment"]))(SOURCE, Reply(text, "stop"))
    assert (found and found.reason) == reason


@pytest.mark.parametrize(
    ("a", "b", "is_kept"),
    [
        ("3.5 million", "3,500,000", True),
        ("101 keys", "one hundred and one keys", True),
        ("from 1990-1995", "1990 to 1995", True),
        ("2.50", "2.5", True),
        ("of .5 grams", "0.5 grams", True),
        ("$5M", "5 million dollars", True),
        ("of .5 grams", "5 grams", False),
        ("at –5", "at 5", False),
        ("$5M", "$5B", False),
        ("at -40 degrees", "at 40 degrees", False),
        ("3.5 million", "3.5 billion", False),
        ("seven hills", "six hills", False),
    ],
)
def test_numbers_are_compared_by_value(a, b, is_kept):
    assert (not facts.numbers(a, b) and not facts.numbers(b, a)) == is_kept


def test_prices_are_no_formula_and_plain_equations_are():
    assert facts.formulas("It cost $5 and then $6. So E = m * c^2, or y=3x.", "") == ["E = m * c^2", "y=3x"]


@pytest.mark.parametrize(
    "form", ["So a + b ≤ c.", "If a + b < c", "\\begin{equation}a + b\\end{equation}", "```py\na + b\n```"]
)
def test_a_sign_counts_in_every_form(form):
    assert not facts.formulas(form, form.replace(" ", "")) and facts.formulas(form, form.replace("+", "-"))


def test_a_heading_ends_with_its_line():
    text = "Intro\n## Its History\nIt was built by Brunel in stone."
    assert facts.names(text, "") == ["Brunel"] and claims(text) == ["It was built by Brunel in stone."]


def test_a_question_claims_nothing_and_its_short_answer_is_not_lost():
    text = "Q: Who made it?\nA: Dr. J. Smith made it, e.g. in wood.\n\nWas it sold? No. It is in a museum."
    assert claims(text) == ["Dr. J. Smith made it, e.g. in wood.", "Was it sold? No.", "It is in a museum."]


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from(["word", " ", ". ", "\n", "\n\n", "字。", "x" * 70]), max_size=300).map("".join)
)
def test_chunks_join_to_their_text(text):
    found = list(chunks(text, 100))
    assert "".join(found) == text and max(map(len, found)) <= 100
    assert len(found) == 1 or min(map(len, found)) >= 30


@pytest.mark.long
def test_entailment_goes_both_ways_however_long_the_text():
    check = Checker(Fidelity())
    for text, reason in [
        (GOOD, None),
        (GOOD.replace("never", "often"), "added"),
        (GOOD + " Her shop later burnt down.", "added"),
        (GOOD.replace("Gas was a thing Ada Byrne never used. She", "Ada Byrne"), "dropped"),
    ]:
        found = check(SOURCE, Reply(text, "stop"))
        assert (found and found.reason) == reason
    long = "The river ran past the mill all day. " * 70 + "The miller owned a black horse."
    kept, lost = check._nli(long, ["The miller had a horse.", "The miller had a goat."])
    assert lost < 0.1 < 0.5 < kept
