"""The records of one file, whatever its format."""

import contextlib
import json
import logging
import re
import shutil
import tempfile
from collections.abc import Iterator
from typing import IO, Any

from k3train.data import records
from k3train.data.decoding import DAMAGE, as_text, decompress, peek
from k3train.data.files import InputFile
from k3train.data.interleaved import FIELDS, PARALLEL_TEXTS, Pending, record_of
from k3train.data.json_records import read_json
from k3train.data.records import Bad, Record
from k3train.data.webdataset import read_tar

# A longer text file becomes several documents, so that it streams. Each ends with a line.
TEXT_DOCUMENT = 2**23

_FORMATS = {
    **dict.fromkeys(("jsonl", "ndjson", "jsonlines"), "JSON Lines"),
    **dict.fromkeys(("parquet", "pq", "parq"), "Parquet"),
    **dict.fromkeys(("csv", "tsv"), "table"),
    **dict.fromkeys(("tar", "tgz"), "WebDataset"),
    "json": "JSON",
}
ARCHIVE = re.compile(r"\.(gz|gzip|zst|zstd|xz|bz2)$")

logger = logging.getLogger(__name__)
_warned: list[str] = []


def warn_of_images(path: str) -> None:
    """Once in a process."""
    if not _warned:
        _warned.append(path)
        logger.warning(
            "%s has images, and only its text is read. Images need model.vision, and are not kept by "
            "--text-only or by curation.",
            path,
        )


def format_of(path: str) -> str:
    name = ARCHIVE.sub("", path.lower())
    return _FORMATS.get(name.rpartition(".")[2], "text")


def _is_binary(head: str) -> bool:
    # Exports leave the odd NUL in real text.
    zeros = head.count("\0")
    return zeros > len(head) / 50 or (zeros > 0 and records.first_invalid(head) is not None)


def _starts_with_record(file: IO[str], field: str) -> bool:
    """Whether the first line that is not blank is a JSON object with the text's field."""
    line = file.readline(4096)
    while line.isspace():
        line = file.readline(4096)
    try:
        if not line.lstrip().startswith("{"):
            return False
        return field in json.loads(line if line.endswith("\n") else line + file.readline(records.MAX_RECORD))
    except (ValueError, RecursionError):
        return False
    finally:
        file.seek(0)


def _read_text(file: IO[str]) -> Iterator[Record]:
    line = 1
    while text := file.read(TEXT_DOCUMENT):
        if line == 1 and _is_binary(text[:8192]):
            advice = "Leave it out, with a glob if it is in a folder; give Megatron data by its own prefix."
            yield Bad("", f"a binary file, not text, JSON or Parquet. {advice}", ends_file=True)
            return
        if not text.endswith("\n"):
            text += file.readline(records.MAX_RECORD + 1 - len(text))
        if len(text) > records.MAX_RECORD:
            start = line + text.count("\n", 0, -1)
            yield records.too_long(f"line {start}").ending_the_file()
            return
        if (invalid := records.first_invalid(text)) is None:
            yield text
        else:
            start = line + text.count("\n", 0, invalid)
            yield records.not_unicode(f"line {start}")
        line += text.count("\n")


def _parquet_text(value: object, field: str, row: int) -> Record:
    if isinstance(value, bytes):
        value = value.decode(errors="surrogateescape")
        if records.first_invalid(value) is not None:
            return records.not_unicode(f"row {row}")
    if not isinstance(value, str):
        kind = "null" if value is None else f"of type {type(value).__name__}"
        return Bad(f"row {row}", f"{field!r} is {kind}. Make it a string.")
    return value if len(value) <= records.MAX_RECORD else records.too_long(f"row {row}")


def _parquet_values(column: Any) -> list[object]:
    try:
        return column.to_pylist()
    except UnicodeDecodeError:
        # As bytes, so that one bad row is named and costs no other.
        return column.cast("large_binary").to_pylist()


def _parquet_records(batch: Any, field: str, first: int) -> Iterator[Record | Pending]:
    columns = {name: _parquet_values(batch.column(name)) for name in batch.schema.names}
    for row, values in enumerate(zip(*columns.values(), strict=True), first):
        fields = dict(zip(columns, values, strict=True))
        text = _parquet_text(fields.get(field), field, row)
        # Where only the texts are read, their images count as absent.
        fields = {"images": None} | fields if field not in fields else fields
        yield record_of(f"row {row}", fields, text) if len(fields) > 1 else text


def _read_parquet(file: IO[bytes], field: str, path: str, images: bool) -> Iterator[Record | Pending]:
    import pyarrow
    import pyarrow.parquet

    row = 1
    try:
        # Without a buffer a whole row group is read at once, and some files are one group.
        table = pyarrow.parquet.ParquetFile(
            file, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
        )
        names = table.schema_arrow.names
        if (media := [name for name in FIELDS if name in names and name != field]) and not images:
            warn_of_images(path)
        texts = [field if field in names or not (media and PARALLEL_TEXTS in names) else PARALLEL_TEXTS]
        if texts[0] not in names:
            yield records.missing_field("", field, names).ending_the_file()
            return
        if names.count(field) > 1:
            yield Bad("", f"several columns are named {field!r}. Rename all but one.", ends_file=True)
            return
        columns, size = (texts + media, 16) if images and media else (texts, 256)
        for batch in table.iter_batches(batch_size=size, columns=columns, use_threads=False):
            yield from _parquet_records(batch, field, row)
            row += len(batch)
    except (pyarrow.ArrowException, *DAMAGE) as error:
        yield records.damaged(f"row {row}", error)


class Reader:
    """Iterates over a file's records. A file that cannot be read ends with a `Bad` one."""

    def __init__(self, file: InputFile, text_field: str, images: bool = False) -> None:
        self._file, self._field, self._images = file, text_field, images
        self._raw: IO[bytes] | None = None

    def bytes_read(self) -> int:
        """How far into the file as stored the reader is, for progress bars."""
        if self._raw is None:
            return 0
        return self._file.size if self._raw.closed else self._raw.tell()

    def __iter__(self) -> Iterator[Record | Pending]:
        kind = format_of(self._file.path)
        try:
            with contextlib.ExitStack() as stack:
                self._raw = raw = stack.enter_context(self._file.open())
                if not self._file.size and ARCHIVE.search(self._file.path.lower()):
                    # What a failed download leaves: even an archive of nothing has a header.
                    raise EOFError("it has no bytes")
                content = stack.enter_context(decompress(raw))
                if kind == "Parquet" or peek(content, 5) == b"PAR1\x15":
                    if content is not raw:
                        # Parquet is read from its end, and a compressed stream cannot seek cheaply.
                        packed, content = content, stack.enter_context(tempfile.TemporaryFile())
                        shutil.copyfileobj(packed, content)
                    yield from _read_parquet(content, self._field, self._file.path, self._images)
                elif kind == "WebDataset":
                    yield from read_tar(content, self._field)
                elif kind == "table":
                    advice = "Convert it to JSON Lines or Parquet, or name it .txt to train on it as it is."
                    yield Bad("", f"CSV and TSV are not read. {advice}", ends_file=True)
                elif kind == "text":
                    text = stack.enter_context(as_text(content))
                    named_text = ARCHIVE.sub("", self._file.path.lower()).endswith(".txt")
                    if not named_text and _starts_with_record(text, self._field):
                        yield from read_json(text, self._field, True)
                    else:
                        yield from _read_text(text)
                else:
                    yield from read_json(stack.enter_context(as_text(content)), self._field, kind != "JSON")
        except DAMAGE as error:
            yield records.damaged("", error)
