"""From a file as it is stored to its content, and to its lines."""

import bz2
import gzip
import io
import json
import lzma
import re
import sys
import zlib
from collections.abc import Iterator
from typing import IO, Any

from k3train.data.formats import records

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# What a cut or damaged file raises while it is read.
DAMAGE = (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, zstd.ZstdError)

_PIECE = 2**16


def peek(file: IO[bytes], size: int) -> bytes:
    head = file.read(size)
    file.seek(0)
    return head


def decompress(file: IO[bytes]) -> Any:
    head = peek(file, 10)
    if head.startswith(b"\x1f\x8b"):
        return gzip.open(file)
    # The second form is a skippable frame, which parallel compressors write first.
    if re.match(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", head):
        # Large dumps are made with `zstd --long=31`.
        return zstd.open(file, options={zstd.DecompressionParameter.window_log_max: 31})
    if head.startswith(b"\xfd7zXZ\x00"):
        return lzma.open(file)
    if re.match(rb"BZh[1-9]1AY&SY", head):
        return bz2.open(file)
    return file


def as_text(file: IO[bytes]) -> io.TextIOWrapper:
    """UTF-8, UTF-16 or UTF-32, as `json.loads` takes bytes. Every kind of line end becomes a line feed."""
    return io.TextIOWrapper(file, json.detect_encoding(peek(file, 4)), "surrogateescape")


def lines(file: IO[str]) -> Iterator[str | None]:
    """None stands for a line that is longer than a record may be, as soon as that is known."""
    while line := file.readline(_PIECE):
        if line[-1] == "\n" and len(line) <= records.MAX_RECORD:
            yield line
            continue
        pieces, size = [line], len(line)
        while size <= records.MAX_RECORD and line[-1] != "\n" and (more := file.readline(_PIECE)):
            pieces.append(line := more)
            size += len(line)
        whole = "".join(pieces) if size <= records.MAX_RECORD else None
        del pieces
        yield whole
        while whole is None and line and line[-1] != "\n":
            line = file.readline(_PIECE)
