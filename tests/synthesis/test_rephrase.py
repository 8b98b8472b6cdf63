"""`rephrase` against a scripted endpoint."""

import collections
import gzip
import json
import pathlib
import random
import shutil
import subprocess
import sys
import threading
import time

import pytest

from k3train.config.files import load_config
from k3train.data.loader import Loader
from k3train.synthesis import Endpoint, Fidelity, Rephrase
from k3train.synthesis.journal import Journal
from tests.synthesis.endpoint import backwards, completion, part, records, serving

COMMAND = ["rephrase", "in.jsonl", "--out", "out", "--skip-checks", "entailment"]
OUT = pathlib.Path("out")


def write(count, name="in.jsonl", first=0):
    texts = [f"item {n} lies under the old stone bridge" for n in range(first, first + count)]
    pathlib.Path(name).write_text("".join(json.dumps({"text": x}) + "\n" for x in texts))
    return texts


def test_each_record_names_its_original_style_and_model_and_nothing_is_paid_twice(run):
    texts = write(3)
    pathlib.Path("more.csv.gz").write_bytes(gzip.compress(f"\ufefftext\r\n{texts[0]}\r\n".encode()))
    with serving(lambda body: f"<think>Hm.</think>Sure! Here it is:\n\n{backwards(body)}") as server:
        found = run(*COMMAND[:2], "more.csv.gz", *COMMAND[2:], *server.flags, "--variants", 7)
        assert (found["documents"], found["kept"], found["rejected"], len(server.requests)) == (4, 21, 0, 21)
        made = [x for x in records(OUT / "data") if x["original"] == "in.jsonl, line 2"]
        assert {(x["text"], x["model"]) for x in made} == {("bridge stone old the under lies 1 item", "m")}
        assert (
            len({x["style"] for x in made[:6]}) == 6
            and len({(x["style"], x["perspective"]) for x in made}) == 7
        )
        write(4)
        assert run(*COMMAND, *server.flags, "--variants", 8)["kept"] == len(server.requests) == 32
        assert "--model: m -> other" in run(*COMMAND, *server.flags, "--model", "other", code=2)


def test_a_long_document_goes_in_chunks_and_a_bad_one_costs_only_itself(run):
    paragraphs = [f"part {n} " + "goes on and on like this for a while " * 2 + "yet" for n in range(5)]
    pathlib.Path("long.txt").write_text("\n\n".join(paragraphs))
    pathlib.Path("own.yaml").write_text("styles: {verse: 'as {verse}'}")
    with serving(lambda body: backwards(body).replace("3", "9")) as server:
        words = ["rephrase", "long.txt", *COMMAND[2:], *server.flags, "--chunk", 140, "--styles", "own.yaml"]
        assert run(*words)["removed"] == {"numbers": 1}
        assert [part(x) for x in server.requests] == paragraphs and "as {verse}" in server.requests[0][
            "prompt"
        ]
        replies = [" ".join(x.split()[::-1]).replace("3", "9") for x in paragraphs]
        assert [part(x, "before") for x in server.requests] == [None, *replies[:-1]]
        assert [x["text"] for x in records(OUT / "data")] == ["\n\n".join(replies[:3]), replies[4]]
        [rejected] = records(OUT / "rejected")
        assert (rejected["detail"], rejected["source"], rejected["first"]) == ("lost: 3", paragraphs[3], 3)
        assert run(*words, "--skip-checks", "entailment,numbers")["kept"] == 1 and len(server.requests) == 5
        assert [x["text"] for x in records(OUT / "data")] == ["\n\n".join(replies)] and not records(
            OUT / "rejected"
        )


def numbers_by_side(path):
    keys = {"data.path": path, "data.held_out": "0.3", "train.seq_len": "64"}
    [component] = Loader(load_config("smoke", keys)).stream()._components
    chunks = component.source.chunks(list(component.train.cut(0, component.train.size)))
    return {
        int(x) for chunk in chunks for x in bytes(chunk.tokens.clip(0, 127).tolist()).split() if x.isdigit()
    }


def test_a_rephrasing_is_held_out_exactly_when_its_original_is(run):
    write(60)
    with serving(backwards) as server:
        run(*COMMAND, *server.flags, "--variants", 2)
        run("rephrase", "out/data", "--out", "again", *COMMAND[4:], *server.flags)
    run("prepare", "out", "--out", "store")
    run("prepare", "out/data", "--out", "curated", "--curate", "exact")
    trained = numbers_by_side("in.jsonl")
    assert 30 < len(trained) < 55
    assert all(numbers_by_side(path) == trained for path in ("out", "out/data", "store", "curated", "again"))


def test_a_data_sets_splits_stay_apart(run):
    pathlib.Path("set").mkdir()
    for at, name in enumerate(("train", "validation", "test")):
        write(3 - at, f"set/{name}.jsonl", 10 * at)
    with serving(backwards) as server:
        assert run("rephrase", "set", *COMMAND[2:], *server.flags)["kept"] == 5
        write(1, "set/validation.jsonl")
        assert run("rephrase", "set", *COMMAND[2:], *server.flags)["kept"] == len(server.requests) == 5
        write(1)
        assert "validation split: True -> False" in run(*COMMAND, *server.flags, code=2)
    found = run("prepare", "out", "--out", "store")
    assert (found["documents"], found["validation"]["documents"]) == (2, 3)


def test_killed_three_times_at_a_bad_endpoint_it_loses_and_doubles_nothing(run):
    texts, rng, lock, paid, flight = write(240), random.Random(0), threading.Lock(), collections.Counter(), 4
    faults = [
        (429, "{}"),
        (500, "oops"),
        (200, '{"choices": ['),
        (200, "{}"),
        (200, '{"choices": [7]}'),
        "hang",
    ]

    def answer(body):
        with lock:
            fault = rng.choice(faults) if rng.random() < 0.25 else None
            paid[part(body)] += fault is None
        time.sleep(2.5 if fault == "hang" and rng.random() < 0.2 else 0.02)
        if fault:
            return (504, "") if fault == "hang" else fault
        return {0: "", 1: completion(backwards(body)[:9], "length")}.get(
            int(part(body).split()[1]) % 20, backwards(body)
        )

    with serving(answer) as server:
        words = [*COMMAND, *server.flags, "--concurrency", str(flight), "--timeout", "2", "--retries", "20"]
        for enough in (40, 100, 160):
            with subprocess.Popen(
                [sys.executable, "-m", "k3train", *words], stderr=subprocess.DEVNULL
            ) as process:
                while paid.total() < enough:
                    assert process.poll() is None
                    time.sleep(0.002)
                process.kill()
        found = run(*words)
    assert (found["kept"], found["removed"]) == (216, {"cut off": 12, "empty": 12})
    every = records(OUT / "data") + records(OUT / "rejected")
    assert sorted(x["original"] for x in every) == sorted(f"in.jsonl, line {n}" for n in range(1, 241))
    assert set(paid) == set(texts) and paid.total() <= 240 + 3 * flight


def test_the_budget_holds_and_the_dry_run_sends_nothing(run):
    write(30)
    with serving(backwards) as server:
        words = [*COMMAND, *server.flags, "--max-tokens", 50]
        guess = run(*words, "--dry-run", "--price", 2, 10)
        assert (guess["requests"], server.requests, OUT.exists()) == (30, [], False)
        assert guess["cost"] == (2 * guess["prompt_tokens"] + 10 * guess["reply_tokens"]) / 1e6
        for _ in range(2):
            found = run(*words, "--budget", 2000)
            assert not found["complete"] and 1400 < found["tokens"] == 100 * len(server.requests) <= 2000
            assert len(records(OUT / "data")) == len(server.requests)
        assert run(*words)["kept"] == len(server.requests) == 30
    assert 0.8 < guess["prompt_tokens"] / sum(len(x["prompt"]) / 4 for x in server.requests) < 1.2


def test_requests_are_bounded_and_what_got_no_reply_is_left_for_the_next_run(run):
    write(12)
    meeting, broken, now, most = threading.Barrier(3, timeout=20), {"item 5"}, set(), []

    def answer(body):
        now.add(part(body))
        most.append(len(now))
        if broken:
            meeting.wait()
        now.remove(part(body))
        return (503, "{}") if part(body)[:6] in broken else backwards(body)

    with serving(answer) as server:
        words = [*COMMAND, *server.flags, "--concurrency", 3, "--retries", 0]
        assert "1 items got no reply" in run(*words, code=75) and len(records(OUT / "data")) == 11
        broken.clear()
        assert run(*words)["kept"] == 12 and (len(server.requests), max(most)) == (13, 3)


@pytest.mark.parametrize(
    ("status", "count", "code"), [(401, 99, 2), (400, 99, 2), (400, 2, 2), (500, 99, 75)]
)
def test_an_endpoint_that_never_works_stops_it_early_and_the_key_is_written_nowhere(
    run, monkeypatch, status, count, code
):
    write(count)
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    with serving(lambda body: (status, json.dumps({"error": f"bad {body['key']}"}))) as server:
        words = [*COMMAND, *server.flags, "--concurrency", 2, "--retries", 0]
        assert "bad [key]" in run(*words, code=code) and len(server.requests) < 30
        assert not any(b"sk-secret" in x.read_bytes() for x in OUT.rglob("*") if x.is_file())
        server.answer = backwards
        assert run(*words)["kept"] == count and not records(OUT / "rejected")


def test_a_judge_elsewhere_gets_its_own_key(run, monkeypatch):
    write(4)
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Token: sk-secret")
    with (
        serving(backwards) as server,
        serving(lambda x: "No: wrong." if " 2 " in x["prompt"] else "**Yes**") as judge,
    ):
        found = run(*COMMAND, *server.flags, "--judge-endpoint", judge.url, "--judge-model", "j")
    assert (found["kept"], records(OUT / "rejected")[0]["detail"]) == (3, "No: wrong.")
    assert (server.requests[0]["key"], judge.requests[0]["key"]) == ("sk-secret", "none")
    assert (
        "x-token" in server.requests[0]["headers"].lower() and "sk-secret" not in judge.requests[0]["headers"]
    )


def test_what_was_cut_off_or_turned_down_is_asked_for_again_and_nothing_else(run):
    pathlib.Path("long.txt").write_text("\n\n".join(f"part {n} " + "goes on and on " * 6 for n in range(6)))
    faults = {"1": (400, "{}"), "3": completion("on and", "model_length"), "4": completion("on", "abort")}
    with serving(
        lambda body: faults.get(part(body)[5]) or completion(f"Hm.</think>{backwards(body)}", "eos")
    ) as server:
        words = ["rephrase", "long.txt", *COMMAND[2:], *server.flags, "--chunk", 140, "--retries", 0]
        run(*words, code=75)
        assert [(x["first"], x["text"][:2]) for x in records(OUT / "data")] == [(0, "on"), (2, "on")]
        faults.clear()
        assert run(*words)["removed"] == {"cut off": 1}
        assert run(*words, "--max-tokens", 9000)["kept"] == 1
    assert "".join(part(x)[5] for x in server.requests) == "01234" + "145" + "3"


def test_documents_that_always_fail_do_not_hold_up_the_others(run):
    write(60)
    with serving(lambda body: (500, "{}") if int(part(body).split()[1]) < 25 else backwards(body)) as server:
        words = [*COMMAND, *server.flags, "--concurrency", 1, "--retries", 0]
        assert "in a row" in run(*words, code=75) and "25 items got no reply" in run(*words, code=75)
    assert len(records(OUT / "data")) == 35


def test_a_judge_that_turns_everything_down_and_a_line_that_stays_open_stop_the_run(run):
    write(3)
    with serving(lambda body: (400, "{}") if body["model"] == "j" else backwards(body)) as server:
        assert "turned down every request" in run(*COMMAND, *server.flags, "--judge-model", "j", code=2)
        write(4)
        server.answer = lambda body: (200, "\n" * 600)
        assert "no whole answer" in run(*COMMAND, *server.flags, "--timeout", 0.5, "--retries", 0, code=75)


def test_a_signal_keeps_the_replies_on_their_way_and_sends_no_more(run):
    write(30)
    told = threading.Event()
    with serving(
        lambda body: told.wait(60) and ((500, "") if " 0 " in part(body) else backwards(body))
    ) as server:
        words = [sys.executable, "-m", "k3train", *COMMAND, *server.flags, "--concurrency", "4"]
        with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as process:
            while len(server.requests) < 4 and process.poll() is None:
                time.sleep(0.01)
            process.terminate()
            assert "Stopping" in process.stderr.readline()
            time.sleep(0.5)
            told.set()
            process.stderr.read()
    answered = sum(" 0 " not in part(x) for x in server.requests)
    assert (process.returncode, len(server.requests), len(records(OUT / "data"))) == (75, 4, answered)


def test_a_folder_is_bound_by_what_was_paid_for_and_never_emptied(run):
    write(2)
    with serving(lambda body: backwards(body) if body["model"] == "m" else (404, "{}")) as server:
        run(*COMMAND, *server.flags, "--model", "misspelt", code=2)
        assert run(*COMMAND, *server.flags)["kept"] == 2
        shutil.rmtree(OUT / "journal")
        write(1)
        assert (
            "cannot be added to" in run(*COMMAND, *server.flags, code=2) and len(records(OUT / "data")) == 2
        )


def test_shards_on_datatroves_executor_make_what_one_run_does(run, monkeypatch):
    from datatrove.executor import LocalPipelineExecutor

    write(20)
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    with serving(backwards) as server:
        run(*COMMAND, *server.flags)
        how = {"endpoint": Endpoint(server.url, "m"), "fidelity": Fidelity(skip=["entailment"])}
        job = Rephrase(inputs=["in.jsonl"], out="parts", **how)
        LocalPipelineExecutor([job], tasks=3, workers=1, local_tasks=2, logging_dir="logs").run()
        run(*COMMAND, *server.flags, "--out", "parts", "--shard", "2/3")
        assert "shards: 3 -> 1" in run(*COMMAND, *server.flags, "--out", "parts", code=2)
    ours, whole = (sorted(map(json.dumps, records(pathlib.Path(x, "data")))) for x in ("parts", "out"))
    assert ours == whole and len(server.requests) == 40
    assert "sk-secret" not in pathlib.Path("logs/executor.json").read_text()


def test_bad_input_is_refused_before_anything_is_sent(run):
    write(1)
    pathlib.Path("bad.yaml").write_text("styles: [a, b]")
    pathlib.Path("taken").mkdir()
    pathlib.Path("taken/notes").write_text("mine")
    with serving(backwards) as server:
        for words, message in [
            (["--text-field", "body"], "no field 'body'"),
            (["--styles", "bad.yaml"], "must be `NAME: how to write`"),
            (["--skip-checks", "all"], "all is not one of"),
            (["--endpoint", "localhost:8000"], "must be a URL"),
            (["--endpoint", server.url.replace("//", "//me:word@")], "no password"),
            (["--judge-endpoint", server.url], "needs --judge-model"),
            (["--out", "taken"], "holds other files"),
            (["--out", "gs://bucket/out"], "on a disk"),
            (["--price", 1, 2], "needs --dry-run"),
        ]:
            assert message in run(*COMMAND, *server.flags, *words, code=2)
        assert not (server.requests or OUT.exists())
        run(*COMMAND, *server.flags)
        held = Journal(OUT, "00000")
        assert "Another process" in run(*COMMAND, *server.flags, code=2)
        held.close()
