"""A user's optax transformation, made fit for the sharded step and for checkpoints."""

import functools
import inspect
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from k3train.config import code
from k3train.config.optimizer import OptimizerConfig
from k3train.core.params import ParamSpec
from k3train.errors import InputError


def _is_key(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _plain(state: Any) -> Any:
    """With raw data for random keys, which a checkpoint can hold."""
    arrays = jax.tree.map(jnp.asarray, state)
    return jax.tree.map(lambda x: jax.random.key_data(x) if _is_key(x) else x, arrays)


def custom_optimizer(
    cfg: OptimizerConfig, specs: dict[str, ParamSpec], learning_rate: ArrayLike
) -> optax.GradientTransformation:
    """`function(learning_rate, **options)`. It also gets `specs`, if it has a parameter of that name."""
    blaming = functools.partial(code.blaming, "optimizer.name", cfg.name)
    with blaming():
        function = code.resolve(cfg.name)
        asked = {"specs": specs} if "specs" in inspect.signature(function).parameters else {}
        own = function(learning_rate, **asked, **cfg.options)
        if not isinstance(own, optax.GradientTransformation):
            raise InputError(f"{cfg.name} must return an optax transformation, not {type(own).__name__}")

    @blaming()
    def init(params: Any) -> Any:
        state = _plain(own.init(params))
        if optax.tree_utils.tree_get_all_with_path(state, "learning_rate"):
            raise InputError("its state holds the learning rate, which would then never change")
        return state

    def step(gradients: Any, state: Any, params: Any) -> Any:
        fresh = jax.eval_shape(own.init, params)
        typed = jax.tree.map(lambda x, y: jax.random.wrap_key_data(x) if _is_key(y) else x, state, fresh)
        updates, new = own.update(gradients, typed, params)
        return updates, jax.tree.map(lambda x, old: x.astype(old.dtype), _plain(new), state)

    @blaming()
    def update(gradients: Any, state: Any, params: Any = None) -> Any:
        # The compiler chooses the shardings within, so that code written for one device runs on any mesh.
        shardings = jax.tree.map(lambda x: jax.typeof(x).sharding, (params, state))
        with jax.sharding.use_abstract_mesh(jax.tree.leaves(shardings)[0].mesh):
            return jax.sharding.auto_axes(step, out_sharding=shardings)(gradients, state, params)

    return optax.GradientTransformation(init, update)
