"""Ordinary files are read, ambiguous ones are explained, and oversized ones cost little memory."""

import gzip
import io
import json
import subprocess
import sys
import tarfile

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from k3train.cli.main import main
from k3train.data.formats.chat_records import read_conversation
from k3train.data.formats.decoding import zstd
from k3train.data.formats.json_records import read_json
from k3train.data.loader.factory import SourceFactory
from k3train.errors import InputError
from k3train.tokenizers.base import ByteTokenizer

TEXTS = ["First,\nwith a second line.", 'Zwölf "Boxkämpfer"\t你好', "007", "NA"]


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def stored(path, *options):
    out = path.parent / f"store-{path.name}"
    assert main(["prepare", str(path), "--out", str(out), *options]) == 0
    return json.loads((out / "manifest.json").read_text())


def chats(path):
    return SourceFactory(ByteTokenizer(), "text", seq_len=999, is_chat=True).for_eval(str(path)).fingerprint


@pytest.mark.parametrize("name", ["train-00001", "a.jsonl.1", "a.dump"])
def test_json_lines_under_any_name_are_not_trained_on_as_raw_json(tmp_path, capsys, name):
    path = write_lines(tmp_path / name, [{"body": text} for text in TEXTS])
    assert main(["prepare", str(path), "--out", str(tmp_path / "store")]) == 2
    assert "line 1: no field 'text'; it has 'body'" in " ".join(capsys.readouterr().err.split())
    assert stored(path, "--text-field", "body")["documents"] == len(TEXTS)


def calling(name, **arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"messages": [{"role": "user", "content": "Go"}, {"role": "assistant", "tool_calls": [call]}]}


TIMER, WEATHER = calling("timer", minutes=5), calling("weather", city="Oslo")
DECLARED = [
    TIMER | {"tools": [{"name": "timer", "parameters": {key: {"type": "integer"}}}]}
    for key in ("minutes", "hours")
]


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([TIMER, WEATHER], "'city' is null in the arguments of timer"),
        ([TIMER, calling("timer", minutes=2.5)], "'minutes' is 5.0 in the arguments of timer"),
        ([calling("plot", points=[[1, 2.5]])], "'points' is 1.0"),
        (DECLARED, "'hours' is null in 'tools'"),
    ],
)
def test_tool_calls_that_a_struct_column_changed_are_refused(tmp_path, records, message):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    with pytest.raises(InputError, match=f"a.parquet, row 1: .*{message}.*cannot be known.*JSON text"):
        chats(tmp_path / "a.parquet")


def test_tool_calls_that_a_table_keeps_give_the_tokens_of_json_lines(tmp_path):
    alike = [calling("timer", minutes=2.5, times=3), calling("timer", minutes=0.5, times=1)]
    mixed = [TIMER, WEATHER, calling("timer", minutes=5.0, label=None)]
    as_text = [{"messages": json.dumps(record["messages"])} for record in mixed]
    for records, rows in ((alike, alike), (mixed, as_text)):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
        assert chats(tmp_path / "a.parquet") == chats(write_lines(tmp_path / "a.jsonl", records))


@pytest.mark.parametrize("name", ["a.arrow", "a.feather", "a.csv", "a.tsv"])
def test_what_datasets_saves_gives_the_store_of_json_lines(tmp_path, name):
    import datasets

    data, path = datasets.Dataset.from_dict({"id": range(len(TEXTS)), "text": TEXTS}), tmp_path / name
    if name == "a.arrow":
        data.save_to_disk(tmp_path / "saved")
        next((tmp_path / "saved").glob("*.arrow")).rename(path)
    elif name == "a.feather":
        pyarrow.feather.write_feather(data.data.table, path)
    else:
        data.to_csv(path, sep="," if name == "a.csv" else "\t")
    expected = stored(write_lines(tmp_path / "a.jsonl", data))
    assert stored(path)["fingerprint"] == expected["fingerprint"]


@pytest.mark.parametrize("kind", ["XMP", "profile"])
def test_a_png_with_much_metadata_is_read(tmp_path, kind):
    image = pytest.importorskip("PIL.Image").new("RGB", (4, 3), "red")
    info = pytest.importorskip("PIL.PngImagePlugin").PngInfo()
    info.add_itxt("XML:com.adobe.xmp", "<rdf:li>xmp.did:0</rdf:li>" * 54_000, zip=True)
    image.save(
        tmp_path / "a.png", **{"pnginfo": info} if kind == "XMP" else {"icc_profile": bytes(1_400_000)}
    )
    assert stored(write_lines(tmp_path / "a.jsonl", [{"text": "Red", "image": "a.png"}]))["images"] == 1


# In a process of its own, whose peak is its own: `ru_maxrss` would start from this one's.
_MEASURED = """
import re, sys
from k3train.data.formats.chat_records import read_records
from k3train.data.formats.documents import read_documents
from k3train.data.formats.files import find_files
from k3train.data.formats.records import BadRecord
from k3train.errors import InputError

files = find_files(sys.argv[1:2])
if sys.argv[2] == "chat":
    print(*(x.problem if isinstance(x, BadRecord) else "read" for x in read_records(files[0])))
else:
    try:
        print(sum(len(batch.texts) for batch in read_documents(files, "text", images=True)), "documents")
    except InputError as error:
        print(error)
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def outcome_within_500_mib(path, use):
    command = [sys.executable, "-c", _MEASURED, path, use]
    *said, peak = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert int(peak) < 500 * 1024
    return " ".join(said)


def half_a_gigabyte(path, head, unit, tail):
    """Compressed streams may be joined."""
    compress = gzip.compress if path.suffix == ".gz" else zstd.compress
    block = compress(unit.encode() * (10**6 // len(unit.encode())))
    path.write_bytes(compress(head.encode("latin-1")) + block * 500 + compress(tail.encode()))
    return path


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@on_linux
@pytest.mark.parametrize(
    ("name", "use", "head", "unit", "tail"),
    [
        ("a.jsonl.zst", "chat", '{"messages": "', "word ", '"}\n'),
        long("a.jsonl.gz", "chat", '{"messages": "', "🙂", '"}\n'),
        long("a.json.zst", "chat", '[{"messages": "', "🙂", '"}]'),
        long("a.json.zst", "text", '{\n"data": [', '{"a": ["' + "word " * 20 + '"]},\n', "{}]}"),
        long(
            "a.csv.zst", "text", 'text\n"', "A quote that is opened in the first row and never closed\n", ""
        ),
    ],
)
def test_a_record_of_500_mb_is_refused(tmp_path, name, use, head, unit, tail):
    path = half_a_gigabyte(tmp_path / name, head, unit, tail)
    assert "more than 67,108,864 characters" in outcome_within_500_mib(path, use)


@on_linux
@pytest.mark.parametrize(("name", "limit"), [("k.txt", "67,108,864"), ("k.png", "268,435,456")])
def test_a_sample_of_500_mb_is_refused(tmp_path, name, limit):
    member = tarfile.TarInfo(name)
    member.size = 500 * 10**6
    path = half_a_gigabyte(tmp_path / "a.tar.zst", member.tobuf().decode("latin-1"), "x", "\0" * 2048)
    assert f"sample k: a record of more than {limit} bytes" in outcome_within_500_mib(path, "text")


@on_linux
@pytest.mark.parametrize(
    ("name", "use"),
    [("a.jsonl", "text"), long("a.jsonl", "chat"), ("a.json", "chat"), ("a.tar", "text")],
)
def test_a_record_of_20_million_values_is_refused(tmp_path, name, use):
    content = b'{"text": "Hello", "x": [' + b"{}," * 20 * 10**6 + b"{}]}"
    if name == "a.json":
        content = b"[" + content + b"]"
    elif name == "a.tar":
        member = tarfile.TarInfo("k.json")
        member.size = len(content)
        content = member.tobuf() + content + bytes(2048)
    (tmp_path / name).write_bytes(zstd.compress(content))
    assert "more than 4,194,304 values" in outcome_within_500_mib(tmp_path / name, use)


def test_json_text_in_a_conversation_has_the_same_limit():
    with pytest.raises(InputError, match="the list of messages has more than 4,194,304 values"):
        read_conversation({"messages": "[" + "0," * 2**23 + "0]"})


@pytest.mark.parametrize("layout", ["%s", "[%s]"])
def test_punctuation_in_text_and_a_million_ids_are_within_the_limit(layout):
    record = {"text": '{[,:,:,"\\' * 10**6, "ids": [7] * 2**20, "mask": [1] * 2**20, "labels": [7] * 2**20}
    (found,) = read_json(io.StringIO(layout % json.dumps(record)), named_as_lines=True)
    assert found.value == record


def repeated(size, times):
    return pyarrow.DictionaryArray.from_arrays(pyarrow.array([0] * times, "int32"), ["x" * size])


def write_small_parquet(path, **columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), path, compression="zstd", store_schema=False)
    assert path.stat().st_size < 2**15
    return path


@on_linux
@pytest.mark.parametrize("use", ["text", long("chat")])
def test_256_rows_of_10_mb_are_read_a_few_at_a_time(tmp_path, use):
    column = "text" if use == "text" else "messages"
    path = write_small_parquet(tmp_path / "a.parquet", **{column: repeated(10**7, 256)})
    assert outcome_within_500_mib(path, use) == (
        "256 documents" if use == "text" else " ".join(["read"] * 256)
    )


@on_linux
@pytest.mark.long
def test_table_rows_of_500_mb_and_more_are_refused(tmp_path):
    turns = pyarrow.StructArray.from_arrays([repeated(10**7, 256)], ["content"])
    path = write_small_parquet(
        tmp_path / "a.parquet", messages=pyarrow.ListArray.from_arrays([0, 256], turns)
    )
    assert "more than 67,108,864 bytes" in outcome_within_500_mib(path, "chat")
    table = pyarrow.table({"text": ["short"] * 999 + ["x" * 500 * 10**6]})
    path = write_small_parquet(tmp_path / "b.parquet", text=table["text"])
    assert "rows 1 to 1000: " in outcome_within_500_mib(path, "text")
    for compression, message in (("zstd", "in one piece"), ("uncompressed", "row 1000: a record of more")):
        pyarrow.feather.write_feather(table, tmp_path / "a.arrow", compression)
        assert message in outcome_within_500_mib(tmp_path / "a.arrow", "text")
    (tmp_path / "a.arrow").unlink()


def test_train_refuses_a_bad_file_before_its_slow_imports(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "cut sh')
    script = "import sys; from k3train.cli.main import main; print(main(sys.argv[1:]), *sys.modules)"
    words = [
        "train",
        "--config",
        "tiny",
        "--workdir",
        tmp_path / "run",
        f"--config.data.path={tmp_path}/a.jsonl",
    ]
    code, *modules = subprocess.check_output([sys.executable, "-c", script, *words], text=True).split()
    assert code == "2" and not {"jax", "flax", "tensorstore"} & set(modules)
