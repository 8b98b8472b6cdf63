"""How large the compressed pieces of Parquet and Arrow files are once unpacked, from their headers.

pyarrow unpacks a piece whole, and neither tells its size beforehand nor takes a limit.
"""

import os
import struct
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from k3train.data import records

# A piece of any size is read if it is packed as text and images are: memory then follows the file's size.
_MOST_COMPRESSION = 10


class Piece(NamedTuple):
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


def parquet_pages(file: IO[bytes], chunk: Any) -> Iterator[Piece]:
    """The pages of one column in one row group. The numbers are `PageHeader`'s in `parquet.thrift`."""
    file.seek(min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset))
    left = chunk.num_values
    try:
        while left > 0:
            header = _thrift_struct(file)
            data = header.get(5) or header.get(8)
            yield Piece(header[2], header[3], (data or header.get(7) or {1: 0})[1])
            left -= data[1] if data else 0
            file.seek(header[3], os.SEEK_CUR)
    except (struct.error, ValueError, KeyError, TypeError, OverflowError, RecursionError):
        raise OSError("a page's header cannot be read") from None


def arrow_batch(message: Any) -> Piece | None:
    """None unless it is a compressed batch. The numbers are those of the fields in `Message.fbs`."""
    if message.type not in ("record batch", "dictionary"):
        return None
    flat = memoryview(message.metadata)

    def number(kind: str, at: int) -> int:
        return struct.unpack_from(f"<{kind}", flat, at)[0]

    def field(table: int, index: int) -> int:
        """Where it is in the FlatBuffers table, or 0 if it is absent."""
        slots, slot = table - number("i", table), 4 + 2 * index
        return table + offset if slot < number("H", slots) and (offset := number("H", slots + slot)) else 0

    def follow(at: int) -> int:
        return at + number("I", at)

    try:
        batch = follow(field(follow(0), 2))
        batch = follow(field(batch, 1)) if message.type == "dictionary" else batch
        if not field(batch, 3):
            return None
        buffers, size = follow(field(batch, 2)), 0
        for at in range(buffers + 4, buffers + 4 + 16 * number("I", buffers), 16):
            if length := number("q", at + 8):  # A buffer starts with its unpacked size, or -1 if it is plain.
                size += max(struct.unpack_from("<q", message.body, number("q", at))[0], length)
        return Piece(size, len(message.body), number("q", field(batch, 0)) if field(batch, 0) else 0)
    except struct.error:
        raise OSError("a batch's header cannot be read") from None
