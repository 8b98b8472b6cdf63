import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from k3train.ops import mx
from tests.vectors import vectors

CASES = [("mxfp4", mx.FP4, rule) for rule in ("floor", "even", "rceil")]
CASES += [("mxfp8", mx.FP8, rule) for rule in ("floor", "rceil")]


def same_bits(got, want):
    return np.asarray(got).tobytes() == np.asarray(want).tobytes()


@pytest.mark.parametrize(("name", "element", "rule"), CASES)
@pytest.mark.parametrize("wrap", [lambda f, **_: f, jax.jit], ids=["eager", "jit"])
def test_the_vectors_match_exactly(name, element, rule, wrap):
    x, want = vectors("mx.")["x"], vectors(f"{name}.{rule}.")
    stored, scale = wrap(mx.encode, static_argnums=(1, 2))(x, element, rule)
    assert same_bits(stored, want["packed" if element == mx.FP4 else "bits"])
    assert same_bits(scale, want["scale"])
    assert same_bits(wrap(mx.fake_quantize, static_argnums=(1, 2))(x, element, rule), want["dequant"])
    if element == mx.FP4:
        assert same_bits(wrap(mx.decode_fp4)(stored, scale), want["dequant"])


@pytest.mark.parametrize(("name", "element", "rule"), CASES)
def test_any_magnitude_matches_float64_arithmetic(name, element, rule):
    rng = np.random.default_rng(0)
    # Few significant bits, so that ties and the rules' own edges are common.
    x = rng.integers(-64, 65, (4000, 32)) * 2.0 ** rng.integers(-3, 1, (4000, 32))
    x = (x * rng.integers(1, 9, (4000, 1)) * 2.0 ** rng.integers(-100, 100, (4000, 1))).astype(np.float32)
    peak = np.abs(x).max(-1, keepdims=True).astype(np.float64)
    significand, exponent = np.frexp(peak)
    exponent = {
        "floor": exponent - 1 - element.max_exponent,
        "even": exponent - 1 - element.max_exponent + (2 * significand >= 1.75),
        "rceil": np.ceil(np.log2(peak / element.largest)),
    }[rule]
    kind = ml_dtypes.float4_e2m1fn if element == mx.FP4 else ml_dtypes.float8_e4m3fn
    want = np.clip(x / 2.0**exponent, -element.largest, element.largest).astype(kind).astype(np.float64)
    assert np.array_equal(mx.fake_quantize(x, element, rule), want * 2.0**exponent)


@pytest.mark.parametrize("first", ["floor", "even", "rceil"])
@pytest.mark.parametrize("second", ["floor", "even", "rceil"])
def test_quantising_again_keeps_the_values(first, second):
    once = mx.fake_quantize(np.random.default_rng(1).standard_normal((200, 64), np.float32), mx.FP4, first)
    assert np.array_equal(mx.fake_quantize(once, mx.FP4, second), once)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_the_gradient_passes_straight_through(dtype):
    x = jnp.asarray(vectors("mx.")["x"], dtype)
    y, pull_back = jax.vjp(lambda x: mx.fake_quantize(x, mx.FP4, "floor"), x)
    assert y.dtype == dtype and not np.array_equal(y, x)
    assert same_bits(pull_back(x)[0], x)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_is_never_hidden(bad):
    x = np.ones(64, np.float32)
    x[3] = bad
    for y in (mx.fake_quantize(x, mx.FP8, "rceil"), mx.decode_fp4(*mx.encode(x, mx.FP4, "floor"))):
        assert np.isnan(y[:32]).all() and (y[32:] == 1).all()
