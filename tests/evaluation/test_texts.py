"""Loss on documents, against the model's logits."""

import math

import numpy as np
import pytest

from k3train.errors import InputError
from k3train.evaluation.scorer import Scorer
from k3train.evaluation.texts import held_out_sources, score_texts, whole_source
from k3train.objectives.text.scores import bucket_ends
from tests import toys
from tests.data.test_holdout import is_held
from tests.evaluation.plain import TOKENIZER, scored_tokens, toy_model, write_lines

# No mesh divides it.
SEQ_LEN = 21
# With their separators, the first fills a row and the second ends one token into the row after its own.
TEXTS = ["twenty letters, then", "and one more than its", "a", "naïve café 你好", "long " * 13, "the end"]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_lines(tmp_path_factory.mktemp("texts") / "texts.jsonl", [{"body": text} for text in TEXTS])


@pytest.fixture(scope="module")
def scorer():
    return Scorer(toy_model(), TOKENIZER)


def score(scorer, path, max_tokens=None):
    return score_texts(scorer, whole_source(path, TOKENIZER, "body", SEQ_LEN, max_tokens), SEQ_LEN, 3)


def assert_figures(found, losses, sizes):
    assert found["tokens"] == len(losses)
    assert found["loss"] == pytest.approx(losses.mean(), rel=1e-5)
    assert found["bits_per_byte"] == pytest.approx(losses.sum() / math.log(2) / sizes.sum(), rel=1e-5)


def assert_plain(found):
    _, contexts, losses, sizes = scored_tokens(TEXTS, SEQ_LEN)
    assert found["tokens"] == sum(len(text.encode()) for text in TEXTS) == found["bytes"] + len(TEXTS)
    assert_figures(found, losses, sizes)
    assert [(x["first"], x["last"]) for x in found["by_position"]] == [(1, 8), (9, 16), (17, 21)]
    for bucket in found["by_position"]:
        inside = (bucket["first"] <= contexts) & (contexts <= bucket["last"])
        assert_figures(bucket, losses[inside], sizes[inside])


def test_each_token_counts_once(scorer, path):
    assert_plain(score(scorer, path))


@pytest.mark.parametrize(
    "sizes",
    [
        {"data": 2, "context": 2, "stage": 2},
        pytest.param({"replica": 2, "expert": 2, "context": 4}, marks=pytest.mark.long),
        pytest.param({"data": 4, "expert": 2, "stage": 2}, marks=pytest.mark.long),
    ],
    ids=str,
)
def test_a_mesh_changes_nothing(path, sizes):
    assert_plain(score(Scorer(toy_model(**sizes), TOKENIZER), path))


def test_a_cap_takes_rows_from_all_over(scorer, path):
    rows, _, losses, sizes = scored_tokens(TEXTS, SEQ_LEN)
    assert rows.max() == 6
    taken = np.isin(rows, (0, 2, 4))
    assert_figures(score(scorer, path, max_tokens=4 * SEQ_LEN - 1), losses[taken], sizes[taken])


def test_sources_are_weighed_as_in_the_mixture(scorer, tmp_path):
    texts = {name: [f"{name * 9}{i}" for i in range(20)] for name in ("ab", "xyz")}
    sources = [
        {
            "path": write_lines(tmp_path / f"{name}.jsonl", [{"text": x} for x in texts[name]]),
            "weight": weight,
        }
        for name, weight in (("ab", 1), ("xyz", 3))
    ]
    config = toys.config(data__sources=sources, data__held_out=0.2)
    found = score_texts(scorer, held_out_sources(config, TOKENIZER, SEQ_LEN, None), SEQ_LEN, 3)
    held = ([text for text in own if is_held(text, 0.2)] for own in texts.values())
    first, second = (scored_tokens(own, SEQ_LEN)[2] for own in held)
    assert [x["tokens"] for x in found["sources"].values()] == [len(first), len(second)]
    assert found["loss"] == pytest.approx(first.mean() / 4 + second.mean() * 3 / 4, rel=1e-5)


def test_rows_with_nothing_to_predict_are_refused(tmp_path):
    texts = whole_source(write_lines(tmp_path / "a.jsonl", [{"text": "a"}]), TOKENIZER, "text", SEQ_LEN, None)
    scorer = Scorer(toy_model(), TOKENIZER)
    scorer.run = lambda *_: iter([dict.fromkeys(("loss", "targets", "bytes"), np.zeros(3))])
    with pytest.raises(InputError, match="no token to predict"):
        score_texts(scorer, texts, SEQ_LEN, 3)


def test_the_last_bucket_holds_a_whole_row():
    assert [bucket_ends(length)[-1] for length in (1, 8, 9, 16, 17, 8192)] == [8, 8, 16, 16, 32, 8192]
