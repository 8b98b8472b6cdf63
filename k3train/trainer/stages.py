"""How a curriculum's stages are named to the user."""

import contextlib
from collections.abc import Iterator

from k3train.config.schema import Config
from k3train.errors import InputError


@contextlib.contextmanager
def naming_stage(config: Config, index: int) -> Iterator[None]:
    """Says which stage an error is about, if there are stages."""
    try:
        yield
    except InputError as error:
        if not config.stages:
            raise
        raise InputError(f"stages[{index}]: {error}") from error


def stage_text(config: Config, index: int) -> str:
    span, train = config.spans[index], config.stage(index).train
    return (
        f"Stage {index + 1} of {len(config.spans)}: steps {span.first:,} to {span.last:,}, each "
        f"{train.batch_size:,} x {train.seq_len:,} tokens."
    )
