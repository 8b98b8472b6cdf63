"""Reading and packing conversations."""

import collections
import dataclasses
import gzip
import hashlib
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

from k3train.chat import xtml
from k3train.cli.main import main
from k3train.data.batch import pack
from k3train.data.formats.chat_records import read_conversation
from k3train.data.loader.corpus import Corpus
from k3train.data.loader.factory import SourceFactory
from k3train.data.loader.stream import EvalBatches
from k3train.data.sources.best_fit import BestFit
from k3train.data.sources.chat_files import in_memory
from k3train.data.sources.conversations import Conversations
from k3train.data.sources.examples import Example
from k3train.errors import InputError
from k3train.tokenizers.base import ByteTokenizer
from tests.data.xtml_parser import parse
from tests.toys import config

BYTES, RUN = ByteTokenizer(), config(objective="sft", train__seq_len=512)
FACTORY = SourceFactory.for_run(RUN, BYTES, "text", by_content=True)
STRICT = dataclasses.replace(FACTORY, too_long="error")
USER, ANSWER = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}
TOOLS = [{"name": "f"}, {"name": "g"}]
F, G = {"name": "f", "arguments": {"x": 1}}, {"name": "g", "arguments": {}}
CALLS = {"role": "assistant", "tool_calls": [{"id": "a", "function": F}, {"id": "b", "function": G}]}


def chat(answer):
    return {"messages": [USER, {"role": "assistant", "content": answer}]}


def lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def rendered(record):
    return [part.tolist() for part in xtml.render(BYTES, **read_conversation(record))]


def source_of(conversations, seq_len, share):
    examples, limit = in_memory([Example.of(each) for each in conversations], share)
    return Conversations("made", examples, seq_len, limit)


def segments(source, blocks=None):
    """For each row, the ids and the scored targets of each of its segments."""
    blocks = source.blocks if blocks is None else blocks
    batch = EvalBatches(source, blocks, source.seq_len, blocks.size // source.seq_len, 1).batch(0)
    return [
        [
            (ids[own == n].tolist(), targets[(own == n) & (weights > 0)].tolist())
            for n in range(1, own.max() + 1)
        ]
        for ids, targets, own, weights in zip(*batch, strict=True)
    ]


def segment(messages, **options):
    ids, scored = xtml.render(BYTES, messages, **options)
    return ids.tolist(), ids[scored].tolist()


def table_of(run):
    corpus, console = Corpus(run.data, 288, run=run), Console(width=200)
    with console.capture() as shown:
        console.print(corpus.describe(corpus.stream(batch_size=1, seq_len=run.train.seq_len, seed=0), 1))
    return " ".join(shown.get().split())


def test_openai_and_sharegpt_records_mean_the_same():
    plain = [
        {"role": "system", "content": "S"},
        USER,
        CALLS | {"content": "Wait"},
        {"role": "tool", "name": "f", "content": '{"y": 2}'},
        {"role": "tool", "name": "g", "content": "3"},
        ANSWER,
    ]
    openai = [
        {"role": "developer", "content": "S"},
        {"role": "user", "content": [{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]},
        {
            "role": "assistant",
            "content": "Wait",
            "tool_calls": [
                {"id": "a", "type": "function", "function": {"name": "f", "arguments": '{"x":1}'}},
                {"id": "b", "type": "function", "function": {"name": "g", "arguments": ""}},
            ],
        },
        {"role": "tool", "tool_call_id": "b", "content": [{"type": "text", "text": "3"}]},
        {"role": "tool", "tool_call_id": "a", "content": {"y": 2}},
        ANSWER | {"tool_calls": None, "weight": 1},
    ]
    turns = [("human", "Hi"), ("gpt", "Wait"), ("function_call", json.dumps([F, G]))]
    turns += [("observation", '{"y": 2}'), ("observation", "3"), ("gpt", "Hello")]
    sharegpt = [{"from": speaker, "value": value} for speaker, value in turns]
    expected = [part.tolist() for part in xtml.render(BYTES, plain, tools=TOOLS)]
    assert rendered({"messages": openai, "tools": TOOLS}) == expected
    assert rendered({"conversations": sharegpt, "system": "S", "tools": json.dumps(TOOLS)}) == expected


def test_a_records_options_and_weights():
    options = {"thinking": False, "tool_choice": "none", "response_format": {"type": "json_object"}}
    messages = [USER, {"role": "assistant", "content": "Wrong", "weight": 0}, USER, ANSWER]
    ids, scored = map(np.array, rendered({"messages": messages, "reasoning_effort": "low", **options}))
    parsed = parse(BYTES, ids)
    assert parsed.pop("messages")[1]["content"] == "Wrong" and parsed == options | {"effort": "low"}
    assert "Hello" in BYTES.decode(ids[scored]) and "Wrong" not in BYTES.decode(ids[scored])


RECORDS = [chat("é\u2028"), {"messages": [USER, ANSWER | {"reasoning_content": "Hm"}]}, chat("c")]
LAYOUTS = {
    "windows.jsonl": lines(RECORDS).replace("\n", "\r\n\r\n").encode("utf-16"),
    "lines.json.gz": gzip.compress(lines(RECORDS).encode("utf-8-sig")),
    "array.json": json.dumps(RECORDS).encode(),
    "indented.jsonl": json.dumps(RECORDS, indent=2).encode(),
    "objects": "\n".join(json.dumps(record, indent=1) for record in RECORDS).encode(),
    "sorted.txt": lines(RECORDS[::-1]).encode(),
}


def test_every_layout_gives_the_same_source(tmp_path):
    for name, content in LAYOUTS.items():
        (tmp_path / name).write_bytes(content)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), tmp_path / "table.parquet")
    (tmp_path / "parts").mkdir()
    for i, record in enumerate(RECORDS):
        (tmp_path / f"parts/{i}.jsonl").write_text(lines([record]), "utf-8")
    expected = source_of([xtml.render(BYTES, **record) for record in RECORDS], 512, 0)
    for name in (*LAYOUTS, "table.parquet", "parts", "parts/*.jsonl"):
        assert FACTORY.for_eval(str(tmp_path / name)).fingerprint == expected.fingerprint, name


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ('{"messages": [', "not valid JSON"),
        (r'{"messages": [{"role": "assistant", "content": "\ud800"}]}', "not UTF-8"),
        (3, "the record is 3, and must be an object"),
        ({"text": "a"}, "it has 'text' .*data.format=text"),
        ({"messages": [USER]}, "no assistant message"),
        ({"messages": [USER, ANSWER | {"weight": 0}]}, "no assistant message"),
        ({"messages": [USER, ANSWER | {"weight": 0.5}]}, "message 2, the weight is 0.5"),
        ({"messages": [USER | {"role": "narrator"}]}, "message 1, the role 'narrator'"),
        ({"messages": [USER, {"role": "assistant", "text": "a"}]}, "message 2, the content is missing"),
        (chat(4), "the content is 4"),
        (chat([{"type": "image_url", "image_url": "a.png"}]), "'image_url', and only text"),
        (chat("a") | {"images": ["a.png"]}, "'images', and only text"),
        (chat("a") | {"reasoning_effort": "huge"}, "'huge', not low or"),
        (chat("a") | {"thinking": "no"}, "must be true or false"),
        (RECORDS[1] | {"thinking": False}, "would drop"),
        ({"messages": [ANSWER, {"role": "tool", "content": "1"}]}, "answers no open call"),
        ({"messages": [CALLS, {"role": "tool", "tool_call_id": "c", "content": "1"}]}, "answers no open"),
        ({"messages": [CALLS, {"role": "tool", "content": "1"}, ANSWER]}, "only 1 of the last 2"),
        ({"messages": [ANSWER | {"tool_calls": [F | {"arguments": "{x"}]}]}, "arguments of f .* not valid"),
        ({"messages": [ANSWER | {"tool_calls": [F | {"arguments": '{"x":NaN}'}]}]}, "cannot be written"),
        (chat("a" * 600), r"has 703 tokens, and a row 512\.\n.*at least 703"),
    ],
)
def test_a_bad_conversation_is_named_by_its_line(tmp_path, record, message):
    path = tmp_path / "chats.jsonl"
    path.write_text(lines([chat("a")]) + "\n" + (record if isinstance(record, str) else json.dumps(record)))
    with pytest.raises(InputError, match=f"chats.jsonl, line 3: .*{message}"):
        STRICT.for_eval(str(path))


def test_further_problems_are_counted(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([chat("a"), *[{}] * 4]))
    (tmp_path / "b.jsonl").write_text("{oops\n" * 3 + lines([chat("a" * 900)]))
    with pytest.raises(InputError, match=r"(?s)a.json, line 1 \(record 2\).*and 3 more.*at least 1003"):
        STRICT.for_eval(str(tmp_path))


def test_what_holds_no_conversations_is_refused(tmp_path):
    (tmp_path / "book.txt").write_text("Once upon a time\n" * 9)
    (tmp_path / "cut.jsonl.gz").write_bytes(gzip.compress(lines(RECORDS).encode())[:-9])
    for name in ("empty.jsonl", "empty.jsonl.gz", "megatron.idx"):
        (tmp_path / name).touch()
    assert main(["prepare", str(tmp_path / "book.txt"), "--out", str(tmp_path / "store")]) == 0
    for name, message in {
        None: "data.path: there are no default",
        "book.txt": "book.txt: not JSON.*data.format=text",
        "store": "holds tokenised documents",
        "megatron": "holds tokenised documents",
        "empty.jsonl": "holds no conversations",
        "empty.jsonl.gz": "cut short",
        "cut.jsonl.gz": "cut short",
        "absent": "does not exist",
    }.items():
        with pytest.raises(InputError, match=message):
            FACTORY.for_eval(name and str(tmp_path / name))


LENGTHS = st.lists(st.integers(2, 32), min_size=1, max_size=40)


@given(LENGTHS)
def test_packing_is_best_fit_decreasing(lengths):
    used = []
    for size in sorted(lengths, reverse=True):
        fullest = max((each for each in used if each + size <= 32), default=0)
        if fullest:
            used.remove(fullest)
        used.append(fullest + size)
    packed, lengths = BestFit(np.bincount(lengths), 32), sorted(lengths)
    rows = [packed.items(row).tolist() for row in range(packed.rows)]
    assert sorted(item for row in rows for item in row) == list(range(len(lengths)))
    assert sorted(sum(lengths[item] for item in row) for row in rows) == sorted(used)


@given(st.lists(st.sampled_from([2, 3, 5, 7, 11, 17, 18, 32]), min_size=1, max_size=120).map(sorted))
def test_packing_by_counts_gives_the_rows_of_packing_one_by_one(lengths):
    rows, latest_first = [], []
    for item in sorted(range(len(lengths)), key=lambda item: -lengths[item]):
        fitting = [row for row in latest_first if sum(lengths[i] for i in [*row, item]) <= 32]
        row = max(fitting, key=lambda row: sum(lengths[i] for i in row), default=[])
        rows += [] if row else [row]
        row.append(item)
        latest_first = [row, *(other for other in latest_first if other is not row)]
    packed = BestFit(np.bincount(lengths), 32)
    assert [packed.items(row).tolist() for row in range(packed.rows)] == rows


@given(LENGTHS, st.sampled_from([0, 0.01, 0.3]))
def test_each_conversation_is_one_whole_segment_on_one_side_of_the_split(lengths, share):
    made = [
        xtml.Rendered(100 * i + np.arange(size), np.arange(size) % 3 == i % 3)
        for i, size in enumerate(lengths)
    ]

    def found(source, blocks):
        batch = pack([[source.row(start // source.seq_len)] for start in blocks.starts], source.seq_len)
        assert not batch.weights[batch.segment_ids == 0].any()
        for inputs, targets, segment_ids, weights in zip(*batch[:4], strict=True):
            for segment in range(1, segment_ids.max() + 1):
                own = segment_ids == segment
                ids, scored = made[number := inputs[own][0] // 100]
                assert inputs[own].tolist() == ids.tolist()
                assert targets[own & (weights == 1)].tolist() == ids[1:][scored[1:]].tolist()
                yield number

    short, long = source_of(made, 32, share), source_of(made[::-1], 50, share)
    train, held = (sorted(found(short, blocks)) for blocks in short.split(share))
    assert sorted(train + held) == list(range(len(made))) and train
    assert bool(held) == (share > 0 and len(made) > 1)
    assert sorted(found(long, long.split(share)[1])) == held
    assert short.fingerprint != long.fingerprint


def test_an_epoch_of_batches_has_each_conversation_once(tmp_path):
    (tmp_path / "a.jsonl").write_text(lines(chat(f"#{i}#" + "x" * 7 * i) for i in range(30)))
    run = config(objective="sft", train__seq_len=512, data__path=tmp_path / "a.jsonl", data__held_out=0.1)
    corpus = Corpus(run.data, 288, run=run)
    stream = corpus.stream(batch_size=corpus.components[0].train.size // 512, seq_len=512, seed=0)
    held = corpus.held_out(seq_len=512, batch_size=4, batches=1)["a.jsonl"]
    seen = [BYTES.decode(b.targets[b.weights > 0]).split("#")[1::2] for b in (stream.batch(0), held.batch(0))]
    assert collections.Counter(seen[0] + seen[1]) == dict.fromkeys(map(str, range(30)), 1)
    assert 1 <= len(seen[1]) <= 6


def dialogues(count, seed=0):
    """Of one to four exchanges, some with a reply that is not scored or a last question with no reply."""
    draw, made = np.random.default_rng(seed), []
    for i in range(count):
        messages = []
        for turn in range(draw.integers(1, 5)):
            reply = {"content": "y" * draw.integers(1, 200), "weight": int(turn != 1 or i % 3 > 0)}
            messages += [USER | {"content": f"{i}." + "x" * draw.integers(90)}, ANSWER | reply]
        made.append(messages + [USER] * (i % 4 == 0))
    return made


def by_the_rule(messages, seq_len, rule):
    """Messages are dropped from the end, and the rest rendered again."""
    stops = [i + 1 for i, message in enumerate(messages) if message.get("weight")] * (rule == "trim")
    kept = (segment(messages[:stop]) for stop in [len(messages), *stops[::-1]])
    return next((each for each in kept if len(each[0]) <= seq_len), None)


@pytest.mark.parametrize(("rule", "seq_len"), [("trim", 260), ("trim", 600), ("drop", 600)])
def test_a_long_conversation_keeps_its_whole_replies_that_fit(tmp_path, rule, seq_len):
    made = dialogues(60)
    (path := tmp_path / "a.jsonl").write_text(lines({"messages": each} for each in made))
    kept = [by_the_rule(each, seq_len, rule) for each in made]
    source = dataclasses.replace(FACTORY, seq_len=seq_len, too_long=rule).for_eval(str(path))
    assert sorted(each for row in segments(source) for each in row) == sorted(filter(None, kept))
    shortened = sum(own not in (None, segment(each)) for own, each in zip(kept, made, strict=True))
    assert shortened or rule == "drop"
    table = table_of(config(objective="sft", train__seq_len=seq_len, data__path=path, data__too_long=rule))
    assert (f"a.jsonl: {shortened} shortened" in table) == bool(shortened)
    assert (f"{kept.count(None)} left out as longer than {seq_len} tokens" in table) == (None in kept)


def test_a_reply_is_kept_only_if_its_end_token_fits():
    whole, first = xtml.render(BYTES, [USER, ANSWER] * 2), segment([USER, ANSWER])
    assert segments(source_of([whole], len(whole.ids), 0)) == [[segment([USER, ANSWER] * 2)]]
    for seq_len in (len(whole.ids) - 1, len(first[0])):
        assert segments(source_of([whole], seq_len, 0)) == [[first]]
    with pytest.raises(InputError, match=f"no conversation fits .* the longest has {len(whole.ids)}"):
        source_of([whole], len(first[0]) - 1, 0)


def test_shortening_moves_no_conversation_across_the_split():
    made = [xtml.render(BYTES, each) for each in dialogues(60)]

    def held(seq_len):
        source = source_of(made, seq_len, 0.3)
        return {
            BYTES.decode(ids).split(".")[0]
            for row in segments(source, source.split(0.3)[1])
            for ids, _ in row
        }

    assert held(400) == held(2000) and 8 < len(held(400)) < 30


def test_conversations_that_fit_keep_the_fingerprint_and_rows_that_runs_have_recorded():
    source = source_of([xtml.render(BYTES, each) for each in dialogues(80)], 2000, 0.1)
    rows = hashlib.sha256(json.dumps(segments(source)).encode()).hexdigest()[:16]
    assert (source.fingerprint, rows) == ("efa5bce887d6b9c49331672de6507662", "4569e0df73769b4a")
