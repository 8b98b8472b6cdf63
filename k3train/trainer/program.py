"""A config bound to devices: the mesh, the model's structure, the state's layout and the jitted step."""

import concurrent.futures
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.extend import core
from jax.sharding import NamedSharding, PartitionSpec

from k3train.config.qat import QatConfig
from k3train.config.schema import Config
from k3train.config.tuning import Tuning
from k3train.core.flags import quick_cpu_options, step_options
from k3train.core.mesh import BATCH, build_mesh
from k3train.core.params import RouterBias, initialize, partition_specs, specs, variables
from k3train.data.batch import pack_for
from k3train.errors import InputError
from k3train.execution.build import run_keys
from k3train.execution.kernels import OPS, check_backends, for_training
from k3train.execution.model import Model
from k3train.execution.stack import call
from k3train.model.setup import Setup
from k3train.objectives.registry import objective_for
from k3train.ops.backends import FAST
from k3train.ops.cross_entropy import target_log_probs
from k3train.optim.recipe import Arrays, build_optimizer
from k3train.optim.state import state_specs
from k3train.planning.choices import for_devices
from k3train.runtime.cpu_step import PlannedStep
from k3train.runtime.devices import can_be_cut, in_pieces
from k3train.runtime.heap import CpuStep
from k3train.runtime.pieces import Plan, cut
from k3train.runtime.trace_cache import remembered
from k3train.trainer.state import TrainState
from k3train.trainer.step import train_step

# The jitted functions whose passes are pieces of their own: a sub-layer, and the head.
_SHARED: tuple[Any, ...] = call, target_log_probs


def equations(jaxpr: Any) -> Iterator[Any]:
    """Those of nested jaxprs too, each of which is visited once."""
    left, seen = [jaxpr], set[int]()
    while left:
        for equation in left.pop().eqns:
            yield equation
            inner = {id(body): body for body in core.jaxprs_in_params(equation.params)}
            left += [body for key, body in inner.items() if key not in seen]
            seen.update(inner)


class Program:
    """Building one compiles and allocates nothing, so the devices may be compile-only ones."""

    def __init__(
        self, config: Config, devices: Sequence[Any] | None = None, tuning: Tuning | None = None
    ) -> None:
        self._devices = devices = list(devices or jax.devices())
        self.config, self.chosen = config, for_devices(config, devices)
        self.mesh = build_mesh(self.chosen.mesh, devices)
        tuning = tuning or config.tuning
        balances = config.optimizer.balancing == "quantile" and any(
            map(tuning.trains, ({"routers"}, {"routers", "mtp"}))
        )
        self.setup = Setup(
            self.chosen.compute,
            self.chosen.mesh,
            devices[0].platform,
            config.train.microbatches,
            config.optimizer.balance_bins if balances else None,
            None if config.qat.start_step is None else config.qat,
            tuning,
        )
        self.model, self.objective = Model(config.model, self.setup, self.mesh), objective_for(config)
        self.everywhere = NamedSharding(self.mesh, PartitionSpec())
        self.batch_sharding = NamedSharding(self.mesh, BATCH)

        self._compiling: concurrent.futures.Future | None = None
        self.abstract_state = self._abstract_state()
        self.state_shardings = jax.tree.map(lambda x: x.sharding, self.abstract_state)
        self.train_step = jax.jit(
            functools.partial(train_step, self.objective, self.model),
            out_shardings=(self.state_shardings, self.everywhere),
            donate_argnums=0,
        )

    def with_kernels(self) -> "Program":
        """The program whose backends are resolved, which may run trials. All hosts must call it."""
        if self.setup.platform not in FAST:
            check_backends(self.setup)
            return self
        fitted = dataclasses.replace(self.config, mesh=self.setup.mesh)
        compute = for_training(fitted, self.mesh)
        return Program(dataclasses.replace(self.config, compute=compute), self._devices)

    @functools.cached_property
    def _unquantized(self) -> "Program":
        return Program(dataclasses.replace(self.config, qat=QatConfig()), self._devices, self.setup.tuning)

    def at(self, step: int) -> "Program":
        """The program that takes this step. Those before `qat.start_step` have their own."""
        return self._unquantized if self.setup.qat and not self.setup.qat.covers(step) else self

    def _start(self, weights: Arrays, key: jax.Array) -> TrainState:
        params = {path: weights[path] for path in variables(self.model, nnx.Param)}
        biases = {path: weights[path] for path in variables(self.model, RouterBias)}
        if not (trained := self.objective.trained(self.model, specs(self.model))):
            raise InputError("train.freeze: with lora.targets and the objective, it leaves nothing to train")
        optimizer = build_optimizer(self.config.optimizer, trained, 0.0, self.setup.dtype)
        moments = optimizer.init(self.objective.trained(self.model, params))
        return TrainState(params, biases, moments, jax.random.key_data(key), jnp.zeros((), jnp.int32))

    def _abstract_state(self) -> TrainState:
        shapes = {path: node.get_value() for path, node in variables(self.model).items()}
        state = jax.eval_shape(lambda weights: self._start(weights, jax.random.key(0)), shapes)
        stored: Any = partition_specs(self.model, self.setup.mesh)
        moments = state_specs(state.optimizer, variables(self.model, nnx.Param), self.setup.mesh)
        params, biases = ({path: stored[path] for path in group} for group in state[:2])

        def locate(path: tuple, x: jax.ShapeDtypeStruct, spec: PartitionSpec) -> jax.ShapeDtypeStruct:
            sharding = NamedSharding(self.mesh, spec)
            if self.config.compute.offload_optimizer and path[0].name == "optimizer" and x.ndim:
                sharding = sharding.with_memory_kind("pinned_host")
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

        whole: Any = PartitionSpec()
        return jax.tree.map_with_path(locate, state, TrainState(params, biases, moments, whole, whole))

    def saved(self, state: TrainState) -> TrainState:
        """What a checkpoint holds: under an adapter, nothing of the base."""
        frozen = self.model.frozen_paths() if self.config.lora.rank else set()
        params, biases = ({path: x for path, x in group.items() if path not in frozen} for group in state[:2])
        return state._replace(params=params, biases=biases)

    def initial_state(self, weights: Arrays | None = None) -> TrainState:
        """A run's first state, from `weights` that are already on the mesh, and fresh ones for the rest."""

        def start(seed: jax.Array, weights: Arrays | None) -> TrainState:
            for_weights, for_run = run_keys(seed)
            return self._start(initialize(self.model, for_weights, self.mesh) | (weights or {}), for_run)

        with jax.set_mesh(self.mesh):
            seed = np.uint32(self.config.train.seed)
            # It runs once, so on CPU optimising it takes longer than it saves, unless the model is large.
            level = int(sum(x.size for x in self.abstract_state.params.values()) > 2**23)
            options = quick_cpu_options() | {"xla_backend_optimization_level": level}
            options = options if self.setup.platform == "cpu" else {}
            return jax.jit(
                start, out_shardings=self.state_shardings, donate_argnums=1, compiler_options=options
            )(seed, weights)

    def trace(self) -> jax.stages.Traced:
        """The training step, from shapes alone."""
        shape = self.config.train.batch_size, self.config.train.seq_len
        batch = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(shape + x.shape[2:], x.dtype, sharding=self.batch_sharding),
            self.objective.example_batch(pack_for(self.config.model.vision, [[]], 2)),
        )
        return self.train_step.trace(self.abstract_state, batch, jax.ShapeDtypeStruct((), jnp.float32))

    def lower(self) -> jax.stages.Lowered:
        return self.trace().lower()

    def compiler_options(self, devices: int | None = None) -> dict[str, Any]:
        """The step's, in a process with this many devices. By default, those of this one."""
        platform = self.setup.platform
        ragged = platform == "gpu" and any(
            each.primitive.name == "ragged_all_to_all" for each in equations(self.trace().jaxpr.jaxpr)
        )
        return step_options(platform, devices or len(self.mesh.local_devices), ragged)

    def plan(self) -> Plan:
        """The programs that make the step in one CPU process."""
        shared = [function.__name__ for function in _SHARED] if in_pieces(self.config) else []
        return cut(self.trace(), self.mesh, (self.state_shardings, self.everywhere), shared)

    def _in_one_cpu_process(self) -> CpuStep:
        # A user's code may read anything, and an interpreted kernel calls back into this process.
        backends = {getattr(self.setup.compute, op) for op in OPS}
        is_plain = not self.config.user_code and backends <= {"auto", "xla", "reference"}
        with remembered((self.config, self.setup) if is_plain else None, self.mesh, self.plan) as plan:
            step = PlannedStep(plan, self.compiler_options())
        return CpuStep(step, step.programs)

    def _compile(self) -> Callable:
        if (on_cpus := self.setup.platform == "cpu") and can_be_cut(self.config):
            return self._in_one_cpu_process()
        step = self.lower().compile(self.compiler_options())
        return CpuStep(step, [step]) if on_cpus else step

    def start_compiling(self) -> concurrent.futures.Future:
        """Compiles the training step once, in the background, so that the state can be made meanwhile."""
        if self._compiling is None:
            self._compiling = concurrent.futures.ThreadPoolExecutor(1, "compile").submit(self._compile)
        return self._compiling

    def put(self, batch: Any) -> Any:
        """Places a whole NumPy batch on the mesh. One that is there already is left alone."""
        if isinstance(batch.inputs, jax.Array):
            return batch
        return jax.tree.map(
            lambda x: jax.make_array_from_callback(x.shape, self.batch_sharding, x.__getitem__), batch
        )
