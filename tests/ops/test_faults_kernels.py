"""`auto` keeps XLA where a kernel is racy, slightly wrong, or compiled by a Triton with a known fault."""

import itertools
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from k3train.execution import kernels
from k3train.ops import auto, trials
from k3train.ops.grouped_matmul.trial import Experts
from k3train.ops.grouped_matmul.xla import looped_matmul
from tests.toys import config

pytest_plugins = ["tests.trainer.fixtures"]

TRIAL = Experts(rows=40, experts=3, tile=8, width=16, inner=16)


@pytest.fixture
def accepts(use_kernel):
    """Whether a new process would take `kernel` for right."""

    def run(kernel, dtype="bfloat16", trial=TRIAL):
        use_kernel(kernel)
        return auto.choose.__wrapped__(trial, dtype, jax.devices()[0], only="pallas_interpret") != "xla"

    return run


def with_gradient(change):
    """The grouped matmul, with `change` applied to its weights' gradient."""
    marked = jax.custom_vjp(lambda w: w)
    marked.defvjp(lambda w: (w, None), lambda _, dw: (change(dw),))
    return lambda x, w, tiles: looped_matmul(x, marked(w), tiles)


def racy(every):
    """One call in `every` has the last bit of one value wrong."""
    calls = itertools.count(1)

    def flip(dw):
        dw = np.array(dw)
        dw.view(np.uint32)[0, 0, 0] ^= next(calls) % every == 0
        return dw

    return with_gradient(lambda dw: jax.pure_callback(flip, jax.ShapeDtypeStruct(dw.shape, dw.dtype), dw))


def test_a_race_that_changes_one_bit_now_and_then_is_caught_and_remembered(accepts, said):
    assert not accepts(racy(every=15))
    assert "the same inputs gave different results" in said.text
    assert not accepts(racy(every=10**6))


def test_the_same_kernel_without_the_race_is_taken(accepts):
    assert accepts(racy(every=10**6))


@pytest.mark.parametrize(
    ("dtype", "change"),
    [
        ("bfloat16", lambda dw: 1.015 * dw),
        ("float32", lambda dw: jax.lax.reduce_precision(dw, exponent_bits=8, mantissa_bits=10)),
    ],
    ids=["off by 1.5%", "TF32 for float32"],
)
def test_a_slightly_wrong_kernel_is_caught(accepts, said, dtype, change):
    assert not accepts(with_gradient(change), dtype)
    assert "is WRONG: off by" in said.text


def test_one_wrong_row_of_a_large_array_is_caught():
    want = np.random.default_rng(0).standard_normal((2**15, 128), np.float32)
    got = want.astype(jnp.bfloat16)
    assert trials.worst_error([got], [want]) < auto.TOLERANCE["bfloat16"] / 4
    got[12345] = 0
    assert np.linalg.norm(got - want) / np.linalg.norm(want) < auto.TOLERANCE["bfloat16"]
    assert trials.worst_error([got], [want]) > auto.TOLERANCE["bfloat16"]


@pytest.mark.parametrize(
    ("version", "capability", "kept"),
    [
        ("3.6.0", "8.0", {"kda", "attention", "experts", "attn_res"}),
        ("3.6.0", "9.0", set()),
        ("3.7.0", "9.0", set()),
        ("3.7.1+git1234", "9.0", {"kda", "attention", "experts", "attn_res"}),
        ("3.7.1", "10.0", {"attention", "experts", "attn_res"}),
        ("3.7.1", "12.0", {"attention", "experts", "attn_res"}),
        ("3.10.0", "10.0", {"kda", "attention", "experts", "attn_res"}),
    ],
)
def test_a_triton_with_a_known_fault_is_not_used(monkeypatch, version, capability, kept):
    monkeypatch.setitem(sys.modules, "triton", types.SimpleNamespace(__version__=version))
    monkeypatch.setattr(auto, "why_not", lambda *_: None)
    monkeypatch.setattr(auto, "_figures", lambda *_: auto.Figures(0, 1, 2))
    gpu, cfg = types.SimpleNamespace(platform="gpu", compute_capability=capability), config()
    ops = kernels.trials_of(cfg.model, cfg.mesh, 1, 64)
    assert {op for op in kernels.OPS if auto.choose.__wrapped__(ops[op], "bfloat16", gpu) != "xla"} == kept


@pytest.mark.parametrize(("wrong_size", "chosen"), [(None, "triton"), (20, "xla")])
def test_attention_must_be_right_at_the_towers_head_size_too(monkeypatch, wrong_size, chosen):
    def verdict(trial, *_, only=None):
        return "xla" if getattr(trial, "key_size", 0) == wrong_size else "triton"

    monkeypatch.setattr(kernels, "choose", verdict)
    cfg = config(model__vision__qkv_hidden_size=40, model__vision__vt_num_attention_heads=2)
    assert kernels.for_loading(cfg.model, cfg.compute, cfg.mesh, None).attention == chosen
