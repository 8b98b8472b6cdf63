"""What a command or a call asks the trainer for, and the checks of it that need no device."""

import contextlib
import dataclasses
import os
from collections.abc import Collection, Iterator

from k3train.config.code import is_code
from k3train.config.schema import Config
from k3train.console import console, log
from k3train.errors import InputError
from k3train.trainer.announce import stage_text
from k3train.trainer.inputs import Inputs, Src, open_inputs, workdir_path


@contextlib.contextmanager
def naming_stage(config: Config, index: int) -> Iterator[None]:
    """Says which stage an error is about, if there are stages."""
    try:
        yield
    except InputError as error:
        if not config.stages:
            raise
        raise InputError(f"stages[{index}]: {error}") from error


@dataclasses.dataclass
class Request:
    config: Config
    workdir: str | os.PathLike
    init_from: Src = None
    branch_from: Src = None
    named: Collection[str] = ()
    """The dotted keys that the command itself sets."""
    _inputs: Inputs | None = None

    def open(self) -> Inputs:
        """Only the first call does the work, so a caller may make it early, to refuse bad input at once."""
        self._inputs = self._inputs or open_inputs(
            self.config, self.init_from, workdir_path(self.workdir), self.branch_from, self.named
        )
        return self._inputs

    def check(self, devices: int | None) -> None:
        """`train --check`. The workdir is read, in case the run is one that resumes."""
        for index in range(len(self.config.spans) if devices else 0):
            from k3train.core.mesh import fit_config

            with naming_stage(self.config, index):
                fit_config(self.config.stage(index), devices or 1)
        config = (inputs := self.open()).config
        if is_code(config.optimizer.name):
            from k3train.planning.memory import stored_bytes

            stored_bytes(config)  # It builds the optimiser, and the shapes of its state.
        for each in config.model.sublayers:
            from k3train.execution.stack import trace_sublayer

            trace_sublayer(config.model, each.kind)
        for index in range(config.stage_of(inputs.done + 1), len(config.spans)):
            if config.stages:
                log.info(stage_text(config, index))
            console.print(inputs.data.preview(index, inputs.done, inputs.position))
        log.info("The config and the data are in order.")
