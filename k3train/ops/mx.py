"""The OCP Microscaling formats: 32 neighbouring values share a power-of-two scale.

Exponents are read from and written to the floats' bits. `log2`, `exp2` and the casts to narrow floats each
round or overflow in ways of their own.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from k3train.config.qat import GROUP, Rule

_FRACTION_BITS, _BIAS = 23, 127
_FRACTION = (1 << _FRACTION_BITS) - 1
_NAN_SCALE = 255
_FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class Element(NamedTuple):
    fraction_bits: int
    min_exponent: int
    max_exponent: int
    largest: float


FP4 = Element(1, 0, 2, 6.0)
FP8 = Element(3, -6, 8, 448.0)


def _bits(x: Array) -> Array:
    return jax.lax.bitcast_convert_type(x, jnp.int32)


def _float(bits: Array) -> Array:
    return jax.lax.bitcast_convert_type(bits, jnp.float32)


def magnitudes(x: Array) -> Array:
    """The bits of `abs(x)`. They sort as the values do, with NaN on top."""
    return _bits(x.astype(jnp.float32)) & 0x7FFFFFFF


def scale_of(peak: Array, element: Element, rule: Rule) -> Array:
    """The scale's byte, its exponent plus 127, for groups whose largest of `magnitudes` is `peak`."""
    exponent = peak >> _FRACTION_BITS
    # The significand past which the scale doubles.
    limit = {
        "floor": _FRACTION,
        "even": _FRACTION - (1 << (_FRACTION_BITS - element.fraction_bits - 1)),
        "rceil": int((element.largest / 2**element.max_exponent - 1) * 2**_FRACTION_BITS),
    }[rule]
    scale = jnp.maximum(exponent - element.max_exponent + ((peak & _FRACTION) > limit), 0)
    return jnp.where(exponent == _NAN_SCALE, _NAN_SCALE, scale)


def _elements(x: Array, scale: Array, element: Element) -> Array:
    """`x` over its scale, clamped, then rounded to the nearest element with ties to the even code."""
    y = x.astype(jnp.float32) * _float((2 * _BIAS - scale) << _FRACTION_BITS)
    y = jnp.clip(y, -element.largest, element.largest)
    step = jnp.maximum(magnitudes(y) >> _FRACTION_BITS, _BIAS + element.min_exponent) - element.fraction_bits
    return jnp.round(y * _float((2 * _BIAS - step) << _FRACTION_BITS)) * _float(step << _FRACTION_BITS)


def _rescaled(elements: Array, scale: Array) -> Array:
    """Byte 0 decodes to zero: its 2**-127 is subnormal, which most devices flush."""
    return elements * jnp.where(scale == _NAN_SCALE, jnp.nan, _float(scale << _FRACTION_BITS))


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def rounded(x: Array, scale: Array, element: Element) -> Array:
    """The value that `x` has once stored under `scale`. The gradient passes straight through."""
    return _rescaled(_elements(x, scale, element), scale).astype(x.dtype)


rounded.defjvp(lambda element, inputs, tangents: (rounded(*inputs, element), tangents[0]))


def _groups(x: Array, element: Element, rule: Rule) -> tuple[Array, Array]:
    groups = x.reshape(*x.shape[:-1], -1, GROUP)
    return groups, scale_of(magnitudes(jax.lax.stop_gradient(groups)).max(-1, keepdims=True), element, rule)


def fake_quantize(x: Array, element: Element, rule: Rule) -> Array:
    """`rounded`, in groups along the last axis. A group with a non-finite value becomes NaN."""
    return rounded(*_groups(x, element, rule), element).reshape(x.shape)


def encode(x: Array, element: Element, rule: Rule) -> tuple[Array, Array]:
    """Bytes of the elements and of the scales, along the last axis. FP4 packs even columns in low nibbles."""
    groups, scale = _groups(x, element, rule)
    y = _elements(groups, scale, element).reshape(x.shape)
    if element == FP8:
        stored = jax.lax.bitcast_convert_type(y.astype(jnp.float8_e4m3fn), jnp.uint8)
    else:
        codes = sum(jnp.abs(y) >= value for value in _FP4_VALUES[1:]) + 8 * jnp.signbit(y)
        stored = codes[..., ::2] + 16 * codes[..., 1::2]
    return stored.astype(jnp.uint8), scale[..., 0].astype(jnp.uint8)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """Matrices `[..., in, out]` as MXFP4's bytes, grouped along `in`: 17 bytes for 32 weights."""

    codes_JO: Array
    scales_GO: Array

    @classmethod
    def of(cls, w_IO: Array, rule: Rule) -> "Packed":
        return cls(*(x.mT for x in encode(w_IO.mT, FP4, rule)))

    def __getitem__(self, index: Any) -> "Packed":
        """Along the axes before the matrix's own."""
        return Packed(self.codes_JO[index], self.scales_GO[index])

    def unpacked(self, dtype: DTypeLike = jnp.float32) -> Array:
        """Exact in bfloat16 too."""
        *groups, outputs = self.scales_GO.shape
        pairs = self.codes_JO.reshape(*groups, GROUP // 2, 1, outputs).astype(jnp.int32)
        codes = pairs >> jnp.array([[0], [4]])
        # From 1 upwards, a code's three bits are the end of a float's exponent and the start of its fraction.
        size, half = codes & 7, (_BIAS - 1) << _FRACTION_BITS
        bits = jnp.where(size < 2, size * half, half + (size << (_FRACTION_BITS - 1))) | ((codes & 8) << 28)
        found = _rescaled(_float(bits), self.scales_GO[..., None, None, :].astype(jnp.int32))
        return found.astype(dtype).reshape(*groups[:-1], -1, outputs)


def decode_fp4(packed: Array, scale: Array) -> Array:
    """Float32 values from what `encode` gives for FP4."""
    return Packed(packed[..., None], scale[..., None]).unpacked()[..., 0]
