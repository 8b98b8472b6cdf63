"""Finds the files that files, folders and globs name."""

import glob
import hashlib
import os
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple

from k3train import storage
from k3train.errors import InputError

# What operating systems and tools leave beside data. Names that start with a dot are left out too.
_CLUTTER = {
    "__pycache__",
    "__macosx",
    "thumbs.db",
    "desktop.ini",
    "_success",
    "_metadata",
    "_common_metadata",
}
_SAMPLE = 2**16


class InputFile(NamedTuple):
    path: str
    size: int
    version: str  # changes when the file is written

    def open(self) -> IO[bytes]:
        # `fsspec.open` would take brackets in a name for a glob.
        if storage.is_bucket(self.path):
            return storage.filesystem(self.path).open(self.path, "rb")
        return open(self.path, "rb")

    def _read_sample(self, start: int) -> bytes:
        if storage.is_bucket(self.path):  # An open object would read megabytes ahead.
            bucket, end = storage.filesystem(self.path), min(start + _SAMPLE, self.size)
            return bucket.cat_file(self.path, start=start, end=end) if start < end else b""
        with self.open() as file:
            file.seek(start)
            return file.read(_SAMPLE)

    def sampled(self) -> str:
        """The size and a hash of the start, middle and end, which every copy of the file shares."""
        last = max(self.size - _SAMPLE, 0)
        try:
            samples = [self._read_sample(start) for start in sorted({0, last // 2, last}) if self.size]
        except PermissionError:  # Reading its documents reports it.
            samples = []
        return f"{self.size} {hashlib.sha256(b''.join(samples)).hexdigest()}"


def _is_clutter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _CLUTTER


def _local(path: str, parents: frozenset[str] = frozenset()) -> Iterator[InputFile]:
    if os.path.isdir(path):
        if (real := os.path.realpath(path)) not in parents:
            for name in os.listdir(path):
                if not _is_clutter(name):
                    yield from _local(os.path.join(path, name), parents | {real})
        return
    stat = os.stat(path)
    if not os.path.isfile(path):
        raise InputError(f"{path} is a pipe or a device, which cannot be read twice. Save it as a file.")
    yield InputFile(path, stat.st_size, str(stat.st_mtime_ns))


def _find_local(pattern: str) -> Iterator[InputFile]:
    literal = os.path.lexists(pattern)
    for path in [pattern] if literal else glob.glob(pattern, recursive=True):
        if literal or not any(part.lower() in _CLUTTER for part in path.split(os.sep)):
            yield from _local(path)


def _find_in_bucket(pattern: str) -> Iterator[InputFile]:
    fs = storage.filesystem(pattern)
    for root in [pattern[len("gs://") :]] if fs.exists(pattern) else fs.glob(pattern):
        found: dict[str, Any] = {root: fs.info(root)} if fs.isfile(root) else fs.find(root, detail=True)
        for name, info in found.items():
            below = name.removeprefix(root).split("/")
            if info["type"] == "file" and not name.endswith("/") and not any(map(_is_clutter, below)):
                version = info.get("ETag") or info.get("etag") or info.get("generation")
                yield InputFile(pattern[: len("gs://")] + name, int(info["size"]), str(version))


def _real(path: str) -> str:
    return path if storage.is_bucket(path) else os.path.realpath(path)


def find_files(inputs: Sequence[str], outside: str | None = None) -> list[InputFile]:
    """Each file once: the inputs in the order given, and by name within each. None under `outside`."""
    files: dict[str, InputFile] = {}
    for given in inputs:
        if not given:  # An unset shell variable, which would name the current folder.
            raise InputError("An input's path is empty. Name a file, a folder or a glob.")
        pattern = str(storage.as_path(given))
        try:
            found = sorted((_find_in_bucket if storage.is_bucket(pattern) else _find_local)(pattern))
        except OSError as error:
            raise InputError(
                f"{error.filename or given} cannot be read: {error.strerror or error}."
            ) from error
        if found and outside is not None:
            inside = _real(outside) + "/"
            if not (found := [file for file in found if not _real(file.path).startswith(inside)]):
                raise InputError(f"--out: {outside} holds the input {given}. Give a new or empty folder.")
        if not found:
            problem = "holds no files" if os.path.isdir(pattern) else "does not exist, and matches no file"
            raise InputError(f"{given} {problem}. Check the path.")
        for file in found:
            files.setdefault(_real(file.path), file)
    return list(files.values())
