"""When a run is started again: after any crash, until several in a row have left no new checkpoint."""

import dataclasses
import json
import signal
import sys

from k3train.errors import Diverged, InputError, K3Error, Preempted

BAD_INPUT, DIVERGED, PREEMPTED = InputError.exit_code, Diverged.exit_code, Preempted.exit_code
# The same command would end in the same way.
FINAL = (BAD_INPUT, DIVERGED)
MAX_RESTARTS = 5
FORMAT_VERSION = 1


def say(message: str) -> None:
    print(f"k3train launch: {message}", file=sys.stderr, flush=True)


def is_crash(code: int) -> bool:
    return code not in (0, PREEMPTED, *FINAL)


def ending(code: int) -> str:
    """For a return code of `subprocess`."""
    return f"exited with {code}" if code >= 0 else f"was ended by signal {-code} ({signal.strsignal(-code)})"


@dataclasses.dataclass
class RestartCounter:
    """The attempts that have ended since the workdir's newest checkpoint last changed."""

    workdir: str
    step: int = 0
    crashes: int = 0
    stops: int = 0
    """Those that exited 75."""

    def refresh(self) -> None:
        """Starts the count afresh if there is a new checkpoint, which after a rollback is an earlier step."""
        from k3train import storage
        from k3train.checkpoint.steps import whole_steps

        try:
            step = max(whole_steps(storage.as_path(self.workdir) / "checkpoints"), default=0)
        except (K3Error, OSError) as error:
            say(f"Counting no new checkpoint, as they cannot be listed: {error}")
            return
        if step != self.step:
            self.step, self.crashes, self.stops = step, 0, 0

    def is_over(self, limit: int, advice: str = "") -> bool:
        """Whether there have been too many crashes. If so, it says that the launcher gives up."""
        if self.crashes > limit:
            say(f"Giving up after {self.crashes} crashes in a row with {self.since}.{advice}")
        return self.crashes > limit

    def survives_crash(self, limit: int) -> bool:
        """Counts one, and says whether to start again."""
        self.refresh()
        self.crashes += 1
        if self.is_over(limit, " See the errors above."):
            return False
        say(f"Restart {self.crashes} of at most {limit} with {self.since}.")
        return True

    @property
    def since(self) -> str:
        return f"no checkpoint since step {self.step}" if self.step else "no checkpoint"

    @classmethod
    def load(cls, workdir: str, name: str) -> "RestartCounter":
        """What `save` left under `name`, for a launcher that does not outlive an attempt."""
        from k3train import storage

        try:
            saved = json.loads(storage.read_bytes(storage.as_path(workdir) / ".restarts" / f"{name}.json"))
        except FileNotFoundError:
            return cls(workdir)
        return cls(workdir, saved["step"], saved["crashes"], saved["stops"])

    def save(self, name: str) -> None:
        from k3train import storage

        counts = {"step": self.step, "crashes": self.crashes, "stops": self.stops}
        path = storage.as_path(self.workdir) / ".restarts" / f"{name}.json"
        storage.write_atomically(path, json.dumps({"format_version": FORMAT_VERSION, **counts}))
