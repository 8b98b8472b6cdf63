"""A whole run: its devices, its checks, its workdir, and a `Trainer` for each stage and each rollback."""

import contextlib
import dataclasses
import functools
import gc
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from etils import epath

from k3train import storage
from k3train.config.files import load_config, with_implied
from k3train.config.parse import to_dict
from k3train.config.trust import trusting
from k3train.console import show_logs
from k3train.errors import K3Error
from k3train.execution.kernels import check_backends
from k3train.runtime import hosts
from k3train.runtime.devices import configure_runtime
from k3train.runtime.signals import catching_signals
from k3train.runtime.watchdog import Watchdog
from k3train.trainer.callbacks.guard import Callback, UserCallbacks
from k3train.trainer.capacity import check_capacity
from k3train.trainer.devices import start_for
from k3train.trainer.inputs import Inputs
from k3train.trainer.loop import Restart, Trainer
from k3train.trainer.program import Program
from k3train.trainer.request import Request, naming_stage
from k3train.trainer.workdir import open_workdir


def train(
    config: Any,
    workdir: str | os.PathLike,
    *,
    init_from: str | os.PathLike | None = None,
    branch_from: str | os.PathLike | None = None,
    devices: Sequence[Any] | None = None,
    overrides: Mapping[str, Any] | None = None,
    callbacks: Iterable[Callback] = (),
    trust_code: bool = False,
) -> dict[str, Any]:
    """Trains in `workdir`, going on from its newest checkpoint if it has one.

    Args:
        config: A ConfigDict, a preset's name or a config file's path.
        init_from: A workdir, a step or a Hugging Face directory, for its weights and model section.
        branch_from: Another workdir or one of its steps, to go on from with its optimiser and data position.
        devices: By default, all of them.
        overrides: Values by dotted key, as the command line's flags give them. A run that resumes may change
            what it learns only in these keys, unless `train.allow_change` is set.
        callbacks: Each is called as `callback(step, metrics)`, in process 0 alone, with a copy of each row
            that `metrics.jsonl` gets. Steps that a rollback takes again are reported again. If one raises,
            the run finishes the steps under way and saves, and then this function raises that error.
        trust_code: Imports the code that `init_from`, a teacher or a reference model names. What `config`
            itself names is always imported.

    Returns:
        The last `step`, the `tokens` so far, and that step's `eval_` fields if it was evaluated.
    """
    show_logs()
    request = Request(
        load_config(config, overrides), workdir, init_from, branch_from, with_implied(overrides)
    )
    configure_runtime(training=request.config)
    with catching_signals(), trusting(trust_code, request.config.user_code):
        if devices is None:
            start_for(request.config, init_from)
        return run_request(request, devices, callbacks)


def run_request(
    request: Request, devices: Sequence[Any] | None = None, callbacks: Iterable[Callback] = ()
) -> dict[str, Any]:
    """`train`, for a caller that catches signals and has started the devices."""
    with UserCallbacks(callbacks) as guarded:
        with hosts.sync_errors():
            inputs, path = request.open(), storage.as_path(request.workdir)
        hosts.require_equal(inputs.facts())
        choices = {}
        with hosts.sync_errors():
            for index in range(len(inputs.config.spans)):
                with naming_stage(inputs.config, index):
                    program = Program(inputs.config.stage(index), devices)
                    check_capacity(program.abstract_state, program.mesh, program.model.frozen_paths())
                    check_backends(program.setup)
                    choices[f"stage {index + 1}"] = to_dict(program.setup.mesh) | to_dict(
                        program.setup.compute
                    )
        hosts.require_equal(choices)
        try:
            return _train_in(path, inputs, devices, guarded)
        except OSError as error:
            if isinstance(error, K3Error):
                raise
            raise storage.fault(path, error) or K3Error(
                f"{error}. The checkpoints in {path} are intact; once that is mended, the same command goes "
                "on from the newest."
            ) from error


def _train_in(
    path: epath.Path, inputs: Inputs, devices: Sequence[Any] | None, callbacks: UserCallbacks
) -> dict[str, Any]:
    config = inputs.config
    # One at a time, so that a finished stage's compiled step is let go.
    programs = functools.lru_cache(1)(lambda index: Program(config.stage(index), devices).with_kernels())
    with open_workdir(path) as workdir, Watchdog(config.recovery) as watchdog:
        watchdog.expect_slow("Trying the kernels")
        for index in reversed(range(len(config.spans))):  # While the devices are empty.
            programs(index)
        while True:
            with contextlib.suppress(Restart):
                return Trainer(inputs, programs, workdir, watchdog, callbacks).run()
            inputs = dataclasses.replace(inputs, before=None)
            gc.collect()  # The devices may not have room for two states.
