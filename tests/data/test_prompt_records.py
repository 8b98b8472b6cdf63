"""Records with a prompt and a reply, and preference pairs."""

import csv
import dataclasses
import json

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from k3train.data.loader import Loader
from k3train.errors import InputError
from tests.data.test_conversations import BYTES, FACTORY, lines, segment, segments, table_of
from tests.toys import config

PAIRS = dataclasses.replace(FACTORY, pairs=True, seq_len=999)


def user(text):
    return {"role": "user", "content": text}


def reply(text, **more):
    return {"role": "assistant", "content": text, **more}


def saved(folder, records):
    """In every format. A table's row has null, or an empty cell, for a field that its record lacks."""
    names = list(dict.fromkeys(name for record in records for name in record))
    (folder / "a.jsonl").write_text(lines(records), "utf-8")
    (folder / "a.json").write_text(json.dumps(records, indent=1))
    table = pyarrow.table({name: [record.get(name) for record in records] for name in names})
    pyarrow.parquet.write_table(table, folder / "a.parquet")
    pyarrow.feather.write_feather(table, folder / "a.arrow")
    with open(folder / "a.csv", "w", newline="", encoding="utf-8-sig") as file:
        (writer := csv.DictWriter(file, names, delimiter=";")).writeheader()
        for record in records:
            writer.writerow(
                {k: json.dumps(v) if isinstance(v, list | dict) else v for k, v in record.items()}
            )
    return [str(folder / f"a.{suffix}") for suffix in ("jsonl", "json", "parquet", "arrow", "csv")]


SYSTEM, Q, A, B = {"role": "system", "content": "S"}, user("Q é"), reply("A"), reply("B")
EARLIER, UNSCORED = [user("q"), reply("a")], [user("q"), reply("a", weight=0)]


@pytest.mark.parametrize(
    ("record", "messages"),
    [
        ({"prompt": "Q é", "completion": "A"}, [Q, A]),
        ({"prompt": [SYSTEM, *EARLIER, Q], "completion": [A]}, [SYSTEM, *UNSCORED, Q, A]),
        ({"prompt": [Q], "completion": "A", "label": True}, [Q, A]),
        ({"instruction": "Q é", "input": "", "output": "A", "text": "Below is"}, [Q, A]),
        (
            {"instruction": "Do", "input": "it", "output": "A", "system": "S", "history": [["q", "a"]]},
            [SYSTEM, *EARLIER, user("Do\nit"), A],
        ),
        ({"instruction": "Do", "context": "it", "response": "A"}, [user("Do\nit"), A]),
        ({"system_prompt": "S", "question": "Q é", "response": "A"}, [SYSTEM, Q, A]),
        ({"ID": 1, "Question": "Q é", "Answer ": "A"}, [Q, A]),
        ({"input": "Q é", "output": "A"}, [Q, A]),
        ({"query": "Q é", "problem": "Q é", "answer": 0}, [Q, reply("0")]),
        ({"prompt": "[1]", "completion": '{"role": "admin"}'}, [user("[1]"), reply('{"role": "admin"}')]),
        ({"messages": [Q, A], "problem": "x", "solution": "y", "answer": "z"}, [Q, A]),
    ],
)
def test_a_record_in_any_format_is_the_conversation_that_it_spells(tmp_path, record, messages):
    for path in saved(tmp_path, [record]):
        assert segments(FACTORY.for_eval(path)) == [[segment(messages)]], path


def test_kinds_may_share_a_file_and_blank_records_are_counted(tmp_path):
    records = [{"messages": [Q, B]}, {"question": "Q é", "answer": "A"}, {"question": "Q", "answer": " "}]
    for path in saved(tmp_path, [*records, {"question": None, "answer": "A"}]):
        assert sorted(*segments(FACTORY.for_eval(path))) == [segment([Q, A]), segment([Q, B])], path
    run = config(objective="sft", train__seq_len=512, data__path=path)
    assert "a.csv: 2 left out for an empty prompt or reply." in table_of(run)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (
            {"problem": "Q", "solution": "So 1", "answer": "1"},
            "both 'answer' and 'solution' could be the reply",
        ),
        (
            {"prompt": "P", "instruction": "I", "output": "A"},
            "'prompt' and 'instruction' could be the prompt",
        ),
        ({"question": "Q", "Question": "R", "answer": "A"}, "two fields are named 'question'"),
        ({"question": "Q", "answer": ["A", "B"]}, "'answer' is .* must be one string"),
        ({"question": "Q", "answer": 1.0}, "'answer' is 1.0, and must be a string"),
        ({"question": "Q", "choices": ["A", "B"], "answer": 1}, "has 'choices'"),
        ({"question": "Q", "answer": "A", "Image": "a.png"}, "only text is read"),
        ({"prompt": "Q", "completion": "A", "label": False}, "'label' is false"),
        ({"prompt": str([Q]), "completion": "A"}, "looks like messages, .* not valid JSON"),
        ({"prompt": [Q, A], "completion": [B]}, "the prompt ends with an assistant message"),
        ({"prompt": "Q", "completion": [Q, A]}, "'completion' starts with a user message"),
        ({"prompt": [Q], "input": "x", "output": "A"}, "cannot be one prompt"),
        ({"instruction": "Q", "output": "A", "history": ["q", "a"]}, "'history' holds 'q'"),
        ({"title": "Q", "answer": "A"}, "nor a prompt and a reply.* it has 'title', 'answer'"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "for the objective dpo"),
        ({"prompt": "Q", "completion": ""}, "holds no conversations; 1 left out for an empty"),
    ],
)
def test_an_ambiguous_record_is_refused_with_its_cause(tmp_path, record, message):
    (path := tmp_path / "a.jsonl").write_text(lines([record]), "utf-8")
    with pytest.raises(InputError, match=message):
        FACTORY.for_eval(str(path))


SIDES, SAID = {"chosen": "A", "rejected": "B"}, "\n\nHuman: q\n\nAssistant: a\n\nHuman: Q é\n\nAssistant:"


@pytest.mark.parametrize(
    ("record", "prompt"),
    [
        ({"prompt": "Q é", **SIDES}, [Q]),
        ({"prompt": [*EARLIER, Q], "chosen": [A], "rejected": [B]}, [*UNSCORED, Q]),
        ({"chosen": [*EARLIER, Q, A], "rejected": [*EARLIER, Q, B]}, [*UNSCORED, Q]),
        ({"prompt": "Q é", "chosen": [Q, A], "rejected": [Q, B], "messages": [Q, A]}, [Q]),
        ({"prompt": [Q], "chosen": [Q, A], "rejected": [Q, B]}, [Q]),
        ({"prompt": [SYSTEM], "chosen": [Q, A], "rejected": [Q, B]}, [SYSTEM, Q]),
        ({"System": "S", "Question": "Q é", "Chosen": "A", "Rejected": "B"}, [SYSTEM, Q]),
        ({"instruction": "Do", "input": "it", "history": [["q", "a"]], **SIDES}, [*UNSCORED, user("Do\nit")]),
        (
            {
                "conversations": [{"from": "human", "value": "Q é"}],
                "chosen": {"from": "gpt", "value": "A"},
                "rejected": {"from": "gpt", "value": "B"},
            },
            [Q],
        ),
        ({"chosen": f"{SAID} A", "rejected": f"{SAID} B"}, [*UNSCORED, Q]),
        ({"prompt": SAID, **SIDES}, [*UNSCORED, Q]),
        ({"chosen": "Q é A", "rejected": "Q é B"}, [Q]),
    ],
)
def test_a_pair_in_any_format_is_two_conversations_with_their_last_replies_scored(tmp_path, record, prompt):
    for path in saved(tmp_path, [record]):
        assert segments(PAIRS.for_eval(path)) == [[segment([*prompt, A]), segment([*prompt, B])]], path


def test_a_reply_of_several_steps_is_scored_from_where_the_sides_part(tmp_path):
    call = reply("", tool_calls=[{"function": {"name": "f", "arguments": {}}}])
    steps = [call, {"role": "tool", "name": "f", "content": "1"}, A]
    (path := tmp_path / "a.jsonl").write_text(
        lines([{"prompt": [Q], "chosen": steps, "rejected": [B]}]), "utf-8"
    )
    assert segments(PAIRS.for_eval(str(path))) == [[segment([Q, *steps]), segment([Q, B])]]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "Q", "chosen": "A"}, "needs the fields 'chosen' and 'rejected'; the record has 'prompt'"),
        ({"title": "Q", **SIDES}, "do not start with the same words"),
        ({"chosen": [A], "rejected": [B]}, "there is no 'prompt'"),
        ({"chosen": [Q, A], "rejected": [user("R"), B]}, "differ in message 1, a user's"),
        ({"chosen": [Q, A], "rejected": [Q, B, Q]}, "'rejected' does not end with an assistant message"),
        ({"messages": [Q, A], **SIDES}, "the prompt ends with an assistant message"),
        ({"messages": [Q], "prompt": "R", **SIDES}, "could be the prompt"),
        ({"prompt": "Q", "chosen": "A", "rejected": "A"}, "holds no pairs; 1 left out for equal sides"),
        ({"prompt": "Q" * 450, **SIDES}, "no pair fits a row of 999 tokens"),
    ],
)
def test_a_bad_pair_is_refused_with_its_cause(tmp_path, record, message):
    (path := tmp_path / "a.jsonl").write_text(lines([record]), "utf-8")
    with pytest.raises(InputError, match=message):
        PAIRS.for_eval(str(path))


def preferences():
    """Three to a prompt; then one with equal sides, and one whose sides each fit 700 tokens, but not both."""
    made = [
        {"prompt": f"#{i // 3}#", "chosen": f"Yes{i}." + "y" * i, "rejected": f"No{i}."} for i in range(90)
    ]
    return [*made, {"prompt": "Q", "chosen": "A", "rejected": "A"}, {"prompt": "Q" * 300, **SIDES}]


def test_batches_hold_whole_pairs_and_a_prompt_is_on_one_side_of_the_split(tmp_path):
    (path := tmp_path / "a.jsonl").write_text(lines(preferences()))
    run = config(objective="dpo", train__seq_len=700, data__path=path, data__held_out=0.2)
    (item,) = (corpus := Loader(run).corpora[0]).components
    batch = corpus.stream(batch_size=item.train.size // 700, seq_len=700, seed=0).batch(0)
    trained = []
    for targets, own, weights in zip(*batch[1:], strict=True):
        replies = [BYTES.decode(targets[(own == n) & (weights > 0)]) for n in range(1, own.max() + 1)]
        for chosen, rejected in zip(replies[::2], replies[1::2], strict=True):
            trained.append(int(chosen.split("Yes")[1].split(".")[0]))
            assert f"No{trained[-1]}." in rejected
    rows = segments(item.source, item.held_out)
    held = [int(BYTES.decode(ids).split("#")[1]) for row in rows for ids, _ in row[::2]]
    assert batch.segment_ids.max() > 2 and held and not {i // 3 for i in trained} & set(held)
    assert sorted([i // 3 for i in trained] + held) == [i // 3 for i in range(90)]
    assert "1 left out as longer than 700 tokens; 1 left out for equal sides." in table_of(run)
    for built_in in (None, "task:recall"):
        with pytest.raises(InputError, match="no default preference pairs"):
            PAIRS.for_eval(built_in)
