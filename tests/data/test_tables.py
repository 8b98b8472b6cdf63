"""CSV, TSV, Arrow and Parquet as their writers save them, for documents and for conversations."""

import csv
import errno
import gzip
import io
import json
import random

import pyarrow
import pyarrow.ipc
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from k3train import storage
from k3train.data.formats import csv_records, records, table_records, unpacked_sizes
from k3train.data.formats.chat_records import read_conversation, read_records
from k3train.data.formats.csv_records import read_csv
from k3train.data.formats.documents import DocumentReader, read_documents
from k3train.data.formats.files import InputFile, find_files
from k3train.errors import InputError

TEXTS = ["One, two;\nthree.", 'Zwölf "Boxkämpfer"\t你好 🙂', "007", "NA"]


def delimited(rows, **options):
    csv.writer(file := io.StringIO(), **options).writerows(rows)
    return file.getvalue()


def arrow(table, new=pyarrow.ipc.new_stream, rows=None, **options):
    with new(file := io.BytesIO(), table.schema, options=pyarrow.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, rows)
    return file.getvalue()


def parquet(table, **options):
    pyarrow.parquet.write_table(table, file := io.BytesIO(), **options)
    return file.getvalue()


@pytest.fixture
def save(tmp_path):
    def saved(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return find_files([str(tmp_path / name)])[0]

    return saved


def texts(file, **options):
    return [text for batch in read_documents([file], "text", **options) for text in batch.texts]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "separator"), [("a.csv", ","), ("a.CSV", ";"), ("a.csv", "\t"), ("a.tsv", "\t")]
)
def test_what_spreadsheets_save(save, name, separator, encoding):
    rows = [["text", " a, b", ""], ["", "", ""], *([text, "1,5", ""] for text in TEXTS), []]
    content = delimited(rows, delimiter=separator, lineterminator="\n", quoting=csv.QUOTE_ALL)
    for start in ("", "\n", f"sep={separator}\n"):
        assert texts(save(name, (start + content).replace("\n", "\r\n").encode(encoding))) == TEXTS


def test_a_header_in_capitals_and_spaces_after_commas(save):
    assert texts(save("a.csv", 'ID, Text\n1, one\n2, "two, three"\n')) == ["one", "two, three"]
    assert texts(save("a.csv", "Text,text\na, b\n")) == [" b"]
    (found,) = read_records(save("a.csv", "ID, MESSAGES\n1, []\n"))
    assert found.value["messages"] == "[]"


def test_tsv_without_quoting_keeps_its_quotes(save):
    cells = ['"Whole"', '"No," I said.', '5" nails', '"Open']
    content = "id\ttext\n" + "".join(f"1\t{cell}\n" for cell in cells)
    assert texts(save("a.tsv.gz", gzip.compress(content.encode()))) == cells


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.text(' a",;\t\n\\'), max_size=5), st.sampled_from(",;\t"))
def test_cells_come_back_as_pandas_wrote_them(cells, separator):
    import pandas

    content = pandas.DataFrame({"text": cells}).to_csv(sep=separator)
    found = list(read_csv(io.StringIO(content), ",", lambda _: records.Columns(["text"])))
    for number, cell in enumerate(cells):
        unquoted = [line.split("\t") for line in f'{number}\t"{cell}"'.split("\n") if line]
        if separator == "\t" and len(unquoted) > 1 and all(len(row) == 2 for row in unquoted):
            assert "one row or several" in found.pop().problem
            cells = cells[:number]
            break
    assert [record.value["text"] for record in found] == cells


@pytest.mark.parametrize("blank", ["", "\n"])
def test_tsv_whose_quotes_would_merge_whole_rows_is_refused(save, blank):
    cells = ['"Let there be light, he said', "and there was light" + blank, 'and it was good"']
    content = "id\ttext\n" + "".join(f"1\t{cell}\n" for cell in cells)
    with pytest.raises(InputError, match="a.tsv, line 2: a cell starts with a quote.*one row or several"):
        texts(save("a.tsv", content))
    assert len(texts(save("a.tsv", content + '1\t"No," I said\n'))) == 4


@pytest.mark.parametrize(
    ("row", "limit"),
    [
        ('"' + "a\n" * 99 + '",1', "50 lines"),
        ("ab," * 99, "50 cells"),
        ('5" nails,' + "ab," * 99, "50 cells"),
        ('"\n",a,a,a,a,' * 30, "50 cells"),
    ],
)
def test_a_row_of_too_many_lines_or_cells_is_refused(save, monkeypatch, row, limit):
    monkeypatch.setattr(csv_records, "_MAX_LINES", 50)
    monkeypatch.setattr(csv_records, "_MAX_CELLS", 50)
    cells = [('a,"",' * 99 + "\n") * 49 + "," * 99] * 2
    content = delimited([["text", "n"], *([cell, 1] for cell in cells)])
    assert texts(save("a.csv", content)) == cells
    with pytest.raises(InputError, match=f"line 102: .*more than {limit}"):
        texts(save("a.csv", content + row + "\n"))


def test_a_table_row_of_too_many_values_is_refused(save, monkeypatch):
    monkeypatch.setattr(records, "MAX_VALUES", 50)
    table = pyarrow.table({"messages": [[None] * 40, [None] * 99, [], []]})
    as_json = pyarrow.table({"messages": pyarrow.array(["[]", json.dumps([0] * 2**16)], pyarrow.json_())})
    for content in (arrow(table), parquet(table), parquet(table, row_group_size=1), arrow(as_json)):
        _, refused = read_records(save("a", content))
        assert refused.message("a").startswith("a, row 2: a record of more than 50 values")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('id,text\n1,"a\nb"\n2,"open\n3,c\n', "line 4: a quote is never closed"),
        ('id,text\n1,"No," I said\n', "line 2: a quote is closed in the middle"),
        ("id,text\n\n1,one, two\n", "line 3: the header has 2 cells, and this row 3"),
        ("text,id\nhalf\nof it,1\n", "line 2: the header has 2 cells, and this row 1"),
        ("Export of May\nid,text\n1,a\n", r"line 1 \(the header\): no field 'text'; it has 'Export of May'"),
        ("text,text\na,b\n", "line 1 .*several columns are named 'text'"),
        (b"id,text\n1,a\n2,caf\xe9\n", "line 3: bytes that are not UTF-8"),
    ],
)
def test_bad_csv_is_named_by_its_line(save, content, message):
    with pytest.raises(InputError, match=f"a.csv, {message}"):
        texts(save("a.csv", content))


@pytest.mark.parametrize("kind", ["string", "large_string", "string_view", "binary", "dictionary"])
@pytest.mark.parametrize("new", [pyarrow.ipc.new_stream, pyarrow.ipc.new_file])
def test_arrow_files_and_streams(save, kind, new):
    column = pyarrow.array(TEXTS).dictionary_encode() if kind == "dictionary" else pyarrow.array(TEXTS, kind)
    table = pyarrow.table({"id": [[1]] * len(TEXTS), "text": column})
    for name, compression in (("a.arrow", None), ("part-0", "lz4"), ("a.feather", "zstd")):
        assert texts(save(name, arrow(table, new, 3, compression=compression))) == TEXTS
    assert texts(save("a.arrow.gz", gzip.compress(arrow(table, new)))) == TEXTS


@pytest.mark.parametrize("write", [arrow, parquet, lambda table: arrow(table, compression="zstd")])
def test_bad_and_oversized_rows_cost_no_other(save, monkeypatch, write):
    monkeypatch.setattr(records, "MAX_RECORD", 100)
    column = pyarrow.array([b"one", b"caf\xe9", b"x" * 101, None, b"y" * 100]).view(pyarrow.string())
    file = save("part-0", write(pyarrow.table({"text": column})))
    one, *bad, last = DocumentReader(file, "text", read_on=True)
    assert (one, last) == ("one", "y" * 100)
    assert [(x.place, x.problem[:14]) for x in bad] == [
        ("row 2", "bytes that are"),
        ("row 3", "a record of mo"),
        ("row 4", "'text' is null"),
    ]
    assert list(DocumentReader(file, "text"))[-1] == bad[1].ending_the_file()


@pytest.mark.parametrize(
    "write", [arrow, parquet, lambda x: arrow(x, pyarrow.ipc.new_file, compression="lz4")]
)
def test_damage_to_a_table_never_crashes_its_reader(save, monkeypatch, write):
    monkeypatch.setattr(table_records, "_BATCH_BYTES", 40)
    whole = write(pyarrow.table({"messages": [[{"role": "user", "content": text}] for text in TEXTS]}))
    draw, refused = random.Random(0), 0
    for _ in range(150):
        content = bytearray(whole)
        content[draw.randrange(8, len(whole))] = draw.randrange(256)
        refused += any(isinstance(x, records.BadRecord) for x in read_records(save("part-0", bytes(content))))
    assert refused
    assert "cut short" in list(read_records(save("part-0", whole[:-40])))[-1].problem


@pytest.mark.parametrize("options", [{}, {"use_dictionary": False}, {"data_page_version": "2.0"}])
def test_page_headers_add_up_to_the_footers_sizes(options):
    table = pyarrow.table({"text": [f"{i:0300}" for i in range(5000)]})
    file = io.BytesIO(parquet(table, data_page_size=2**16, write_page_checksum=True, **options))
    chunk = pyarrow.parquet.read_metadata(file).row_group(0).column(0)
    pages = list(unpacked_sizes.parquet_pages(file, chunk))
    assert len(pages) > 1 and max(page.size for page in pages) > 304 * 200
    saved = chunk.total_uncompressed_size - chunk.total_compressed_size
    assert sum(page.size - page.stored for page in pages) == saved


@pytest.mark.parametrize("new", [pyarrow.ipc.new_stream, pyarrow.ipc.new_file])
def test_a_compressed_batch_is_measured_without_unpacking_it(new):
    table = pyarrow.table({"text": ["x" * 1000] * 99})
    for compression, expected in ((None, []), ("zstd", [(99 * 1000 + 100 * 4, 99)])):
        pieces = unpacked_sizes.arrow_batches(pyarrow.py_buffer(arrow(table, new, compression=compression)))
        assert [(piece.size, piece.values) for piece in pieces] == expected


def test_an_arrow_file_is_read_by_its_footer(save):
    """Polars leaves out the marker and the length that come before a stream's schema."""
    content = arrow(pyarrow.table({"text": TEXTS}), pyarrow.ipc.new_file)
    assert texts(save("a.arrow", content[:8] + content[16:24] + content[16:])) == TEXTS


def test_a_skipped_row_group_is_counted_by_its_rows(save, monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORD", 100)
    monkeypatch.setattr(table_records, "_BATCH_BYTES", 100)
    file = save("a.parquet", parquet(pyarrow.table({"text": ["a", "x" * 999, "b"]}), row_group_size=2))
    with pytest.raises(InputError, match="rows 1 to 2: a record of more than 100 bytes"):
        texts(file)
    (batch,) = read_documents([file], "text", skip_bad=True)
    assert (batch.texts, batch.cursor.skipped, batch.origins[0].place) == (["b"], 2, "row 3")


def test_conversations_are_the_same_from_every_table(save, tmp_path):
    import datasets

    def chat(name, **arguments):
        reply = {"role": "assistant", "tool_calls": [{"function": {"name": name, "arguments": arguments}}]}
        return {
            "messages": [{"role": "user", "content": "5"}, reply],
            "tools": [{"name": name, "parameters": dict.fromkeys(arguments, {"type": "string"})}],
            "thinking": name == "timer",
        }

    chats = [chat("timer", minutes=5), chat("weather", city="Oslo")]
    lines = save("a.jsonl", "\n".join(map(json.dumps, chats)))
    cells = [
        list(chats[0]),
        *([json.dumps(x["messages"]), json.dumps(x["tools"]), x["thinking"]] for x in chats),
    ]
    files = [save("a.csv", delimited(cells)), save("a.tsv", delimited(cells, delimiter="\t"))]
    if hasattr(datasets, "Json"):
        table = datasets.Dataset.from_json(lines.path, cache_dir=str(tmp_path / "cache")).data.table
        files += [save("a.arrow", arrow(table)), save("a.parquet", parquet(table))]
    for file in files:
        assert [read_conversation(x.value) for x in read_records(file)] == [*map(read_conversation, chats)]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet", "a.tar"])
def test_a_passing_fault_of_the_storage_is_not_skipped_as_damage(name):
    class Failing(io.BytesIO):
        def read(self, size=-1):
            if size not in range(11):
                raise OSError(errno.ESTALE, "Stale file handle")
            return super().read(size)

        read1 = read

    class Mounted(InputFile):
        def open(self):
            return Failing(b"some content" * 9)

    with pytest.raises(storage.Unavailable, match=name):
        texts(Mounted(name, 108, ""), skip_bad=True)
