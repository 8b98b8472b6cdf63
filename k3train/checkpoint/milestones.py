"""Which checkpoints no later command may delete."""

from etils import epath

from k3train import storage
from k3train.checkpoint.metadata import read_metadata
from k3train.config.files import load_config
from k3train.errors import InputError

# An empty file in a step's folder.
MILESTONE = "milestone"


def is_milestone(folder: epath.Path, step: int) -> bool:
    """Whether it was one under the config that it was saved with, or has been marked since."""
    path = folder / str(step)
    try:
        return storage.exists(path / MILESTONE) or load_config(read_metadata(path).config).is_milestone(step)
    except InputError:
        return True  # What cannot be told is not deleted.
