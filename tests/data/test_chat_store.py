"""Conversations and pairs in a token store, against the files that it was made from."""

import dataclasses
import json

import numpy as np
import pytest

from k3train.cli.main import main
from k3train.data.formats import documents
from k3train.data.loader import Loader
from k3train.data.loader.factory import SourceFactory
from k3train.data.prepare import chats, shard
from k3train.data.prepare.job import Job, prepare
from k3train.data.sources import chat_store, conversations, length_index, store
from k3train.errors import InputError
from tests.data.test_conversations import BYTES, FACTORY, dialogues, lines, segments, table_of
from tests.data.test_prompt_records import PAIRS, preferences
from tests.toys import config

RECORDS = [{"messages": each} for each in dialogues(90)]


@pytest.fixture
def small_limits(monkeypatch):
    """So that a small store is written and read as a large one is."""
    for module, limits in {
        documents: {"BATCH_CHARACTERS": 2000},
        shard: {"COMMIT_TOKENS": 9000},
        chat_store: {"_TOKENS_WHOLE": 0, "_INDEX_WHOLE": 0},
        conversations: {"_PAGE": 7, "_AT_ONCE": 50},
        length_index: {"_TOKENS_AT_ONCE": 997, "_ENTRIES_AT_ONCE": 100},
    }.items():
        for name, value in limits.items():
            monkeypatch.setattr(module, name, value)


def write(folder, records, parts=3):
    folder.mkdir()
    for i in range(parts):
        (folder / f"{i}.jsonl").write_text(lines(records[i::parts]))
    return str(folder)


def sides(path, **keys):
    (item,) = Loader(config(data__path=path, **keys)).corpora[0].components
    return [segments(item.source, blocks) for blocks in (item.train, item.held_out)], item.source.losses


@pytest.mark.parametrize(("objective", "records"), [("sft", RECORDS), ("dpo", preferences())])
def test_a_store_gives_the_rows_of_its_files_at_any_length(tmp_path, request, objective, records):
    inputs, out = write(tmp_path / "in", records), str(tmp_path / "store")
    cases = [
        {"objective": objective, "train__seq_len": seq_len, "data__held_out": share, "data__too_long": rule}
        for seq_len, share, rule in ((300, 0.3, "trim"), (700, 0.2, "drop"), (2000, 1e-9, "error"))
    ]
    wanted = [sides(inputs, **keys) for keys in cases]
    request.getfixturevalue("small_limits")
    assert [prepare(Job([inputs], out, shard=i, shards=4))["complete"] for i in (3, 0, 2, 1)][2:] == [0, 1]
    assert [sides(out, **keys) for keys in cases] == wanted
    with pytest.raises(InputError, match="longer than a row of 300 tokens. Raise train.seq_len to at least"):
        sides(out, **cases[0] | {"data__too_long": "error"})


def test_a_stopped_prepare_goes_on_and_so_does_a_run(tmp_path, monkeypatch, small_limits):
    inputs, render, calls = write(tmp_path / "in", RECORDS, 1), chats.example_of, []
    whole = prepare(Job([inputs], str(tmp_path / "whole")))

    def stopping(*arguments):
        calls.append(arguments)
        if len(calls) == 60:
            raise KeyboardInterrupt
        return render(*arguments)

    monkeypatch.setattr(chats, "example_of", stopping)
    with pytest.raises(KeyboardInterrupt):
        prepare(job := Job([inputs], str(tmp_path / "store")))
    assert prepare(job) == whole and len(calls) < 90 + 20
    first, second = (
        config(objective="sft", train__seq_len=600, data__path=tmp_path / x) for x in ("whole", "store")
    )
    position = (stream := Loader(first).stream()).position(5)
    resumed = Loader(second, None, position).stream(5, position)
    np.testing.assert_equal(resumed.batch(resumed.next_batch), stream.batch(5))


def test_the_command_keeps_a_validation_split_apart_and_counts(tmp_path, capsys):
    (folder := tmp_path / "in").mkdir()
    odd = [{"question": "Q", "answer": ""}, {"messages": 1}]
    (folder / "train.jsonl").write_text(lines(RECORDS[:20] + odd))
    (folder / "validation.jsonl").write_text(lines(RECORDS[20:30]))
    command = ["prepare", str(folder), "--out", out := str(tmp_path / "store"), "--json"]
    assert main(command) == 2 and "train.jsonl, line 22" in capsys.readouterr().err
    assert main([*command, "--skip-bad"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert [result[key] for key in ("holds", "documents", "empty", "skipped")] == ["conversations", 20, 1, 1]
    corpus = Loader(run := config(objective="sft", train__seq_len=512, data__path=out)).corpora[0]
    assert segments(corpus.eval_sets[0].source) == segments(
        FACTORY.for_eval(str(folder / "validation.jsonl"))
    )
    assert not corpus.components[0].held_out.size
    assert "1 left out for an empty prompt or reply. store (validation): " in table_of(run)


def test_a_store_serves_only_what_it_holds(tmp_path, caplog, capsys):
    record = {"instruction": "Q", "output": "A", "text": "Below is an instruction."}
    inputs, text, chat = write(tmp_path / "in", [record], 1), str(tmp_path / "text"), str(tmp_path / "chat")
    assert prepare(Job([inputs], text))["version"] == 3
    assert "add --format chat" in caplog.text + " ".join(capsys.readouterr().err.split())
    assert prepare(Job([inputs], chat, format="chat"))["version"] == 4
    for factory, path, message in (
        (FACTORY, text, "holds tokenised documents, not conversations.*--format chat"),
        (SourceFactory(BYTES, "text"), chat, "holds tokenised conversations, not documents"),
        (PAIRS, chat, "holds tokenised conversations, not pairs"),
        (dataclasses.replace(FACTORY, seq_len=20), chat, "no conversation fits"),
    ):
        with pytest.raises(InputError, match=message):
            factory.for_eval(path)
    with pytest.raises(InputError, match="another --format"):
        prepare(Job([inputs], text, format="chat"))
    with pytest.raises(InputError, match="are for documents"):
        prepare(Job([inputs], chat, format="chat", text_field="output"))


@pytest.mark.parametrize("lost", [f"{store.INDEX}/c/0", "shards/00000/tokens/c/0", store.MANIFEST])
def test_a_store_that_lacks_a_file_is_refused_at_the_start(tmp_path, small_limits, lost):
    prepare(Job([write(tmp_path / "in", RECORDS[:6])], str(tmp_path / "store")))
    (tmp_path / "store" / lost).unlink()
    with pytest.raises(InputError, match="Copy .*again"):
        FACTORY.for_eval(str(tmp_path / "store"))
