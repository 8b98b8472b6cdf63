"""Safetensors files, one tensor at a time, locally or in a bucket.

The `safetensors` library writes a file only from all of its tensors at once, so an export would hold a whole
shard: for 16 tensors of 32 MiB it needs 512 MiB, and this module 32. It also reads only local files, where
each host must fetch just its own byte ranges from a bucket. The tests read our files with the library.
"""

import json
import math
from collections.abc import Iterable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from etils import epath

from k3train import storage
from k3train.errors import InputError

DTYPES = {
    "F32": np.dtype("<f4"),
    "BF16": np.dtype(jnp.bfloat16),
    "F16": np.dtype("<f2"),
    "U8": np.dtype("u1"),
}
_LENGTH_BYTES = 8
_MOST_HEADER_BYTES = 10**8


class Entry(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize


class Located(NamedTuple):
    entry: Entry
    file: epath.Path
    start: int


def header(entries: Iterable[Entry]) -> bytes:
    """What a file starts with, if the bytes of `entries` follow in this order."""
    described: dict[str, dict] = {"__metadata__": {"format": "pt"}}
    end = 0
    for entry in entries:
        start, end = end, end + entry.nbytes
        described[entry.name] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": [start, end]}
    text = json.dumps(described, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def _unreadable(file: epath.Path, error: Exception | str) -> Exception:
    if isinstance(error, storage.Refused):
        return error
    reason = "no such file" if isinstance(error, FileNotFoundError) else error
    return InputError(f"{file}: missing or damaged ({reason}); copy it again")


def _read(file: epath.Path, start: int, count: int) -> bytes:
    def fetch() -> bytes:
        if storage.is_bucket(file):
            return storage.filesystem(file).cat_file(str(file), start=start, end=start + count)
        with open(file, "rb") as opened:
            opened.seek(start)
            return opened.read(count)

    try:
        data = storage.retry(file, fetch)
    except OSError as error:
        raise _unreadable(file, error) from error
    if len(data) != count:
        raise _unreadable(file, "it is cut short")
    return data


def read_header(file: epath.Path) -> list[Located]:
    """The file's tensors, after checking that they fill it exactly."""
    try:
        size = storage.info(file)["size"]
    except OSError as error:
        raise _unreadable(file, error) from error
    length = int.from_bytes(_read(file, 0, _LENGTH_BYTES), "little") if size > _LENGTH_BYTES else 0
    if not 0 < length <= min(size - _LENGTH_BYTES, _MOST_HEADER_BYTES):
        raise _unreadable(file, "it has no safetensors header, as when Git LFS has not fetched it")
    text, found, reached = _read(file, _LENGTH_BYTES, length), [], 0
    try:
        described = {name: about for name, about in json.loads(text).items() if name != "__metadata__"}
        for name, about in sorted(described.items(), key=lambda item: item[1]["data_offsets"]):
            entry = Entry(name, str(about["dtype"]), tuple(map(int, about["shape"])))
            start, end = map(int, about["data_offsets"])
            if start != reached or (entry.dtype in DTYPES and end - start != entry.nbytes):
                raise ValueError(f"the offsets of {name} are wrong")
            found.append(Located(entry, file, _LENGTH_BYTES + length + start))
            reached = end
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise _unreadable(file, f"bad header: {error}") from error
    if size != (expected := _LENGTH_BYTES + length + reached):
        raise _unreadable(file, f"it has {size:,} bytes, not {expected:,}")
    return found


def read_tensor(located: Located, rows: range | None = None) -> np.ndarray:
    """All of it, or only `rows` of its first axis."""
    entry, file, start = located
    if rows is not None:
        start += rows.start * entry.nbytes // entry.shape[0]
        entry = entry._replace(shape=(len(rows), *entry.shape[1:]))
    return np.frombuffer(_read(file, start, entry.nbytes), DTYPES[entry.dtype]).reshape(entry.shape)
