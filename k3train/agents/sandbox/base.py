"""What every kind of sandbox does."""

import abc
import dataclasses
import posixpath
from typing import Any, NamedTuple, Self

from k3train.errors import K3Error

VERSION = 1
Handle = dict[str, Any]
"""JSON, from which a backend brings a sandbox back."""


class SandboxUnavailable(K3Error):
    """No sandbox can be had, so the run must stop."""

    stops_the_run = True


class LimitExceeded(Exception):
    """The code went past a limit. The sandbox is not to be used again."""

    def __init__(self, limit: str) -> None:
        super().__init__(f"the sandbox's limit on {limit} was passed")
        self.limit = limit


@dataclasses.dataclass(frozen=True)
class Limits:
    """For each command. All the values are our choice."""

    seconds: float = 10.0
    memory: int = 2**29
    processes: int = 32
    """With threads."""
    disk: int = 2**25
    files: int = 2048
    output: int = 2**20


class Finished(NamedTuple):
    code: int
    output: str
    """Standard output and error, together."""


def checked_path(path: str) -> str:
    """Relative to the working folder, and inside it."""
    normal = posixpath.normpath(path)
    if normal.startswith("/") or normal.split("/")[0] in (".", "..") or "\0" in normal:
        raise ValueError(f"{path[:80]!r} is not a file's path within the working folder")
    return normal


class Sandbox(abc.ABC):
    """A working folder and a shell, with no network. Closing it frees all that it holds."""

    @abc.abstractmethod
    def run(self, command: str) -> Finished:
        """In the working folder, by `sh`, with no input. It may raise `LimitExceeded`."""

    @abc.abstractmethod
    def read(self, path: str) -> bytes:
        """It raises `FileNotFoundError` unless that is a plain file."""

    @abc.abstractmethod
    def write(self, path: str, content: bytes) -> None:
        """Missing folders are made."""

    @abc.abstractmethod
    def checkpoint(self) -> Handle:
        """The sandbox as it is now, which can be resumed any number of times. It goes on unchanged."""

    @abc.abstractmethod
    def pause(self) -> Handle:
        """Sets it aside, to be resumed once. This object is then not to be used."""

    @abc.abstractmethod
    def fork(self) -> "Sandbox":
        """A copy. Neither sees the other's changes."""

    @abc.abstractmethod
    def close(self) -> None:
        """Its checkpoints stay."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Backend(abc.ABC):
    """Any call of its own or of its sandboxes may raise `SandboxUnavailable`."""

    name: str

    def __init__(self, limits: Limits | None = None) -> None:
        self.limits = limits or Limits()

    @abc.abstractmethod
    def start(self) -> Sandbox:
        """With an empty working folder."""

    def start_with_gpu(self) -> Sandbox:
        """A GPU's driver is much to expose, so this is for a verifier's own code."""
        raise SandboxUnavailable(f"This environment needs a GPU, and the {self.name} sandbox has none.")

    @abc.abstractmethod
    def _resume(self, handle: Handle) -> Sandbox:
        """Of this backend and version."""

    def handle(self, **content: Any) -> Handle:
        return {"backend": self.name, "version": VERSION, **content}

    def resume(self, handle: Handle) -> Sandbox:
        """From `pause` or `checkpoint`, in any process."""
        if (found := (handle.get("backend"), handle.get("version"))) != (self.name, VERSION):
            raise SandboxUnavailable(f"A sandbox was saved by {found}, and this is {(self.name, VERSION)}.")
        return self._resume(handle)
