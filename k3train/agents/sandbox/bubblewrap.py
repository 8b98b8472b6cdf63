"""The embedded sandbox. Between commands it is only its files, in this process's memory.

So a checkpoint is those files, a fork shares them until one changes, and a kill leaves nothing behind.
"""

import base64
import io
import os
import posixpath
import tarfile
import time
import zlib
from collections.abc import Sequence
from typing import NamedTuple

from k3train.agents.sandbox.base import (
    Backend,
    Finished,
    Handle,
    LimitExceeded,
    Limits,
    Sandbox,
    SandboxUnavailable,
    checked_path,
)
from k3train.agents.sandbox.jail import run_jailed

# Linux takes no longer argument.
_LONGEST_COMMAND = 2**17 - 1
_PAGE = 4096
GPU_VARIABLE = "K3TRAIN_SANDBOX_GPU"


class _Entry(NamedTuple):
    kind: bytes
    mode: int
    modified: int
    content: bytes = b""
    link: str = ""


Files = dict[str, _Entry]


def _packed(files: Files) -> bytes:
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=tarfile.GNU_FORMAT) as archive:
        for path, entry in sorted(files.items()):
            member = tarfile.TarInfo(path)
            member.type, member.mode, member.mtime, content, member.linkname = entry
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


def _checked(files: Files, limits: Limits) -> Files:
    size = sum(len(entry.content) + -len(entry.content) % _PAGE for entry in files.values())
    if size >= limits.disk or len(files) >= limits.files:
        raise LimitExceeded("disk")
    return files


def _unpacked(content: bytes, limits: Limits) -> Files:
    """Plain files, folders and symbolic links. There is no archive if the disk was full."""
    files: Files = {}
    try:
        with tarfile.open(fileobj=io.BytesIO(content), mode="r:") as archive:
            for count, x in enumerate(archive):
                if count > limits.files or x.issparse():
                    raise LimitExceeded("disk")
                if x.name != "." and x.type in (tarfile.REGTYPE, tarfile.DIRTYPE, tarfile.SYMTYPE):
                    data = content[x.offset_data : x.offset_data + x.size] if x.isreg() else b""
                    modified = min(max(int(x.mtime), 0), int(time.time()))
                    files[checked_path(x.name)] = _Entry(x.type, x.mode & 0o777, modified, data, x.linkname)
    except (tarfile.TarError, ValueError, OverflowError, RecursionError):
        raise LimitExceeded("disk") from None
    return _checked(files, limits)


class BubblewrapSandbox(Sandbox):
    def __init__(self, backend: "Bubblewrap", files: Files, gpu: str = "") -> None:
        self._backend, self._files, self._gpu = backend, files, gpu

    def run(self, command: str) -> Finished:
        if "\0" in command or len(command.encode(errors="replace")) > _LONGEST_COMMAND:
            return Finished(126, f"A command has no NUL, and at most {_LONGEST_COMMAND:,} bytes.")
        limits = self._backend.limits
        finished, archive = run_jailed(command, _packed(self._files), limits, self._backend.hidden, self._gpu)
        self._files = _unpacked(archive, limits)
        return finished

    def read(self, path: str) -> bytes:
        if not (entry := self._files.get(checked_path(path))) or entry.kind != tarfile.REGTYPE:
            raise FileNotFoundError(f"there is no plain file {path[:80]!r}")
        return entry.content

    def write(self, path: str, content: bytes) -> None:
        now, old = int(time.time()), self._files.get(path := checked_path(path))
        if len(path.encode()) > 1024 or max(map(len, path.encode().split(b"/"))) > 255:
            raise ValueError("the path is too long")
        if old and old.kind == tarfile.DIRTYPE:
            raise IsADirectoryError(f"{path!r} is a folder")
        new = {path: _Entry(tarfile.REGTYPE, old.mode if old else 0o644, now, content)}
        while path := posixpath.dirname(path):
            new[path] = self._files.get(path, _Entry(tarfile.DIRTYPE, 0o755, now))
            if new[path].kind != tarfile.DIRTYPE:
                raise NotADirectoryError(f"{path!r} is not a folder")
        self._files = _checked(self._files | new, self._backend.limits)

    def checkpoint(self) -> Handle:
        return self._backend.handle(files=base64.b64encode(zlib.compress(_packed(self._files), 1)).decode())

    def pause(self) -> Handle:
        return self.checkpoint()

    def fork(self) -> Sandbox:
        return BubblewrapSandbox(self._backend, self._files, self._gpu)

    def close(self) -> None:
        self._files = {}


class Bubblewrap(Backend):
    """The `hidden` folders are not shown, even if they lie among the system's or Python's."""

    name = "bubblewrap"

    def __init__(self, limits: Limits | None = None, hidden: Sequence[str] = ()) -> None:
        super().__init__(limits)
        self.hidden = tuple(hidden)

    def start(self) -> Sandbox:
        return BubblewrapSandbox(self, {})

    def start_with_gpu(self) -> Sandbox:
        if not (gpu := os.environ.get(GPU_VARIABLE)):
            raise SandboxUnavailable(
                f"This environment needs a GPU. Name one that nothing else uses, as in {GPU_VARIABLE}=7."
            )
        return BubblewrapSandbox(self, {}, gpu)

    def _resume(self, handle: Handle) -> Sandbox:
        return BubblewrapSandbox(
            self, _unpacked(zlib.decompress(base64.b64decode(handle["files"])), self.limits)
        )
