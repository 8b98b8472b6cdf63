"""`generate --chat`, with scripted replies and with a real model."""

import io
import json

import pytest

import k3train
from k3train.chat import xtml
from k3train.cli.main import main
from tests.data.test_xtml import BYTES, call, reply, tokens
from tests.inference.test_generation import toy
from tests.vectors import REFERENCE

COMMAND = ["generate", str(REFERENCE / "tiny")]
HI = {"role": "user", "content": "Hi"}
HELLO = "Hé</think><response>Hello</response></message>"
CALLING = (
    '</think><response></response><tools><call tool="f" index="1"><argument key="x" type="number">1'
    "</argument></call></tools></message>"
)


@pytest.fixture(autouse=True)
def byte_tokenizer(monkeypatch):
    monkeypatch.setattr("k3train.cli.arguments.read_tokenizer", lambda args: BYTES)


@pytest.fixture
def chat(monkeypatch, capsys):
    """Runs the command on a model that says `replies`, and gives its prompts and what it printed."""

    def run(replies, *flags, typed=""):
        asked, waiting = [], iter(replies)

        def stream(model, prompts, *, stop_ids, max_tokens, **_):
            asked.extend(prompts)
            said = [[i for i in tokens(next(waiting)) if i not in stop_ids][:max_tokens] for _ in prompts]
            for at in range(max(map(len, said))):
                yield [ids[at] if at < len(ids) else None for ids in said]

        monkeypatch.setattr("k3train.cli.arguments.read_weights", lambda args: None)
        monkeypatch.setattr("k3train.inference.generation.stream", stream)
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        assert main([*COMMAND, "--chat", *map(str, flags)]) == 0
        return asked, *capsys.readouterr()

    return run


def prompt(*messages, **options):
    return xtml.render(BYTES, messages, prefix=True, **options).ids.tolist()


def test_thinking_is_shown_apart_from_the_answer(chat):
    asked, out, err = chat([HELLO], "--prompt=Hi", "--system=S", "--effort=low")
    assert asked == [prompt({"role": "system", "content": "S"}, HI, effort="low")]
    assert (out, err) == ("Hello\n", "thinking: Hé\n")


def test_a_batch_without_thinking(chat):
    replies = ["A</response></message>", "Longer</response></message>"]
    asked, out, err = chat(replies, "--prompt=Hi", "--prompt=Hi", "--no-thinking")
    assert (asked, out, err) == ([prompt(HI, thinking=False)] * 2, "A\n---\nLonger\n", "")


def test_turn_by_turn_with_a_tool(chat, tmp_path):
    tools = [{"name": "f"}]
    (tmp_path / "tools.json").write_text(json.dumps({"messages": [], "tools": tools}))
    asked, out, _ = chat([CALLING, HELLO, HELLO], "--messages", tmp_path / "tools.json", typed="Hi\n\n2\nHi")
    assert out == 'call: {"name": "f", "arguments": {"x": 1}}\nHello\nHello\n'
    result = {"role": "tool", "name": "f", "content": "2"}
    history = [HI, reply("", "", [call("f", {"x": 1})]), result, reply("Hé", "Hello"), HI]
    assert asked == [prompt(*history[:count], tools=tools) for count in (1, 3, 5)]


def test_a_file_that_ends_with_a_question_is_answered(chat, tmp_path):
    (tmp_path / "list.json").write_text(json.dumps([HI], indent=2))
    asked, out, _ = chat([HELLO], "--messages", tmp_path / "list.json", "--json")
    [sample] = json.loads(out)["samples"]
    assert asked == [prompt(HI)] and (sample["message"], sample["problem"]) == (reply("Hé", "Hello"), None)


def test_the_talk_goes_on_after_a_malformed_or_cut_reply(chat):
    replies = ["a</think><response>b</think>junk", "c" * 50]
    asked, out, _ = chat(replies, "--json", "--max-tokens=40", typed="Hi\nHi\n")
    first, second = json.loads(out)["samples"]
    assert first["problem"].startswith("malformed") and second["problem"] == "cut off at --max-tokens 40"
    assert asked[1] == prompt(HI, reply("a", "b"), HI)


def test_bad_flags_and_files_are_refused(tmp_path, capsys):
    (tmp_path / "two.jsonl").write_text('{"messages": []}\n' * 2)
    (tmp_path / "role.json").write_text('[{"role": "me", "content": ""}]')
    (tmp_path / "cut.json").write_text('{\n"messages": [')
    for flags, message in [
        ([], "give --prompt"),
        (["--prompt=a", "--no-thinking"], "--no-thinking: needs --chat"),
        (["--chat", "--effort=low", "--no-thinking"], "either --effort"),
        (["--chat", f"--messages={tmp_path}/two.jsonl"], "holds 2 records"),
        (["--chat", f"--messages={tmp_path}/role.json"], "role.json: in message 1, the role 'me'"),
        (["--chat", f"--messages={tmp_path}/cut.json"], "cut.json, line 2: not valid JSON"),
    ]:
        assert main(COMMAND + flags) == 2
        assert message in capsys.readouterr().err


@pytest.mark.long
def test_a_real_models_reply_is_what_generate_gives(monkeypatch, capsys):
    model = toy()
    monkeypatch.setattr("k3train.cli.arguments.read_weights", lambda args: model)
    assert main([*COMMAND, "--chat", "--prompt=Hi", "--max-tokens=9", "--json"]) == 0
    [sample] = json.loads(capsys.readouterr().out)["samples"]
    [ids] = k3train.generate(model, [prompt(HI)], max_tokens=9, vocab_size=BYTES.vocab_size)
    assert sample["ids"] == ids and sample["problem"]
