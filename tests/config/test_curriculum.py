"""The steps that stages take, and the learning rate over them."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from k3train.config.curriculum import StageConfig, plan_spans, tokens_through
from k3train.config.files import load_config, to_yaml
from k3train.config.run import TrainConfig
from k3train.errors import InputError
from k3train.optim.schedules import learning_rate
from tests.toys import config

SHAPES = {"seq_len": st.sampled_from([None, 4, 32]), "batch_size": st.sampled_from([None, 1, 3])}
FIXED = st.builds(StageConfig, **SHAPES, steps=st.integers(1, 9)) | st.builds(
    StageConfig, **SHAPES, tokens=st.integers(1, 500)
)
FLEXIBLE = st.builds(StageConfig, **SHAPES, share=st.none() | st.floats(0.5, 3))


@given(
    st.tuples(st.lists(FIXED | FLEXIBLE, max_size=4), FLEXIBLE).flatmap(
        lambda x: st.permutations([*x[0], x[1]])
    )
)
def test_stages_tile_the_run_and_get_what_they_ask_for(stages):
    for train in (TrainConfig(steps=5000, seq_len=8), TrainConfig(tokens=400_000, seq_len=8)):
        spans = plan_spans(train, stages)
        assert [span.first for span in spans] == [1, *(span.last + 1 for span in spans[:-1])]
        if train.tokens:
            assert 0 <= tokens_through(spans, spans[-1].last) - train.tokens < 256
        else:
            assert spans[-1].last == 5000
        portions = []
        for stage, span in zip(stages, spans, strict=True):
            steps, size = span.last - span.first + 1, (stage.seq_len or 8) * (stage.batch_size or 8)
            if stage.steps or stage.tokens:
                assert steps == (stage.steps or math.ceil(stage.tokens / size))
            else:
                portions.append(steps * (size if train.tokens else 1) / (stage.share or 1))
        assert max(portions) < 1.03 * min(portions)


def test_k3_full_has_the_four_lengths_and_survives_its_own_yaml(tmp_path):
    full = load_config("k3_full")
    assert [full.stage(i).train.seq_len for i in range(4)] == [8192, 65536, 262144, 1048576]
    assert 0 <= tokens_through(full.spans, full.steps) - 15e12 < 4096 * 8192  # Up to a whole step.
    (tmp_path / "config.yaml").write_text(to_yaml(full))
    assert load_config(tmp_path / "config.yaml") == full


def test_an_override_replaces_the_length_in_either_unit():
    assert config(train__tokens="1e4").steps == 20 and config(train__tokens=10241).steps == 21
    assert config("k3_full", train__steps=10**6).steps == 10**6


def test_a_schedule_in_tokens_does_not_depend_on_the_batch():
    keys = {"train__tokens": 51200, "optimizer__warmup_tokens": 5120}
    plain, staged = (
        config(**keys),
        config(**keys, stages="[{tokens: 10240, batch_size: 4}, {batch_size: 16}]"),
    )
    assert (plain.steps, staged.steps) == (100, 80)
    for ours, theirs in ((2, 1), (20, 10), (40, 20), (41, 22), (60, 60), (80, 100)):
        assert learning_rate(staged, ours) == learning_rate(plain, theirs)
    assert learning_rate(plain, 10) == 3e-3 and learning_rate(plain, 55) == pytest.approx(0.55 * 3e-3)
    wsd = config(**keys, optimizer__schedule="wsd", optimizer__decay_tokens=10240)
    assert [learning_rate(wsd, step) / 3e-3 for step in (80, 90, 100)] == pytest.approx([1, 0.55, 0.1])


def test_a_cooldown_falls_from_any_rate_and_stays_in_its_stage():
    keys = {"stages": "[{steps: 10, seq_len: 16}, {}]", "train__steps": 100}
    parent, branch = config(**keys), config(**keys, cooldown__start_step=8, cooldown__tokens=4 * 128)
    assert branch.steps == 12 and branch.stage_of(12) == 0
    high = learning_rate(parent, 8)
    want = [high + (3e-4 - high) * done / 4 for done in range(5)]
    assert [learning_rate(branch, step) for step in range(8, 13)] == pytest.approx(want)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"stages": "[{steps: 3}, {steps: 4}]"}, "train.steps: the stages give the run's length, 7 steps"),
        ({"stages": "[{steps: 30}, {}]"}, r"train.steps: is too small to leave a step for stages\[1\]"),
        ({"stages": "[{steps: 3, share: 1}, {}]"}, r"stages\[0\]: give one of"),
        ({"stages": "[{}, {seq_len: 30, mesh: {context: 4}}]"}, r"stages\[1\]: mesh.context: 4 must divide"),
        ({"stages": "[{seq_length: 30}]"}, r"did you mean stages\[0\].seq_len"),
        ({"stages": "[{batch_size: 0}]"}, r"stages\[0\].batch_size: must be at least 1"),
        ({"stages": "[3, {mesh: 2}]"}, r"stages\[0\]: must be a mapping"),
        ({"train__steps": None}, "train.steps: give either"),
        ({"train__steps": 5, "train__tokens": 9}, "train.tokens: give either"),
        ({"train__tokens": "1e30"}, "train.tokens: makes"),
        ({"optimizer__warmup_tokens": "1e9"}, "optimizer.warmup_tokens: .* more than the run"),
        ({"cooldown__start_step": 9, "cooldown__tokens": 1e30}, "cooldown.tokens: ends at step"),
        ({"cooldown__start_step": 9, "cooldown__steps": 2**31 - 9}, "cooldown.steps: ends at step"),
        ({"cooldown__start_step": 21, "cooldown__steps": 1}, "cooldown.start_step: 21 is past"),
        ({"cooldown__start_step": 9, "cooldown__steps": 3, "train__stop_step": 9}, "before the cooldown"),
    ],
)
def test_refusals(overrides, message):
    with pytest.raises(InputError, match=message):
        config(**overrides)
