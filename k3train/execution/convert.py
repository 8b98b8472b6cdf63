"""Stored weights in the forms that a model wants: merged, packed or unpacked, narrowed, or with more rows."""

import functools
from collections.abc import Callable, Container
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from k3train.config.qat import QatConfig
from k3train.config.tuning import Tuning
from k3train.core.params import shardings, values
from k3train.execution.model import Model
from k3train.model.k3 import K3
from k3train.model.tuning import FORMS, PACKED, SCALE, VOCABULARY_AXIS, merged
from k3train.ops import mx

Forms = dict[str, Any]


def with_rows(w: Any, axis: int, size: int) -> Array:
    """A new token's row is the mean of the others, so that it starts as an unlikely token."""
    shape = (*w.shape[:axis], size - w.shape[axis], *w.shape[axis + 1 :])
    return jnp.concatenate([w, jnp.broadcast_to(w.mean(axis, keepdims=True), shape)], axis)


def _convert(path: str, tuning: Tuning, qat: QatConfig | None, wanted: Forms, forms: Forms) -> Forms:
    def layer(forms: Forms) -> Forms:
        w = merged(forms, tuning, path)
        if PACKED in wanted:
            packed = mx.Packed.of(w, (qat or QatConfig()).weight_rule)
            return {PACKED: packed.codes_JO, SCALE: packed.scales_GO}
        if path in VOCABULARY_AXIS:
            w = with_rows(w, VOCABULARY_AXIS[path], wanted[""].shape[VOCABULARY_AXIS[path]])
        return {"": w.astype(wanted[""].dtype)}

    # A layer at a time: the experts of all layers need not fit in float32.
    return jax.lax.map(layer, forms) if path.startswith("stack.") else layer(forms)


def converted(read: Callable[[str], Array], stored: Model, model: Model, have: Container[str]) -> Forms:
    """The values of those weights of `model` that `stored` has too. Its own adapters are not among them.

    `read(path)` gives those Variables of `stored` that it is said to `have`, on the same mesh. Each is asked
    for once, as it is needed.
    """
    want, found = values(model), dict[str, Array]()
    where = shardings(model, model.mesh) if model.mesh else {}
    for path in sorted(values(K3(stored.cfg)).keys() & values(K3(model.cfg)).keys()):
        forms = {end: read(path + end) for end in ("", *FORMS) if path + end in have}
        wanted = {end: want[path + end] for end in ("", PACKED, SCALE) if path + end in want}
        if len({tuple((end, x.shape, x.dtype) for end, x in each.items()) for each in (forms, wanted)}) > 1:
            wanted = {end: jax.ShapeDtypeStruct(x.shape, x.dtype) for end, x in wanted.items()}
            convert: Any = functools.partial(_convert, path, stored.setup.tuning, model.setup.qat, wanted)
            if model.mesh:  # The compiler chooses how the pieces travel.
                placed = {end: where[path + end] for end in wanted}
                convert = jax.sharding.auto_axes(convert, out_sharding=placed)
            with jax.set_mesh(model.mesh):
                forms = jax.block_until_ready(jax.jit(convert)(forms))
        found |= {path + end: x for end, x in forms.items()}
    return found


def plain_weights(model: Model) -> dict[str, Array]:
    """Each weight under its own name and in float32, whatever forms the model holds."""
    if model.setup.tuning == Tuning():
        return values(model)
    arrays = values(model)
    return converted(arrays.__getitem__, model, model.in_forms(Tuning()), arrays)
