"""`train --check`: all the checks that need no device."""

import logging
from collections.abc import Collection

from k3train.config.schema import Config
from k3train.console import console
from k3train.objectives.rl.tasks import Tasks
from k3train.trainer.inputs import Src, open_inputs, workdir_path
from k3train.trainer.stages import naming_stage, stage_text

log = logging.getLogger(__name__)


def check(
    config: Config,
    init_from: Src,
    devices: int | None,
    workdir: str,
    branch_from: Src,
    named: Collection[str] = (),
) -> None:
    """The workdir is read, in case the run is one that resumes."""
    for index in range(len(config.spans) if devices else 0):
        from k3train.core.mesh import fit_config

        with naming_stage(config, index):
            fit_config(config.stage(index), devices or 1)
    inputs = open_inputs(config, init_from, workdir_path(workdir), branch_from, named)
    config, data, done, position = inputs.config, inputs.data, inputs.done, inputs.position
    for index, span in list(enumerate(config.spans))[(current := config.stage_of(done + 1)) :]:
        if config.stages:
            log.info(stage_text(config, index))
        if isinstance(data, Tasks):
            console.print(data.describe(config.steps * config.train.batch_size // config.rl.group_size))
            continue
        before = max(span.first - 1, done)
        stream = data.stream(done, position, (position["next_batch"] if position else 0) + before - done)
        stream.batch(stream.next_batch, slice(1))
        if index == current:
            data.warn_of_epochs(done, stream)
        console.print(data.corpora[index].describe(stream, span.last - before))
    log.info("The config and the data are in order.")
