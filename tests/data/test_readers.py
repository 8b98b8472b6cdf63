"""Files as people save them give the same documents as clean ones; broken ones are named."""

import bz2
import gzip
import io
import json
import lzma
import os

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from k3train.data.formats import documents, json_records, records
from k3train.data.formats.decoding import zstd
from k3train.data.formats.documents import Cursor, read_documents
from k3train.data.formats.files import find_files
from k3train.errors import InputError

TEXTS = ["First.\nWith a second line.", 'Zwölf "Boxkämpfer" \\ 你好 🙂\u2028same record', "[EOS] third\r\n"]
RECORDS = [{"id": i, "text": text, "meta": {"score": float("nan")}} for i, text in enumerate(TEXTS)]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
PROSE = "A line.\n\nZwölf 你好 🙂\n"
COMPRESSORS = {"gz": gzip.compress, "zst": zstd.compress, "xz": lzma.compress, "bz2": bz2.compress}
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-32"]
quick = settings(derandomize=True, deadline=None, max_examples=100, database=None)


def parquet(columns, **options):
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), buffer, **options)
    return buffer.getvalue()


def texts_of(*inputs, **options):
    batches = read_documents(find_files([str(path) for path in inputs]), "text", **options)
    return [text for batch in batches for text in batch.texts]


@pytest.fixture
def read(tmp_path):
    def save_and_read(name, content, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return texts_of(tmp_path / name, **options)

    return save_and_read


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(read, encoding, newline):
    assert read("a.txt", PROSE.replace("\n", newline).encode(encoding)) == [PROSE]
    for content in (LINES, json.dumps(RECORDS, indent=2, ensure_ascii=False)):
        assert read("a.json", content.replace("\n", newline).encode(encoding)) == TEXTS


@pytest.mark.parametrize("name", ["a.jsonl", "A.JSON", "it's [1] *é?.NDJSON"])
@pytest.mark.parametrize(
    "content",
    [
        LINES.rstrip(),
        "\n  \n" + LINES.replace("\n", "\n\n\t\n") + "\x1a",
        LINES.replace('{"id"', '\ufeff{"id"'),
        json.dumps(RECORDS),
        "\n".join(json.dumps(record, indent=1) for record in RECORDS),
        json.dumps(RECORDS[:2]) + "\n[]\n" + json.dumps(RECORDS[2:]),
    ],
)
def test_json_layouts_under_any_name(read, name, content):
    assert read(name, content) == TEXTS


@pytest.mark.parametrize(("suffix", "compress"), COMPRESSORS.items())
def test_compression_goes_by_content(read, suffix, compress):
    data = LINES.encode("utf-16")
    assert read(f"a.JSON.{suffix.upper()}", compress(data)) == TEXTS
    assert read("a.jsonl", compress(data[:51]) + compress(data[51:])) == TEXTS
    assert read(f"a.jsonl.{suffix}", data) == TEXTS
    assert read(f"a.txt.{suffix}", compress(PROSE.encode())) == [PROSE]
    assert read(f"a.parquet.{suffix}", compress(parquet({"text": TEXTS}))) == TEXTS


@pytest.mark.parametrize("kind", ["string", "large_string", "binary", "dictionary"])
def test_parquet_column_types(read, kind):
    column = pyarrow.array(TEXTS)
    column = column.dictionary_encode() if kind == "dictionary" else column.cast(kind)
    for name in ("a.PARQUET", "part-0000"):
        assert read(name, parquet({"id": [1, 2, 3], "text": column}, row_group_size=2)) == TEXTS


@pytest.mark.parametrize(("suffix", "compress"), COMPRESSORS.items())
@pytest.mark.parametrize("name", ["a.jsonl", "a.txt"])
@pytest.mark.parametrize("keep", [0, 12, 100, -3])
def test_a_truncated_archive_stops(read, suffix, compress, name, keep):
    with pytest.raises(InputError, match=f"{name}.{suffix}.*cut short"):
        read(f"{name}.{suffix}", compress(LINES.encode())[:keep])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES + '\n{"text": "cut', "a.jsonl, line 5: not valid JSON"),
        ("a.jsonl", '{"text": "cut\n' + LINES, "a.jsonl, line 1: not valid JSON"),
        ("a.jsonl", LINES + '{"body": "x", "url": 1}', "line 4: no field 'text'; it has 'body', 'url'"),
        ("a.jsonl", '{"text": null}', "line 1: 'text' is null"),
        ("a.jsonl", LINES + "7", "line 4: the record is a number"),
        ("a.jsonl", LINES + '{"text": "\\ud83d"}', "line 4: .*surrogate"),
        ("a.jsonl", LINES.encode() + b'{"text": "caf\xe9"}', "line 4: bytes that are not UTF-8"),
        ("a.json", "[" * 100_000, "line 1: not valid JSON"),
        ("a.json", '[\n{"text": "a"},\n{"text": "b"}\n', "line 4: .*cut short"),
        ("a.json", '[\n{"text": "a"}\n{"text": "b"}]', "line 3: .*Expecting ','"),
        ("a.json", '[\n{"text": "a"},\n\n{"body": "b"}]', r"line 4 \(record 2\): no field 'text'"),
        ("a.txt", b"one\ntwo\ncaf\xe9\n", "a.txt, line 3: bytes that are not UTF-8"),
        ("a.txt", PROSE.encode("utf-16")[:-1], "a.txt: the file is cut short"),
        ("a.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "a.png: a binary file"),
        ("tokens.bin", bytes([1, 0, 2, 0, 3, 0]), "tokens.bin: a binary file"),
        ("a.txt", PROSE.encode("utf-16-le"), "a.txt: a binary file, or UTF-16 without a byte-order mark"),
        ("tokens.bin", bytes([64, 0, 200, 80, 201, 90]), "tokens.bin: a binary file"),
        ("a.parquet", parquet({"body": TEXTS}), "a.parquet: no field 'text'; it has 'body'"),
        ("a.parquet", parquet({"text": ["a", None]}), "a.parquet, row 2: 'text' is null"),
        ("a.parquet", parquet({"text": TEXTS})[:-9], "a.parquet.*cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 60 else "",
)
def test_bad_input_names_the_file_and_line(read, name, content, message):
    with pytest.raises(InputError, match=message):
        read(name, content)


@pytest.mark.parametrize("dictionary", [False, True])
def test_a_parquet_row_that_is_not_utf8_is_named_and_costs_no_other(read, dictionary):
    column = pyarrow.array([b"one", b"caf\xe9", b"three"]).view(pyarrow.string())
    content = parquet({"text": column.dictionary_encode() if dictionary else column})
    with pytest.raises(InputError, match="row 2: bytes that are not UTF-8"):
        read("a.parquet", content)
    assert read("a.parquet", content, skip_bad=True) == ["one", "three"]


def test_two_parquet_columns_with_the_texts_name_are_refused(read):
    with pytest.raises(InputError, match="several columns are named 'text'"):
        read("a.parquet", parquet(pyarrow.table([TEXTS, TEXTS], names=["text", "text"])))


def test_json_lines_are_known_under_any_name_but_txt(read):
    assert read("a.jsonl.1", LINES.encode("utf-16")) == TEXTS
    assert read("train-00001", gzip.compress(b"\n" + LINES.encode())) == TEXTS
    assert read("a.txt", LINES.encode()) == [LINES]
    assert read("array", json.dumps(RECORDS, indent=1)) == TEXTS
    notebook = json.dumps({"cells": []}, indent=1)
    for name, text in (("notes", "{ not JSON\n"), ("a.md", '{"a": 1} is JSON.\n'), ("a.ipynb", notebook)):
        assert read(name, text.encode("utf-8-sig")) == [text]


def test_a_link_to_a_sibling_folder_adds_no_files(tmp_path):
    (tmp_path / "v2").mkdir()
    (tmp_path / "v2" / "a.txt").write_text(PROSE)
    (tmp_path / "latest").symlink_to("v2")
    assert len(find_files([str(tmp_path)])) == 1


def test_an_empty_path_is_not_the_current_folder():
    with pytest.raises(InputError, match="path is empty"):
        find_files([""])


def test_white_space_and_a_stray_nul_in_text_are_kept(read):
    text = " Spaces\xa0stay. \n" * 5 + "\0\n\n"
    assert read("a.txt", text) == [text]


def test_skipping_is_counted_and_reading_goes_on(tmp_path):
    (tmp_path / "a.jsonl").write_text('oops\n{"text": " "}\n{"body": 1}\n' + LINES)
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(LINES.encode())[:15])
    (tmp_path / "c.txt").write_text(PROSE)
    (batch,) = read_documents(find_files([str(tmp_path)]), "text", skip_bad=True)
    assert batch.texts == [*TEXTS, PROSE] and (batch.cursor.skipped, batch.cursor.empty) == (3, 1)


def test_a_file_that_fails_before_the_restart_point_is_not_taken_as_read(read):
    with pytest.raises(InputError, match="cut short"):
        read("a.jsonl.gz", gzip.compress(LINES.encode())[:15], start=Cursor(records=3))


@pytest.mark.parametrize("start", ['{"text": "', '[{"text": "'])
def test_an_endless_record_is_refused_at_the_limit(monkeypatch, start):
    monkeypatch.setattr(records, "MAX_RECORD", 100_000)
    file = io.StringIO(start + "x" * 2_000_000)
    assert "more than 100,000 characters" in next(json_records.read_json(file, True)).problem
    assert file.tell() <= 100_000 + 2**17


def test_a_long_text_file_is_cut_at_line_ends_and_a_long_line_is_refused(read, monkeypatch):
    monkeypatch.setattr(documents, "TEXT_DOCUMENT", 10)
    monkeypatch.setattr(records, "MAX_RECORD", 100)
    assert read("a.txt", "one two\n" * 5) == ["one two\n" * 2] * 2 + ["one two\n"]
    with pytest.raises(InputError, match="line 4: a record of more than 100"):
        read("a.txt", "one two\n" * 3 + "x" * 200)
    assert read("a.jsonl", json.dumps({"text": "x" * 200}) + '\n{"text": "a"}', skip_bad=True) == ["a"]


values = st.recursive(st.none() | st.booleans() | st.floats() | st.text(), st.lists, max_leaves=4)


@quick
@given(
    st.lists(st.tuples(st.text() | st.text('"\\[]{}'), values), max_size=5),
    st.sampled_from([None, 0, 2]),
    st.integers(1, 40),
)
def test_an_array_reads_the_same_through_any_window(items, indent, window):
    content = json.dumps([{"x": other, "text": text} for text, other in items], indent=indent)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_records, "_CHUNK", window)
        found = json_records.read_json(io.StringIO(content), False)
        assert json.dumps([record.value for record in found], indent=indent) == content
        cut = content[: max(1, len(content) * window // 41)]
        assert isinstance(list(json_records.read_json(io.StringIO(cut), False))[-1], records.BadRecord)


@quick
@given(st.text('[]{}",: \ntex1\\', max_size=30), st.booleans())
def test_no_text_crashes_the_json_reader(content, named_as_lines):
    for record in json_records.read_json(io.StringIO(content), named_as_lines):
        assert isinstance(record, records.Record | records.BadRecord)


def test_folders_and_globs_give_each_file_once_in_order_without_clutter(tmp_path):
    for name in ("b/2.txt", "b/1.txt", "a.txt", ".git/x", "b/.DS_Store", "b/_SUCCESS", "__MACOSX/a.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "b" / "loop").symlink_to(tmp_path / "b")
    assert texts_of(tmp_path) == ["a.txt", "b/1.txt", "b/2.txt"]
    assert texts_of(tmp_path / "*" / "*.txt", tmp_path) == ["b/1.txt", "b/2.txt", "a.txt"]


def test_paths_that_cannot_be_read_are_named(tmp_path):
    with pytest.raises(InputError, match="holds no files"):
        texts_of(tmp_path)
    with pytest.raises(InputError, match="nothing.*does not exist"):
        texts_of(tmp_path / "nothing*")
    with pytest.raises(InputError, match="local, gs:// or s3://"):
        texts_of("ftp://localhost/a.txt")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="pipe"):
        texts_of(tmp_path)
    (tmp_path / "link").symlink_to("gone")
    with pytest.raises(InputError, match="link cannot be read"):
        texts_of(tmp_path / "link")
