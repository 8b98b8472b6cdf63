"""Cached decoding against the full forward pass."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import k3train
from k3train.cli.main import main
from k3train.config.execution import ComputeConfig, MeshConfig
from k3train.config.qat import QatConfig
from k3train.core.mesh import build_mesh, device_count
from k3train.core.params import fill, shardings, values
from k3train.errors import InputError, K3Error
from k3train.execution.model import Model
from k3train.inference.decoder import Decoder
from k3train.inference.sampling import Sampler, sample
from k3train.inference.sizes import Budget, EngineConfig, lay_out
from k3train.inference.steps import Inputs, features
from k3train.model.setup import Setup
from k3train.ops.attention.paged import paged_attention
from k3train.ops.pages import Pages
from k3train.tokenizers.base import ByteTokenizer
from tests.toys import config, random_weights
from tests.vectors import REFERENCE, error, vectors

CFG = config(model__num_hidden_layers=3).model
PROMPTS = [np.random.default_rng(length).integers(0, 288, length).tolist() for length in (1, 45, 2, 32)]


def toy(cfg=CFG, dtype="float32", qat=None, **sizes):
    layout = MeshConfig(**{"data": 1} | sizes)
    mesh = build_mesh(layout, jax.devices()[: device_count(layout)]) if sizes else None
    model = Model(cfg, Setup(ComputeConfig(dtype=dtype, remat="none"), layout, qat=qat), mesh)
    weights = random_weights(model)
    return fill(model, jax.device_put(weights, shardings(model, mesh) if mesh else None))


@jax.jit
def last_logits(model, flow, counts):
    return model.logits(features(model, flow)[np.arange(len(counts)), counts - 1, None])[:, 0]


def empty_cache(decoder, rows, capacity, page):
    """The rows' pages lie in no order, and hold NaN, which a mask alone would not keep out of a product."""
    layout = lay_out(EngineConfig([Budget(rows)], capacity, [1], page=page), decoder.cache_shapes(False), 1)
    states, entries = (cache := decoder.empty_cache(rows, layout)).halves()
    table = np.random.default_rng(0).permutation(layout.pages).astype(np.int32).reshape(rows, -1)
    return cache.with_halves(states, jax.tree.map(jnp.invert, entries)), table


def advance(decoder, cache, table, ids, counts):
    inputs = Inputs(ids, counts, Sampler(counts, counts, None, None))
    cache, (flow, *_), _ = decoder.feed(cache, None, table, inputs)
    return last_logits(decoder.ends, flow, counts), cache._replace(length_B=cache.length_B + counts)


def cached_logits(model, ids, feeds, capacity=128):
    """(row, position, logits) after each feed, which is a width and how many ids each row takes."""
    decoder = Decoder(model)
    (cache, table), done = empty_cache(decoder, len(ids), capacity, 24), np.zeros(len(ids), int)
    for width, counts in feeds:
        piece = np.stack(
            [np.resize(np.roll(row, -start), width) for row, start in zip(ids, done, strict=True)]
        )
        logits, cache = advance(decoder, cache, table, piece, np.int32(counts))
        done += counts
        yield from ((row, done[row] - 1, logits[row]) for row in np.flatnonzero(counts))


FEEDS = [(20, [20, 1]), (1, [1, 1]), (1, [0, 1]), (20, [17, 20]), (20, [2, 0]), *[(1, [1, 1])] * 30]
MORE_FEEDS = [(5, [3, 5]), *FEEDS, (5, [5, 2])]


def test_cached_logits_match_the_released_code():
    want = vectors(file="tiny/expected.safetensors")
    for row, position, logits in cached_logits(k3train.load(REFERENCE / "tiny"), want["input_ids"], FEEDS):
        assert error(logits, want["logits"][row, position]) < 2e-4, (row, position)


@pytest.mark.long
@pytest.mark.parametrize(
    "changes",
    [
        {"short_conv_kernel_size": 1, "attn_res_block_size": 1, "first_k_dense_replace": 0},
        {"full_attn_layers": (1, 2, 3), "attn_res_block_size": 5},
        {"full_attn_layers": (), "short_conv_kernel_size": 6},
    ],
)
def test_other_shapes_match_the_full_pass(changes):
    model = toy(dataclasses.replace(CFG, **changes))
    ids = np.random.default_rng(0).integers(0, 288, (2, 90), dtype=np.int32)
    want = np.asarray(model(ids))
    for row, position, logits in cached_logits(model, ids, MORE_FEEDS):
        assert error(logits, want[row, position]) < 1e-4, (row, position)


@pytest.mark.long
def test_in_bfloat16_the_cache_is_about_as_near_to_float32_as_the_full_pass():
    """Over twelve texts: in any one, the ratio of the two worst errors is mostly chance."""
    cfg = dataclasses.replace(CFG, num_experts_per_token=8)
    model, precise = toy(cfg, "bfloat16"), toy(cfg)

    def errors(seed, feeds):
        ids = np.random.default_rng(seed).integers(0, 288, (2, 90), dtype=np.int32)
        full, exact = np.asarray(model(ids)), np.asarray(precise(ids))
        return [
            (error(logits, exact[row, at]), error(full[row, at], exact[row, at]))
            for row, at, logits in cached_logits(model, ids, feeds)
        ]

    for feeds in (FEEDS, MORE_FEEDS):
        found = np.array([errors(seed, feeds) for seed in range(12)])
        means, worst = found.mean((0, 1)), found.max(1)
        print(
            f"With the cache and without: mean {means}, a text's worst {worst.mean(0)}, worst {worst.max(0)}"
        )
        assert means[0] < min(1.25 * means[1], 0.03)
        assert all(cached < 2 * uncached for cached, uncached in (worst.mean(0), worst.max(0)))


@pytest.fixture(scope="module")
def model():
    return toy()


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    monkeypatch.setattr("k3train.inference.generation.PREFILL_CHUNK", 32)


def likeliest(model, prompts, results):
    """What the full pass would pick at each place of `results`."""
    rows = [np.pad(a + b, (0, 80 - len(a + b))) for a, b in zip(prompts, results, strict=True)]
    best = np.asarray(model(np.int32(rows))).argmax(-1)
    return [row[len(a) - 1 :][: len(b)].tolist() for row, a, b in zip(best, prompts, results, strict=True)]


def test_greedy_decoding_of_unequal_prompts_matches_the_full_pass(model):
    results = k3train.generate(model, PROMPTS, max_tokens=20)
    assert list(map(len, results)) == [20] * 4
    assert results == likeliest(model, PROMPTS, results)


def test_a_quantised_model_decodes_quantised():
    model = toy(qat=QatConfig(1))
    results = k3train.generate(model, PROMPTS, max_tokens=19)
    assert results == likeliest(model, PROMPTS, results) != likeliest(toy(), PROMPTS, results)


def test_each_prompt_stops_by_itself(model):
    free = k3train.generate(model, PROMPTS, max_tokens=20)
    stops = {free[0][0], free[1][7]}
    want = [row[: next((i for i, token in enumerate(row) if token in stops), 20)] for row in free]
    assert k3train.generate(model, PROMPTS, max_tokens=20, stop_ids=iter(stops)) == want
    assert k3train.generate(model, PROMPTS, max_tokens=0) == [[]] * 4
    assert k3train.generate(model, []) == []


SAMPLING = {"max_tokens": 20, "temperature": 1.5, "top_p": 0.9, "vocab_size": 200}


def test_samples_depend_on_the_seed_and_the_row(model):
    first, again, other = (k3train.generate(model, [PROMPTS[1]] * 4, seed=s, **SAMPLING) for s in (1, 1, 2))
    assert first == again != other
    assert len({tuple(row) for row in first}) == 4 and np.max(first) < 200


@pytest.mark.parametrize(
    "sizes",
    [
        {"expert": 2, "context": 2, "stage": 2},
        pytest.param({"replica": 2, "data": 3}, marks=pytest.mark.long),
    ],
)
def test_a_mesh_gives_the_same_samples(model, sizes):
    assert k3train.generate(toy(**sizes), PROMPTS, **SAMPLING) == k3train.generate(model, PROMPTS, **SAMPLING)


@pytest.mark.parametrize(("top_p", "kept"), [(None, 5), (0.75, 3), (0.6, 2), (1e-9, 1), (1e-50, 1)])
def test_samples_follow_the_distribution(top_p, kept):
    p = np.array([0.05, 0.4, 0.1, 0.3, 0.15])
    keys = jax.random.split(jax.random.key(0), 20_000)
    drawn = jax.vmap(lambda key: sample(key, np.float32(0.5 * np.log(p)), 0.5, top_p))(keys)
    counts, allowed = np.bincount(drawn, minlength=5), np.argsort(-p)[:kept]
    assert counts[allowed].sum() == len(keys)
    assert kept == 1 or stats.chisquare(counts[allowed], len(keys) * p[allowed] / p[allowed].sum())[1] > 1e-3


def test_the_cache_holds_latents_and_a_fixed_state(model):
    small, large = (empty_cache(Decoder(model), 1, n, 8)[0] for n in (16, 1016))
    small, large = (sum(x.size for x in jax.tree.leaves(cache)) for cache in (small, large))
    assert large - small == 1000 * (CFG.kv_lora_rank + CFG.qk_rope_head_dim)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_paged_attention_is_plain_attention_and_keeps_a_nan_to_its_row(platform):
    rng, last = np.random.default_rng(0), np.array([[-1, -1], [0, -1], [37, 38], [7, 8], [20, 21]])
    q, c = rng.standard_normal((5, 2, 6), "f4"), rng.standard_normal((5, 40, 6), "f4")
    c[np.arange(40) > last.max(1, keepdims=True)], c[3, 2] = np.nan, np.nan
    table, words = rng.permutation(25).reshape(5, 5), np.zeros((25, 8, 6), np.uint32)
    words[table.ravel()] = c.reshape(25, 8, 6).view(np.uint32)
    pages = Pages(jnp.asarray(words), jnp.asarray(table), c.dtype)
    found = jax.jit(paged_attention, static_argnums=(3, 4))(q, last, pages, 0.5, platform)
    for row, query in np.ndindex(last.shape):
        seen = c[row, : last[row, query] + 1]
        want = special.softmax(0.5 * seen @ q[row, query]) @ seen if len(seen) else np.zeros(6)
        np.testing.assert_allclose(found[row, query], want, atol=1e-6)


def test_a_deeper_model_compiles_no_more(caplog):
    def compiled(layers):
        """How many arrays each program takes."""
        sizes = {"num_hidden_layers": layers, "full_attn_layers": (layers,), "first_k_dense_replace": layers}
        model = toy(dataclasses.replace(CFG, **sizes))
        caplog.clear()
        with jax.log_compiles():
            k3train.generate(model, [[1, 2]], max_tokens=3)
        return sorted(len(x.args[1]) for x in caplog.records if x.msg.startswith("Compiling"))

    compiled(2)  # What does not depend on the model is compiled once.
    assert compiled(3) == compiled(40) != []


def test_broken_weights_are_an_error(model):
    broken = fill(model, {"lm_head": values(model)["lm_head"] * np.nan})
    with pytest.raises(K3Error, match="not finite"):
        k3train.generate(broken, PROMPTS, max_tokens=20)


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([[1], []], {}, r"prompts\[1\] must be a list"),
        ([1, 2], {}, r"prompts\[0\] must be a list"),
        (["text"], {}, r"prompts\[0\] must be a list"),
        ([[288]], {}, "from 0 to 287"),
        ([[1]], {"temperature": -1}, "temperature"),
        ([[1]], {"temperature": float("nan")}, "temperature"),
        ([[1]], {"top_p": 0}, "top_p"),
        ([[1]], {"max_tokens": 1.5}, "max_tokens"),
        ([[1]], {"seed": -1}, "seed"),
        ([[1]], {"stop_ids": ["a"]}, "stop_ids"),
        ([[1]], {"stop_ids": 10}, "stop_ids"),
    ],
)
def test_bad_arguments_are_refused(model, prompts, options, message):
    with pytest.raises(InputError, match=message):
        k3train.generate(model, prompts, **options)


def test_the_command_streams_what_it_would_return(model, monkeypatch, capsys):
    monkeypatch.setattr("k3train.cli.arguments.read_weights", lambda args: model)
    monkeypatch.setattr("k3train.cli.arguments.read_tokenizer", lambda args: ByteTokenizer())
    command = ["generate", str(REFERENCE / "tiny"), "--prompt", "héllo", "--max-tokens", "40"]
    assert main(command) == 0
    streamed = capsys.readouterr().out
    assert main([*command, "--json"]) == 0
    [found] = json.loads(capsys.readouterr().out)["samples"]
    assert found["ids"] and streamed == f"héllo{found['text']}\n"
    for extra, message in ((["--prompt", ""], "is empty"), (["--stop", "ab"], "is 2 tokens")):
        assert main(command + extra) == 2
        assert message in capsys.readouterr().err
