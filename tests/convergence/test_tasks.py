"""The tasks against solvers that see only the tokens, and against guessers that must fail."""

import collections

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from k3train.data.loader import Loader
from k3train.data.sources.synthetic import ROWS, open_task
from k3train.errors import InputError
from k3train.tokenizers.load import load_tokenizer
from tests import toys

BYTES = load_tokenizer("bytes")


def source(path, seq_len=256):
    return open_task(f"task:{path}", BYTES, seq_len)


def documents(run):
    """Each one's tokens, and its answers by place."""
    ends = np.flatnonzero(run.last)[:-1] + 1
    for tokens, scored in zip(np.split(run.tokens, ends), np.split(run.scored, ends), strict=True):
        yield tokens.tolist(), {int(at): int(tokens[at]) for at in np.flatnonzero(scored)}


def solve_recall(tokens):
    memory, answers = {}, {}
    for at in range(1, len(tokens), 2):
        if tokens[at - 1] in memory:
            answers[at] = memory[tokens[at - 1]]
        memory.setdefault(tokens[at - 1], tokens[at])
    return answers


def solve_palindrome(tokens):
    middle = tokens.index(max(tokens))
    return {middle + away: tokens[middle - away] for away in range(1, middle + 1)}


def solve_stack(tokens):
    stacks, answers = collections.defaultdict(list), {}
    for at in range(2, len(tokens), 3):
        if tokens[at - 2] == tokens[0]:  # The first operation can only be a push.
            stacks[tokens[at - 1]].append(tokens[at])
        else:
            answers[at] = stacks[tokens[at - 1]].pop()
    return answers


@pytest.mark.parametrize(
    "path, least, solve",
    [
        ("recall:pairs=5:keys=7", 12, solve_recall),
        ("palindrome", 3, solve_palindrome),
        ("stack:stacks=2:depth=2", 15, solve_stack),
    ],
)
@given(extra=st.integers(0, 60), values=st.integers(1, 100), number=st.integers(0, ROWS - 1))
def test_a_solver_finds_exactly_the_scored_tokens(path, least, solve, extra, values, number):
    run = source(f"{path}:length={least + extra}:values={values}", 100).row(number)
    found = list(documents(run))
    assert len(found) == 100 // (least + extra) and len(run.tokens) <= 100
    for tokens, answers in found:
        assert answers and answers == solve(tokens)


def test_the_preset_ends_on_32_pairs_of_64_values_in_256_tokens():
    (task,) = Loader(toys.config("recall")).corpora[-1].components
    found = [each for number in range(20) for each in documents(task.source.row(number))]
    assert {(len(tokens), len(set(tokens[::2])), len(answers)) for tokens, answers in found} == {
        (256, 32, 96)
    }
    assert len({value for _, answers in found for value in answers.values()}) == 64


@pytest.mark.parametrize("path, most", [("recall", 0.12), ("palindrome:length=33", 0.15), ("stack", 0.3)])
def test_answers_cannot_be_guessed(path, most):
    """By the best rule for each place, chosen with hindsight. A quarter of pops follow their own push."""
    task, rules, count = source(path), collections.defaultdict(collections.Counter), 0
    for tokens, answers in (each for number in range(200) for each in documents(task.row(number))):
        left, seen = collections.Counter(), collections.Counter()
        for at, token in enumerate(tokens):
            if at in answers:
                count += 1
                rules["constant", at][token] += 1
                rules["by the last token", tokens[at - 1]][token] += 1
                rules["elimination", 0][0] += token == left.most_common(1)[0][0]
                rules["commonest", 0][0] += token == seen.most_common(1)[0][0]
                if "palindrome" not in path:  # Where copying by position is the task itself.
                    rules["position", at].update(i for i in range(at) if tokens[i] == token)
            if token < 64:
                seen[token] += 1
                left[token] += -1 if at in answers else 1
    right = collections.Counter()
    for (rule, _), tally in rules.items():
        right[rule] += max(tally.values(), default=0) / count
    if "palindrome" in path:  # Its last token can be found by elimination, but an answer is all sixteen.
        assert right.pop("elimination") < 0.3
    assert max(right.values()) < most, right


def test_a_row_depends_on_its_number_and_the_task_alone():
    first, second = source("stack"), source("stack:depth=3:values=64:length=256")
    rows = [first.row(number).tokens.tolist() for number in (0, 1, ROWS - 1)]
    assert rows == [second.row(number).tokens.tolist() for number in (ROWS - 1, 1, 0)][::-1]
    assert rows[0] != rows[1] and first.fingerprint == second.fingerprint
    others = source("stack:depth=2"), source("stack:length=256", 512), source("recall")
    assert len({task.fingerprint for task in (first, *others)}) == 4


def test_only_answers_have_weight_and_held_out_rows_are_apart():
    data = Loader(toys.config(data__path="task:palindrome:length=9", train__seq_len=20))
    (task,) = data.corpora[0].components
    assert task.source.has_answers and task.held_out.size
    assert not set(task.train.starts) & set(task.held_out.starts)
    batch = data.stream().batch(0)
    np.testing.assert_array_equal(batch.weights, [[0, 0, 0, 0, 1, 1, 1, 1, 0] * 2 + [0, 0]] * 8)
    np.testing.assert_array_equal(batch.segment_ids, [[1] * 9 + [2] * 9 + [0, 0]] * 8)
    np.testing.assert_array_equal(batch.targets[:, 4:8], batch.inputs[:, 3::-1])


@pytest.mark.parametrize(
    "path, message",
    [
        ("copy", "recall, palindrome, stack"),
        ("recall:pair=3", "a key from length, values, pairs, keys"),
        ("recall:pairs=0", "above 0"),
        ("recall:pairs=2:pairs=3", "twice"),
        ("recall:pairs=65", "Raise keys"),
        ("recall:pairs=128:keys=128", "Raise train.seq_len to 258"),
        ("stack:length=9", "Raise length to 39"),
        ("palindrome:length=257", "train.seq_len"),
        ("palindrome:values=256", "257 symbols"),
    ],
)
def test_a_bad_task_is_refused_by_name(path, message):
    with pytest.raises(InputError, match=f"task:{path}: .*{message}"):
        source(path)
