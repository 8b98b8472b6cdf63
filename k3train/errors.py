"""The failures that have an exit code of their own."""


class K3Error(Exception):
    """A failure that the command line reports as one message, without a traceback."""

    exit_code = 1


class InputError(K3Error, ValueError):
    """A bad config or input. The message names the key, or the file and line, and what to do."""

    exit_code = 2


class Damaged(InputError):
    """A checkpoint cannot be read, or does not hold what was saved."""


class NotFinite(K3Error):
    """Sampling cannot go on."""

    def __init__(self) -> None:
        super().__init__("the model's logits are not finite")


class Diverged(K3Error):
    """Training diverged and rolling back did not help. The last good checkpoint is intact."""

    exit_code = 3


class Preempted(K3Error):
    """The run saved and stopped on a signal. The same command continues it."""

    exit_code = 75
