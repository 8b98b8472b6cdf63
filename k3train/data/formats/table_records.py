"""Reads Parquet and Arrow files, in as few rows at a time as their sizes call for."""

import contextlib
import itertools
import mmap
from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np
import pyarrow
import pyarrow.compute
import pyarrow.ipc
import pyarrow.parquet
from pyarrow import types

from k3train.data.formats import records
from k3train.data.formats.decoding import DAMAGE
from k3train.data.formats.json_records import parse_json
from k3train.data.formats.records import BadRecord, Choose, Columns, Record, Struct, TooLarge
from k3train.data.formats.unpacked_sizes import Compressed, arrow_batches, parquet_pages

_BATCH_ROWS, _BATCH_BYTES = 256, 2**23


def _limit(columns: Columns) -> int:
    return records.MAX_MEDIA if columns.media else records.MAX_RECORD


def _first_problem(pieces: Iterable[Compressed], columns: Columns) -> str | None:
    return next(filter(None, (piece.problem(_limit(columns)) for piece in pieces)), None)


def _is_list(kind: Any) -> bool:
    return types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)


def _lengths(array: Any) -> Any:
    """The bytes of each string, or None for other types."""
    if types.is_dictionary(kind := array.type):
        lengths = _lengths(array.dictionary)
        return None if lengths is None else lengths.take(array.indices)
    if types.is_string_view(kind) or types.is_binary_view(kind):  # A view has 16 bytes, the length first.
        own = np.frombuffer(array.buffers()[1] or b"", "<i4", 4 * len(array), 16 * array.offset)[::4].copy()
        return pyarrow.Array.from_buffers(pyarrow.int32(), len(own), [None, pyarrow.py_buffer(own)])
    tests = types.is_string, types.is_large_string, types.is_binary, types.is_large_binary
    return pyarrow.compute.binary_length(array) if any(test(kind) for test in tests) else None


def _size(array: Any) -> int:
    """The bytes of its values, each use of a dictionary's entry counted. No string is touched."""
    if isinstance(array, pyarrow.ExtensionArray):
        return _size(array.storage)
    if types.is_struct(array.type):
        return sum(map(_size, array.flatten()))
    if _is_list(array.type):
        return _size(array.flatten())
    return array.nbytes if (lengths := _lengths(array)) is None else lengths.sum().as_py() or 0


def _count(array: Any) -> int:
    """Its values at every depth. Nulls and empty structs have no bytes."""
    if isinstance(array, pyarrow.ExtensionArray):
        return _count(array.storage)
    if types.is_struct(array.type):
        return len(array) + sum(map(_count, array.flatten()))
    return len(array) + (_count(array.flatten()) if _is_list(array.type) else 0)


def _as_written(value: Any, kind: Any) -> Any:
    """Values of the JSON type, in which `datasets` keeps objects that differ, are parsed."""
    if isinstance(value, dict) and types.is_struct(kind):
        return Struct({field.name: _as_written(value[field.name], field.type) for field in kind})
    if isinstance(value, list) and _is_list(kind):
        return [_as_written(item, kind.value_type) for item in value]
    if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        with contextlib.suppress(ValueError, RecursionError):
            return parse_json(value)
    return value


class _RowDecoder:
    """Turns batches into records. `number` is the next row's. Batches that lie in `mapped` are unchecked."""

    def __init__(self) -> None:
        self.number = 1
        self.mapped: mmap.mmap | None = None

    def place(self) -> str:
        self.number += 1
        return f"row {self.number - 1}"

    def of(self, batch: Any, names: list[str], columns: Columns) -> Iterator[Record | BadRecord]:
        """Halves it until it is small enough, or until the row at fault stands alone."""
        arrays, values = [batch.column(name) for name in columns.names], None
        if self.mapped:
            batch.validate()
        crowded = sum(map(_count, arrays)) > records.MAX_VALUES
        size = 0 if crowded else sum(map(_size, arrays))
        if not crowded and size <= min(_limit(columns), size if len(batch) == 1 else _BATCH_BYTES):
            try:
                for array in arrays if self.mapped else ():  # A copy, as a slice has its batch's children.
                    pyarrow.concat_arrays([array]).validate(full=True)
                values = [[_as_written(x, array.type) for x in array.to_pylist()] for array in arrays]
            except TooLarge:
                crowded = True
            except (UnicodeDecodeError, pyarrow.ArrowInvalid) as error:
                if "UTF8" not in str(error).upper().replace("-", ""):
                    raise
        if self.mapped:  # Else all that was read counts as this process's memory.
            self.mapped.madvise(mmap.MADV_DONTNEED)
        if values is not None:
            blank = dict.fromkeys(names)
            for row in range(len(batch)):
                own = {name: column[row] for name, column in zip(columns.names, values, strict=True)}
                yield Record(self.place(), blank | own)
        elif half := len(batch) // 2:
            yield from self.of(batch.slice(0, half), names, columns)
            yield from self.of(batch.slice(half), names, columns)
        elif crowded:
            yield records.too_long(self.place(), "values", records.MAX_VALUES)
        elif size > _limit(columns):
            yield records.too_long(self.place(), "bytes", _limit(columns))
        else:
            yield records.not_unicode(self.place())


def _open_parquet(file: IO[bytes], **options: Any) -> Any:
    # Without a buffer a whole row group is read at once, and some files are one group.
    return pyarrow.parquet.ParquetFile(
        file, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True, **options
    )


def _group_batches(
    file: IO[bytes], table: Any, index: int, columns: Columns, leaves: list[int]
) -> Iterator[Any] | str:
    """The batches of a row group, or why it is not read. No value is larger than the page that it is in."""
    # Damaged metadata raises an error here, where no row is read. In `group.column` it aborts the process.
    list(table.reader.iter_batches(0, [index], leaves, use_threads=False))
    group, row_bytes, repeating = table.metadata.row_group(index), 1, []
    for chunk in map(group.column, leaves):
        if chunk.num_values > records.MAX_VALUES * max(group.num_rows, 1):
            return records.too_long("", "values", records.MAX_VALUES).problem
        size = chunk.total_uncompressed_size
        pages = [*parquet_pages(file, chunk)] if size > _BATCH_BYTES else [Compressed(size, size, size)]
        if problem := _first_problem(pages, columns):
            return problem
        largest = max((page.size for page in pages), default=0)
        row_bytes += (most := max(largest * -(-chunk.num_values // max(group.num_rows, 1)), 0))
        # A list may hold one entry of a dictionary many times, so it is measured before it is copied.
        if most > records.MAX_MEDIA and chunk.num_values > group.num_rows and chunk.has_dictionary_page:
            repeating.append(chunk.path_in_schema)
    if repeating:
        table = _open_parquet(file, metadata=table.metadata, read_dictionary=repeating)
    rows = min(max(4 * _BATCH_BYTES // row_bytes, 1), _BATCH_ROWS)
    return table.iter_batches(rows, [index], columns.names, use_threads=False)


def _parquet(file: IO[bytes], choose: Choose, rows: _RowDecoder) -> Iterator[Record | BadRecord]:
    table = _open_parquet(file)
    if isinstance(columns := records.chosen(names := table.schema_arrow.names, choose), BadRecord):
        yield columns
        return
    leaves = [i for i, path in enumerate(table.reader.column_paths) if path[0] in columns.names]
    for index in range(table.num_row_groups):
        if isinstance(batches := _group_batches(file, table, index, columns, leaves), str):
            count = table.metadata.row_group(index).num_rows
            place = f"rows {rows.number} to {rows.number + count - 1}" if count > 1 else f"row {rows.number}"
            yield from itertools.repeat(BadRecord(place, batches, oversized=True), count)
            rows.number += count
        else:
            for batch in batches:
                yield from rows.of(batch, names, columns)


def _arrow(file: IO[bytes], choose: Choose, rows: _RowDecoder) -> Iterator[Record | BadRecord]:
    """The stream format, which `datasets` writes, or the file format."""
    if not file.read(1):
        raise EOFError("it has no bytes")
    rows.mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    content, has_footer = pyarrow.py_buffer(rows.mapped), rows.mapped[:6] == b"ARROW1"
    open_reader = pyarrow.ipc.open_file if has_footer else pyarrow.ipc.open_stream
    if isinstance(columns := records.chosen(names := open_reader(content).schema.names, choose), BadRecord):
        yield columns
        return
    if problem := _first_problem(compressed := list(arrow_batches(content)), columns):
        yield BadRecord("a compressed batch", problem, ends_file=True, oversized=True)
        return
    # Choosing columns saves unpacking the others, but makes pyarrow copy what it would leave mapped.
    fields = sorted(map(names.index, columns.names)) if compressed else []
    reader = open_reader(
        content, options=pyarrow.ipc.IpcReadOptions(use_threads=False, included_fields=fields)
    )
    for batch in map(reader.get_batch, range(reader.num_record_batches)) if has_footer else reader:
        for start in range(0, len(batch), _BATCH_ROWS):
            yield from rows.of(batch.slice(start, _BATCH_ROWS), names, columns)


def read_table(kind: str, file: IO[bytes], choose: Choose) -> Iterator[Record | BadRecord]:
    """`kind` is Parquet, or Arrow, whose `file` must be on a disk."""
    rows = _RowDecoder()
    try:
        yield from (_parquet if kind == "Parquet" else _arrow)(file, choose, rows)
    except (pyarrow.ArrowException, *DAMAGE) as error:
        yield records.damaged(f"row {rows.number}", error)
