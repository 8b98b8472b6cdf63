"""Speculative decoding against plain decoding, exact probabilities and a NumPy draft model."""

import collections
import dataclasses
import itertools

import jax
import numpy as np
import pytest
from scipy import special, stats

import k3train
from k3train.cli.main import main
from k3train.config.qat import QatConfig
from k3train.core.params import fill, values
from k3train.errors import InputError, K3Error
from k3train.inference.engine import Engine
from k3train.inference.generation import stream, submit_batch
from k3train.inference.sampling import sample, verify
from k3train.tokenizers.base import ByteTokenizer
from tests.inference.test_generation import PROMPTS, toy
from tests.plain_draft import Plain
from tests.toys import config
from tests.vectors import REFERENCE

TARGET = config(model__num_hidden_layers=2, model__attn_res_block_size=1).model
CFG = dataclasses.replace(TARGET, mtp_layers=1, draft=True)
# With so few ids, even a random draft is often right.
GREEDY = {"max_tokens": 20, "vocab_size": 3}


@pytest.fixture(scope="module")
def model():
    return toy(CFG)


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    monkeypatch.setattr("k3train.inference.generation.PREFILL_CHUNK", 32)


def results(model, prompts, draft_tokens=3, sums=None, **options):
    engine, requests = submit_batch(model, prompts, draft_tokens=draft_tokens, **options)
    while engine.step():
        pass
    if sums is not None:
        sums += engine.draft_stats
    return [request.ids for request in requests]


def plain_sums(model, answers, guesses, taps):
    """What greedy drafting comes to, with no cache."""
    plain, sums = Plain(model.cfg, jax.device_get(values(model)), taps), collections.Counter()
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        ids, known = prompt + answer, len(prompt) + 1
        features = plain.target(ids)[0]
        while left := len(ids) - known:
            drafted = min(guesses, left)
            right = (
                plain.draft(features[: known - 1], ids[:end])[:3].argmax() == ids[end]
                for end in range(known, known + drafted)
            )
            accepted = len(list(itertools.takewhile(bool, right)))
            sums.update(rounds=1, drafted=drafted, accepted=accepted, tokens=min(accepted + 1, left))
            known += min(accepted + 1, left)
    return sums


def test_greedy_tokens_are_plain_decodings_and_the_guesses_are_a_plain_drafts(model):
    want, sums = k3train.generate(model, PROMPTS, **GREEDY), collections.Counter()
    assert results(model, PROMPTS, sums=sums, **GREEDY) == want
    assert sums == plain_sums(model, want, 3, (1, 2))
    assert 15 < sums["accepted"] < sums["drafted"] - 15 and sums["tokens"] == 4 * 19


@pytest.mark.parametrize(
    "options", [{"stop_ids": [0]}, {"stop_ids": [1]}, {"stop_ids": [2]}, {"max_tokens": 1}]
)
def test_it_yields_and_stops_as_plain_decoding_does(model, options):
    want = list(stream(model, PROMPTS, **GREEDY | options))
    options = {name: iter(x) if name == "stop_ids" else x for name, x in options.items()}
    assert list(stream(model, PROMPTS, draft_tokens=3, **GREEDY | options)) == want
    assert results(model, PROMPTS, max_tokens=0) == results(model, []) == []


@pytest.mark.long
@pytest.mark.parametrize(("draft", "guesses"), [(False, 1), (False, 4), (True, 17)])
def test_other_lengths_and_a_pretrained_layer(draft, guesses):
    model, sums = toy(dataclasses.replace(CFG, draft=draft)), collections.Counter()
    want = k3train.generate(model, PROMPTS, **GREEDY)
    assert results(model, PROMPTS, guesses, sums=sums, **GREEDY) == want
    assert sums == plain_sums(model, want, guesses, (1, 2) if draft else ())


@pytest.mark.long
@pytest.mark.parametrize(
    ("changes", "options"),
    [({}, {"qat": QatConfig(1)}), ({"short_conv_kernel_size": 1, "full_attn_layers": ()}, {})],
)
def test_other_models_give_plain_decodings_tokens(changes, options):
    model = toy(dataclasses.replace(CFG, **changes), **options)
    assert results(model, PROMPTS, **GREEDY) == k3train.generate(model, PROMPTS, **GREEDY)


@pytest.mark.long
def test_a_mesh_gives_the_same_samples(model):
    how = {"max_tokens": 20, "temperature": 1.5, "top_p": 0.9, "vocab_size": 200, "seed": 3}
    want = results(model, PROMPTS, **how)
    assert results(toy(CFG, expert=2, context=2, stage=2), PROMPTS, **how) == want
    assert results(model, PROMPTS, **how | {"seed": 4}) != want


def chances(logits, temperature, top_p):
    p = special.softmax(np.float64(logits) / temperature, -1)
    p *= (p[..., None, :] * (p[..., None, :] > p[..., None])).sum(-1) < top_p
    return p / p.sum(-1, keepdims=True)


def fit(drawn, p):
    """The p-value of a chi-square test. Rare outcomes are pooled, and impossible ones must not occur."""
    counts, expected = np.bincount(drawn, minlength=len(p)), len(drawn) * p / p.sum()
    assert not counts[p == 0].any()
    pool = np.where(expected < 5, expected.argmax(), np.arange(len(p)))
    counts, expected = (np.bincount(pool, x)[np.unique(pool)] for x in (counts, expected))
    return stats.chisquare(counts, expected)[1]


@pytest.mark.parametrize("top_p", [pytest.param(None, marks=pytest.mark.long), 0.8])
def test_the_rule_turns_guesses_into_the_models_samples(top_p):
    logits, guessed = np.float32(np.random.default_rng(1).normal(size=(2, 3, 5)))

    def one_round(key):
        keys = jax.random.split(key, 3)
        guesses = jax.vmap(sample, (0, 0, None, None))(keys[:2], guessed[:2], 1.3, top_p)
        return guesses, *verify(keys[2], logits, guesses, guessed[:2], 1.3, top_p)

    keys = jax.random.split(jax.random.key(0), 400_000)
    guesses, count, token = jax.device_get(jax.jit(jax.vmap(one_round))(keys))
    p, q = (chances(x, 1.3, top_p or 2) for x in (logits, guessed))
    for place in range(3):
        drawn = np.where(count > place, guesses[:, place % 2], token)[count >= place]
        assert len(drawn) > 1000 and fit(drawn, p[place]) > 1e-3
    assert (count > 0).mean() == pytest.approx(np.minimum(p[0], q[0]).sum(), abs=0.01)


@pytest.mark.long
def test_sampled_texts_have_the_models_probabilities(model):
    """Every text of five tokens from three ids, which takes up to four rounds."""
    plain, prompt = Plain(CFG, jax.device_get(values(model)), ()), PROMPTS[2]
    after = {}
    for text in itertools.product(range(3), repeat=4):
        after[text] = chances(np.log(plain.target([*prompt, *text])[1][-5:, :3]), 1.5, 0.9)
    p = np.array([after[x[:4]][range(5), x].prod() for x in itertools.product(range(3), repeat=5)])
    how, sums = {"max_tokens": 5, "temperature": 1.5, "top_p": 0.9, "vocab_size": 3}, collections.Counter()
    texts = [results(model, [prompt] * 250, 2, seed=seed, sums=sums, **how) for seed in range(12)]
    assert 0.2 < sums["accepted"] / sums["drafted"] < 0.8
    assert fit(np.concatenate(texts) @ 3 ** np.arange(5)[::-1], p) > 1e-3


def test_generate_and_its_command_draft_when_asked(model, monkeypatch, capsys):
    def load(engine, model, load=Engine.load):
        engines.append(engine)
        load(engine, model)

    want, engines = k3train.generate(model, PROMPTS, **GREEDY), []
    monkeypatch.setattr("k3train.inference.engine.Engine.load", load)
    assert k3train.generate(model, PROMPTS, draft_tokens=3, **GREEDY) == want
    assert engines[0].draft_stats["accepted"]
    monkeypatch.setattr("k3train.cli.arguments.read_tokenizer", lambda args: ByteTokenizer())
    assert main(["generate", str(REFERENCE / "tiny"), "--prompt", "a", "--draft", "3", "--json"]) == 2
    assert "no MTP layer" in capsys.readouterr().err


@pytest.mark.parametrize("path", ["lm_head", "mtp.eh_proj"])
def test_broken_weights_are_an_error(model, path):
    with pytest.raises(K3Error, match="not finite"):
        results(fill(model, {path: values(model)[path] * np.nan}), PROMPTS, **GREEDY)


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([[1]], {"draft_tokens": 0}, "draft_tokens must be"),
        ([[1]], {"draft_tokens": 1.5}, "draft_tokens must be"),
        ([[1], []], {}, r"prompts\[1\] must be a list"),
        ([[1]], {"max_tokens": -1}, "max_tokens"),
        ([[1]], {"stop_ids": 10}, "stop_ids"),
        ([[1]], {"vocab_size": 0}, "vocab_size"),
    ],
)
def test_bad_arguments_are_refused(model, prompts, options, message):
    with pytest.raises(InputError, match=message):
        results(model, prompts, **options)


def test_a_model_needs_an_mtp_layer():
    with pytest.raises(InputError, match="no MTP layer"):
        results(toy(TARGET), PROMPTS)
