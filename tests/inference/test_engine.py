"""The engine against the full forward pass, with and without its cache."""

import contextlib
import dataclasses
import gc
import itertools
import math

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import k3train
from k3train.config.execution import ComputeConfig
from k3train.config.qat import QatConfig
from k3train.core.params import fill, values
from k3train.errors import InputError, K3Error
from k3train.execution.model import Model
from k3train.inference import decoder
from k3train.inference.engine import Engine
from k3train.inference.request import Request, SamplingParams
from k3train.inference.sizes import Budget, EngineConfig
from tests.conftest import ROOT
from tests.inference.test_generation import CFG, toy
from tests.toys import config, random_weights

SMALL = dataclasses.replace(CFG, num_hidden_layers=2, full_attn_layers=(2,))
STOPS, VOCAB, CAPACITY = range(20), 200, 94
TEXT = np.random.default_rng(0).integers(0, 288, 80).tolist()


@pytest.fixture(scope="module")
def model():
    return toy(SMALL)


def loaded(model, rows=16, block=8, **changes):
    sizes = {"budgets": [Budget(rows)], "capacity": CAPACITY, "chunks": [block], "block": block, "page": 24}
    engine = Engine(EngineConfig(**sizes | {"cache_blocks": 64, "vocab_size": VOCAB} | changes))
    engine.load(model)
    return engine


def params(**changes):
    return SamplingParams(**{"max_tokens": 12, "temperature": 1, "stop_ids": STOPS} | changes)


def finish(engine):
    while engine.step():
        pass


def respond(engine, prompts, **options):
    requests = [
        engine.submit(ids, params(**{"seed": 2**32 - 1 - n} | options)) for n, ids in enumerate(prompts)
    ]
    finish(engine)
    return requests


def full_pass(model, ids):
    """Log-probabilities of whatever follows each token."""
    return special.log_softmax(np.asarray(model(np.int32([ids + [0] * (CAPACITY - len(ids))])))[0], axis=-1)


def errors(model, prompt, sample):
    found = full_pass(model, prompt + sample.ids)[len(prompt) - 1 + np.arange(len(sample.ids)), sample.ids]
    return np.abs(found - sample.log_probs)


def assert_same(found, want, atol=1e-4):
    assert [(x.tokens, x.ids, x.stopped) for x in found] == [(x.tokens, x.ids, x.stopped) for x in want]
    for a, b in zip(found, want, strict=True):
        np.testing.assert_allclose(a.log_probs, b.log_probs, rtol=0, atol=atol)


def converse(engine, prompts, pauses=()):
    """Two turns for each prompt: what was read and what was drawn. After some steps all start again."""
    asked, done, running = {}, {}, {}

    def ask(name, ids):
        asked[name], done[name] = ids, Request(list(ids), params(max_tokens=10))
        resume(name)

    def resume(name):
        running[
            engine.submit(done[name].tokens, params(max_tokens=10 - len(done[name].ids), seed=name[0]))
        ] = name

    for number, ids in enumerate(prompts):
        ask((number, 0), ids)
    for step, _ in enumerate(iter(engine.step, [])):
        if step in pauses:
            engine.cancel(*running)
        for request in [request for request in running if request.done]:
            name = running.pop(request)
            for pair in zip(request.ids, request.log_probs, strict=True):
                done[name].append(*pair)
            if not done[name].done:
                resume(name)
            elif name[1] == 0:
                ask((name[0], 1), request.tokens + TEXT[: name[0] % 5])
    return [asked[name] for name in sorted(done)], [done[name] for name in sorted(done)]


BRANCHES = st.builds(
    lambda n, rest: TEXT[:n] + rest, st.integers(1, 26), st.lists(st.integers(0, 1), max_size=9)
)


@settings(max_examples=20)
@given(
    st.lists(st.tuples(BRANCHES, st.integers(1, 5)), min_size=1, max_size=7),
    st.sampled_from([3, 12, 64]),
    st.sets(st.integers(0, 19)),
)
def test_the_cache_eviction_and_pauses_change_nothing(model, groups, cache_blocks, pauses):
    prompts = [ids for ids, count in groups for _ in range(count)]
    asked, found = converse(loaded(model, cache_blocks=cache_blocks), prompts, pauses)
    assert_same(found, converse(loaded(model, cache_blocks=0), prompts)[1])
    for prompt, sample in zip(asked, found, strict=True):
        assert errors(model, prompt, sample).max() < 1e-4
        assert max(sample.ids) < VOCAB and not set(sample.ids[:-1]) & set(STOPS)
        assert sample.stopped == (sample.ids[-1] in STOPS) and (sample.stopped or len(sample.ids) == 10)


def under_traffic(engine, seed, **options):
    """Each request's prompt and result. They share prefixes, some leave early, and the pool is too small."""
    rng, asked = np.random.default_rng(seed), {}
    for turn in itertools.count():
        for _ in range(rng.poisson(0.5) * (turn < 60)):
            earlier = list(asked)[rng.integers(len(asked))].tokens if asked else TEXT
            ids = earlier[: rng.integers(20, 90)][:50] + rng.integers(0, 3, rng.integers(1, 20)).tolist()
            asked[engine.submit(ids, params(max_tokens=24, seed=turn, **options))] = ids
        if turn % 9 == 8:
            engine.cancel(*list(asked)[-2:-1])
        if turn >= 60 and not engine.is_busy:
            assert not engine.scheduler.pool.counts()["pinned"]
            return asked
        engine.launch()
        engine.collect()


CROWDED = {
    "budgets": [Budget(3, 40, 100, 16), Budget(13, math.inf, 170, 8)],
    "cache_blocks": 2,
    "host_bytes": 2**16,
}


@pytest.mark.parametrize("sizes", [{}, pytest.param({"data": 2, "expert": 2}, marks=pytest.mark.long)])
def test_arrivals_cancellations_and_both_pools_change_no_answer(model, sizes):
    engine, plain = loaded(toy(SMALL, **sizes), **CROWDED), loaded(model, cache_blocks=0)
    for seed in range(2):
        for request, ids in under_traffic(engine, seed, stop_ids=range(4)).items():
            want = plain.submit(ids, request.params)
            finish(plain)
            assert request.ids == want.ids[: len(request.ids)]
            np.testing.assert_allclose(request.log_probs, want.log_probs[: len(request.ids)], atol=1e-4)
    assert engine.counts["reused"] > 500 and engine.scheduler.pool.counts()["on_host"]
    assert engine.counts["preempted"] or sizes


@pytest.mark.long
def test_a_draft_guesses_as_well_from_the_cache():
    model, found = toy(dataclasses.replace(SMALL, mtp_layers=1)), []
    for options in ({"cache_blocks": 0}, {"cache_blocks": 2, "host_bytes": 2**16}):
        engine = loaded(model, rows=2, vocab_size=3, draft_tokens=2, **options)
        prompts = [TEXT[: 8 * (n % 4 + 2)] + [n % 3] * (n // 4 + 1) for n in range(24)]
        found.append([respond(engine, [ids], stop_ids=())[0] for ids in prompts] + [engine.draft_stats])
    assert found[0].pop() == found[1].pop() and engine.counts["reused"] > 200
    assert_same(*found)


def test_prompts_and_alternatives_get_the_full_passs_log_probabilities(model):
    engine, prompt = loaded(model), TEXT[:21]
    respond(engine, [prompt])
    [request] = respond(engine, [prompt], alternatives=3, scores_prompt=True, stop_ids=())
    scored = [*request.prompt_scores, *zip(request.ids, request.log_probs, request.alternatives, strict=True)]
    assert not request.cached and [x[0] for x in scored] == request.tokens[1:]
    for (token, log_prob, others), want in zip(scored, full_pass(model, request.tokens), strict=False):
        likeliest = np.argsort(-want[:VOCAB])[:3]
        np.testing.assert_allclose(
            [(token, log_prob), *others], [(x, want[x]) for x in (token, *likeliest)], atol=1e-4
        )


@pytest.mark.parametrize("length", [20, 61, 80])
def test_a_group_reads_its_prompt_once(model, length):
    work = []
    for cache_blocks in (0, 64):
        engine, fed = loaded(model, cache_blocks=cache_blocks), []

        def step(cache, rows, table, inputs, fed=fed, run=engine._runner.decoder.step, **options):
            fed.append(0 if inputs.fresh_B is None else inputs.count_B.sum())
            return run(cache, rows, table, inputs, **options)

        engine._runner.decoder.step = step
        respond(engine, [TEXT[:length]] * 8)
        # With the cache, a prompt's last token goes in with the first draw.
        assert (
            engine.counts["prefilled"]
            == sum(fed) + 8 * bool(cache_blocks)
            == 8 * length - engine.counts["reused"]
        )
        work.append(engine.counts["prefilled"])
    assert work == [8 * length, length + 7] and work[0] >= 5 * work[1]


def test_a_next_turn_reads_only_what_is_new(model):
    engine = loaded(model)
    [first] = respond(engine, [TEXT[:21]], max_tokens=30, stop_ids=())
    prompt = TEXT[:21] + first.ids + TEXT[:5]
    [second] = respond(engine, [prompt])
    assert (engine.counts["prefilled"], engine.counts["reused"]) == (21 + 1 + 5, 21 + 29)
    assert errors(model, prompt, second).max() < 1e-4


@pytest.mark.parametrize("cache_blocks", [0, 64])
def test_requests_start_in_order_and_a_cancelled_one_frees_its_row(model, cache_blocks):
    engine, most = loaded(model, cache_blocks=cache_blocks), {3: 2, 5: 2, 16: 1}
    requests = [
        engine.submit(TEXT[: n + 1], params(max_tokens=most.get(n, 9), stop_ids=())) for n in range(21)
    ]
    assert [[requests.index(x) for x in engine.step() if x.done] for _ in range(4)] == [[], [3, 5], [16], []]
    engine.cancel(requests[0], requests[19])
    engine.step()
    assert [len(x.ids) for x in requests] == [4, 5, 5, 2, 5, 2, *[5] * 10, 1, 3, 2, 0, 1]
    assert errors(model, TEXT[:21], requests[20]).max() < 1e-4
    with pytest.raises(RuntimeError, match="cancel"):
        engine.load(model)
    engine.cancel(*requests)
    assert engine.step() == []


def test_each_request_samples_in_its_own_way(model):
    engine = loaded(model)
    ways = [{"temperature": 0}, {"seed": 1}, {"seed": 1, "index": 0}, {"temperature": 3, "top_p": 0.5}]
    together = [engine.submit(TEXT[:9], params(**way, stop_ids=())) for way in ways]
    finish(engine)
    assert_same(together, [respond(engine, [TEXT[:9]], **{"seed": 0} | way, stop_ids=())[0] for way in ways])
    assert len({tuple(request.ids) for request in together}) == 4


def test_a_users_sublayers_generate_share_prefixes_and_speculate():
    own = [
        {"code": f"{ROOT}/examples/mixer.py:SlidingWindow", "layers": [1], "options": {"window": 6}},
        {"code": f"{ROOT}/tests/model/own_layers.py:RunningMean", "layers": [2]},
    ]
    sizes = {"model__num_hidden_layers": 2, "model__first_k_dense_replace": 2, "model__mtp_layers": 1}
    model, prompts = toy(config(**sizes, model__sublayers=own).model), [TEXT[:13], TEXT[:13], TEXT[:10]]
    want = k3train.generate(model, prompts, max_tokens=12, vocab_size=3)
    for prompt, ids in zip(prompts, want, strict=True):
        assert ids == full_pass(model, prompt + ids)[len(prompt) - 1 :][:12, :3].argmax(-1).tolist()
    sharing, drafting = (loaded(model, rows=2, vocab_size=3, **x) for x in ({}, {"draft_tokens": 2}))
    for engine in (sharing, drafting):
        requests = respond(engine, prompts, temperature=0, stop_ids=())
        assert [request.ids for request in requests] == want
        assert max(errors(model, *pair).max() for pair in zip(prompts, requests, strict=True)) < 1e-4
        assert engine.counts["reused"]
    assert 0 < drafting.draft_stats["accepted"] < drafting.draft_stats["drafted"]


def test_draws_follow_the_tempered_distribution_and_zero_is_greedy(model):
    engine, prompt = loaded(model), TEXT[:9]
    drawn = [sample.ids[0] for sample in respond(engine, [prompt] * 1500, max_tokens=1, temperature=0.5)]
    p = special.softmax(2 * np.float64(full_pass(model, prompt)[8, :VOCAB]))
    counts, common = np.bincount(drawn, minlength=VOCAB), p * 1500 >= 5
    binned = ([*x[common], x[~common].sum()] for x in (counts, p * 1500))
    assert stats.chisquare(*binned).pvalue > 1e-3
    [greedy] = respond(engine, [prompt], max_tokens=CAPACITY - 9, temperature=0, stop_ids=())
    assert greedy.ids == full_pass(model, prompt + greedy.ids)[8:-1, :VOCAB].argmax(-1).tolist()


@contextlib.contextmanager
def compiling_nothing(caplog):
    with jax.log_compiles():
        yield
    assert "Compiling" not in caplog.text


@pytest.fixture
def temporaries(monkeypatch):
    """The bytes of scratch space of each program that is run."""

    def measured(*key, program=decoder.program):
        def run(*inputs):
            found.append(program(*key).lower(*inputs).compile().memory_analysis().temp_size_in_bytes)
            return program(*key)(*inputs)

        return run

    found = []
    monkeypatch.setattr(decoder, "program", measured)
    return found


@pytest.mark.long
def test_no_program_copies_the_pool(model, temporaries):
    """That would cost a server the whole pool's bytes for every token."""
    engine = loaded(model, rows=2, block=32, page=32, cache_bytes=2**25)
    respond(engine, [TEXT], max_tokens=2, stop_ids=())
    assert max(temporaries) < 2**23


@pytest.mark.long
def test_a_pass_of_one_row_copies_no_other_rows_state(model, temporaries):
    for rows in (4, 1024):
        engine = loaded(model, rows=rows, prefill_rows=1, decode_rows=[1])
        respond(engine, [TEXT[:9]], max_tokens=3, stop_ids=())
    few, many = np.reshape(temporaries, (2, -1))
    assert (many < few + 2**14).all()


def test_new_weights_are_copied_and_forget_every_prefix(model, caplog):
    engine, prompts = loaded(model), [TEXT[:30]] * 8
    respond(engine, prompts)
    weights = random_weights(model, seed=1)
    other, lent = (fill(model, jax.device_put(jax.tree.map(np.copy, weights))) for _ in range(2))
    with compiling_nothing(caplog):
        engine.load(lent)
        jax.tree.map(lambda x: x.delete(), lent)
        samples = respond(engine, prompts, temperature=0)
    assert engine.counts["prefilled"] == 2 * 37 and errors(other, prompts[0], samples[0]).max() < 1e-4


def test_unloading_frees_the_devices(model, caplog):
    want = respond(loaded(model), [TEXT] * 8)
    gc.collect()
    before, engine = len(jax.live_arrays()), loaded(model)
    respond(engine, [TEXT] * 8)
    engine.unload()
    assert len(jax.live_arrays()) == before
    with pytest.raises(RuntimeError, match="load"):
        respond(engine, [TEXT])
    with compiling_nothing(caplog):
        engine.load(model)
        assert_same(respond(engine, [TEXT] * 8), want, atol=0)


@pytest.mark.parametrize(
    ("sizes", "rows"),
    [({"data": 2, "expert": 2}, 16), pytest.param({"stage": 2, "context": 2}, 62, marks=pytest.mark.long)],
)
def test_a_mesh_gives_the_same_samples_at_the_same_steps(model, sizes, rows, caplog):
    def history(engine):
        requests = [engine.submit(TEXT[: 5 + n // 3 * 7 % 40], params(seed=n)) for n in range(4 * rows)]
        steps = [[requests.index(request) for request in engine.step()] for _ in range(9)]
        engine.cancel(*requests)
        return requests + respond(engine, [TEXT[:50]] * 3), steps, engine.counts["reused"]

    sharded, options = toy(SMALL, **sizes), {"rows": rows, "cache_blocks": 12}
    (found, *work), (want, *same_work) = (history(loaded(each, **options)) for each in (sharded, model))
    assert work[0] == same_work[0] and work[1] > 0.9 * same_work[1] > 0  # Each device evicts by itself.
    assert_same(found, want)
    with compiling_nothing(caplog):
        assert_same(history(loaded(sharded, **options))[0], found, atol=0)


@pytest.mark.long
@pytest.mark.parametrize(
    ("changes", "dtype", "qat", "block", "bound"),
    [
        ({"mtp_layers": 1}, "float32", QatConfig(1), 32, 1e-2),
        ({"num_experts_per_token": 8}, "bfloat16", None, 8, 3e-2),
        ({"full_attn_layers": (), "short_conv_kernel_size": 1}, "float32", None, 1, 1e-5),
        ({"full_attn_layers": (1, 2)}, "float32", None, 500, 1e-5),
    ],
)
def test_a_trainers_models_match_the_full_pass(changes, dtype, qat, block, bound):
    plain = toy(dataclasses.replace(SMALL, **changes), dtype, qat)
    setup = dataclasses.replace(
        plain.setup, compute=ComputeConfig(dtype=dtype), microbatches=2, balance_bins=64
    )
    engine = loaded(fill(Model(plain.cfg, setup), values(plain)), rows=3, block=block)
    asked, found = converse(engine, [TEXT[:45]] * 4 + [TEXT[:1]])
    assert engine.counts["reused"] > 0
    assert np.concatenate([errors(plain, *pair) for pair in zip(asked, found, strict=True)]).mean() < bound


@pytest.mark.parametrize("name", ["lm_head", "embed_tokens"])
def test_broken_weights_are_an_error_that_leaves_nothing_behind(model, name):
    broken = np.array(values(model)[name])
    broken[:, -1] = np.nan
    engine = loaded(fill(model, {name: jax.device_put(broken)}))
    with pytest.raises(K3Error, match="not finite"):
        respond(engine, [TEXT] * 8)
    engine.load(model)
    assert_same(respond(engine, [TEXT[:9]] * 5), respond(loaded(model), [TEXT[:9]] * 5), atol=0)


@pytest.mark.parametrize(
    ("ids", "options", "message"),
    [
        ([], {}, "at least one token id"),
        ("text", {}, "at least one token id"),
        ([288], {}, "0 to 287"),
        (TEXT, {"max_tokens": 16}, "from 1 to 15 after 80 ids"),
        ([1], {"max_tokens": 0}, "max_tokens"),
        ([1], {"seed": 2**32}, "seed"),
        ([1], {"temperature": float("nan")}, "temperature"),
    ],
)
def test_bad_requests_are_refused(model, ids, options, message):
    with pytest.raises(InputError, match=message):
        respond(loaded(model), [ids], **options)
