"""Finds the files that files, folders and globs name."""

import glob
import hashlib
import os
import re
import stat
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any, NamedTuple

from fsspec.utils import glob_translate

from k3train import storage
from k3train.data.formats import hub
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
        if hub.is_hub(self.path):
            return open(hub.download(self.path), "rb")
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
        if hub.is_hub(self.path):  # Without downloading it.
            return f"{self.size} {self.version}"
        last = max(self.size - _SAMPLE, 0)
        starts = sorted({0, last // 2, last}) if self.size else []
        try:
            samples = storage.retry(self.path, lambda: [self._read_sample(start) for start in starts])
        except PermissionError:  # Reading its documents reports it.
            samples = []
        return f"{self.size} {hashlib.sha256(b''.join(samples)).hexdigest()}"


def _is_clutter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _CLUTTER


def _local(path: str, parents: frozenset[str] = frozenset()) -> Iterator[InputFile]:
    status = os.stat(path)
    if stat.S_ISDIR(status.st_mode):
        if (real := os.path.realpath(path)) not in parents:
            for name in os.listdir(path):
                if not _is_clutter(name):
                    yield from _local(os.path.join(path, name), parents | {real})
        return
    if not stat.S_ISREG(status.st_mode):
        raise InputError(f"{path} is a pipe or a device, which cannot be read twice. Save it as a file.")
    yield InputFile(path, status.st_size, str(status.st_mtime_ns))


def _find_local(pattern: str) -> Iterator[InputFile]:
    literal = storage.exists(pattern) or os.path.islink(pattern)
    for path in [pattern] if literal else glob.glob(pattern, recursive=True):
        if literal or not any(part.lower() in _CLUTTER for part in path.split(os.sep)):
            yield from _local(path)


def _find_in_bucket(pattern: str) -> Iterator[InputFile]:
    fs = storage.filesystem(pattern)
    for root in [pattern[len("gs://") :]] if storage.exists(pattern) else fs.glob(pattern):
        is_file = (own := fs.info(root))["type"] == "file"
        found: dict[str, Any] = {root: own} if is_file else fs.find(root, detail=True)
        for name, info in found.items():
            below = name.removeprefix(root).split("/")
            if info["type"] == "file" and not name.endswith("/") and not any(map(_is_clutter, below)):
                version = info.get("ETag") or info.get("etag") or info.get("generation")
                yield InputFile(pattern[: len("gs://")] + name, int(info["size"]), str(version))


def matching(pattern: str, names: Iterable[str]) -> list[str]:
    """The names that a glob matches, and those in folders that it matches."""
    either = re.compile(f"{glob_translate(pattern)}|{glob_translate(pattern + '/**')}")
    return [name for name in names if name == pattern or either.match(name)]


def _find_on_hub(pattern: str) -> Iterator[InputFile]:
    files = {found[0]: InputFile(*found) for found in hub.listing(pattern)}
    return (files[path] for path in matching(pattern, files) if not any(map(_is_clutter, path.split("/"))))


def _found(pattern: str) -> list[InputFile]:
    if hub.is_hub(pattern):
        return sorted(_find_on_hub(pattern))
    find = _find_in_bucket if storage.is_bucket(pattern) else _find_local
    return storage.retry(pattern, lambda: sorted(find(pattern)))


def _real(path: str) -> str:
    return path if storage.is_bucket(path) or hub.is_hub(path) else os.path.realpath(path)


def resolved(given: str) -> str:
    """A user's path as the paths of its files begin."""
    if not given:  # An unset shell variable, which would name the current folder.
        raise InputError("An input's path is empty. Name a file, a folder or a glob.")
    return hub.pinned(given) if hub.is_hub(given) else str(storage.as_path(given))


def files_at(pattern: str, given: str, outside: str | None = None) -> list[InputFile]:
    """By name. `pattern` is `given`, resolved."""
    try:
        found = _found(pattern)
    except storage.Refused:
        raise
    except OSError as error:
        raise InputError(f"{error.filename or given} cannot be read: {error.strerror or error}.") from error
    if found and outside is not None:
        inside = _real(outside) + "/"
        if not (found := [file for file in found if not _real(file.path).startswith(inside)]):
            raise InputError(f"--out: {outside} holds the input {given}. Give a new or empty folder.")
    if not found:
        problem = "holds no files" if os.path.isdir(pattern) else "does not exist, and matches no file"
        raise InputError(f"{given} {problem}. Check the path.")
    return found


def each_once(files: Iterable[InputFile]) -> list[InputFile]:
    """However many paths or links lead to a file."""
    first: dict[str, InputFile] = {}
    for file in files:
        first.setdefault(_real(file.path), file)
    return list(first.values())


def find_files(inputs: Sequence[str]) -> list[InputFile]:
    """Every file, whatever its split: the inputs in the order given, and by name within each."""
    return each_once(file for given in inputs for file in files_at(resolved(given), given))
