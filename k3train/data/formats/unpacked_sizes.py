"""How large the compressed pieces of Parquet and Arrow files are once unpacked, from their headers.

pyarrow unpacks a piece whole, and neither tells its size beforehand nor takes a limit.
"""

import itertools
import os
import struct
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import pyarrow.ipc

from k3train.data.formats import records

# A piece of any size is read if it is packed as text and images are: memory then follows the file's size.
_MOST_COMPRESSION = 10


class Compressed(NamedTuple):
    size: int
    stored: int
    values: int

    def problem(self, limit: int) -> str | None:
        """Why it is not to be unpacked, where a record may have `limit` bytes."""
        if self.size > limit * max(self.values, 1):
            return records.too_long("", "bytes", limit).problem
        if self.size > max(records.MAX_MEDIA, _MOST_COMPRESSION * self.stored):
            return (
                f"{self.stored:,} bytes unpack to {self.size:,} in one piece, and the limit is "
                f"{records.MAX_MEDIA:,}. Split long records, or write fewer rows to a group or batch."
            )
        return None


def _varint(file: IO[bytes]) -> int:
    value = 0
    for shift in range(0, 70, 7):
        (byte,) = struct.unpack("B", file.read(1))
        value |= (byte & 127) << shift
        if byte < 128:
            break
    return value


def _thrift_struct(file: IO[bytes]) -> dict[int, Any]:
    """Its counts and its structs by field number, in Thrift's compact protocol."""
    fields: dict[int, Any] = {}
    number = 0
    while head := struct.unpack("B", file.read(1))[0]:
        number, kind = number + (head >> 4) if head >> 4 else _varint(file) >> 1, head & 15
        if kind in (4, 5, 6):
            fields[number] = _varint(file) >> 1
        elif kind == 8:
            file.seek(_varint(file), os.SEEK_CUR)
        elif kind == 12:
            fields[number] = _thrift_struct(file)
        elif kind not in (1, 2):  # true and false
            raise ValueError(kind)
    return fields


def parquet_pages(file: IO[bytes], chunk: Any) -> Iterator[Compressed]:
    """The pages of one column in one row group. The numbers are `PageHeader`'s in `parquet.thrift`."""
    file.seek(min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset))
    left = chunk.num_values
    try:
        while left > 0:
            header = _thrift_struct(file)
            data = header.get(5) or header.get(8)
            yield Compressed(header[2], header[3], (data or header.get(7) or {1: 0})[1])
            left -= data[1] if data else 0
            file.seek(header[3], os.SEEK_CUR)
    except (struct.error, ValueError, KeyError, TypeError, OverflowError, RecursionError):
        raise OSError("a page's header cannot be read") from None


class _FlatBuffer:
    """Tables and vectors are known by their offsets, and fields by their numbers in Arrow's `.fbs` files."""

    def __init__(self, content: Any) -> None:
        self._content = content
        self.root = self.number("I", 0)

    def number(self, kind: str, at: int) -> int:
        return struct.unpack_from(f"<{kind}", self._content, at)[0]

    def field(self, table: int, index: int) -> int:
        """Where it is, or 0 if it is absent."""
        slots, slot = table - self.number("i", table), 4 + 2 * index
        offset = self.number("H", slots + slot) if slot < self.number("H", slots) else 0
        return offset and table + offset

    def child(self, table: int, index: int) -> int:
        return (at := self.field(table, index)) and at + self.number("I", at)

    def entries(self, table: int, index: int, width: int) -> range:
        at = self.child(table, index)
        return range(at + 4, at + 4 + width * self.number("I", at), width) if at else range(0)


def _messages(content: Any) -> Iterator[Any]:
    if bytes(content[:6]) != b"ARROW1":
        yield from pyarrow.ipc.MessageReader.open_stream(content)
        return
    # By the footer's blocks, since Polars does not frame a file's schema as a stream's.
    footer = _FlatBuffer(content[-10 - struct.unpack("<I", content[-10:-6])[0] :])
    for block in itertools.chain(*(footer.entries(footer.root, index, 24) for index in (2, 3))):
        yield pyarrow.ipc.read_message(content[footer.number("Q", block) :])


def arrow_batches(content: Any) -> Iterator[Compressed]:
    """The compressed batches, of rows and of dictionaries, in the `pyarrow.Buffer` of a stream or a file."""
    try:
        for message in _messages(content):
            if message.type not in ("record batch", "dictionary"):
                continue
            flat, body = _FlatBuffer(message.metadata), message.body
            batch = flat.child(flat.root, 2)
            batch = flat.child(batch, 1) if message.type == "dictionary" else batch
            if flat.field(batch, 3):
                spans = (
                    (flat.number("Q", at), flat.number("q", at + 8)) for at in flat.entries(batch, 2, 16)
                )
                # A buffer starts with its unpacked size, or with -1 if it is stored as it is.
                size = sum(
                    max(struct.unpack_from("<q", body, at)[0], stored) for at, stored in spans if stored
                )
                yield Compressed(
                    size, len(body or b""), (at := flat.field(batch, 0)) and flat.number("q", at)
                )
    except (struct.error, OverflowError, TypeError):
        raise OSError("a batch's header cannot be read") from None
