"""The modules of a harness, on a small world with a script."""

import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from k3train.agents import Tool, ToolError
from k3train.agents.harness.assembly import read_harness
from k3train.agents.harness.context import size
from k3train.agents.harness.interfaces import CommandLine, Dispatcher, Functions
from k3train.errors import InputError
from tests.agents.playing import play

WORLD = '''
from k3train.agents import ToolError, World, tool

class Counter(World):
    skills = {"adding": "How to add.\\nCall add."}

    def setup(self):
        self.state["total"] = 0

    @tool
    def add(self, amount: int, notes: list[str] = ()) -> str:
        """Adds to the total."""
        if amount < 0:
            raise ToolError("only upwards")
        self.state["total"] += amount
        return f"{self.state['total']}" + "." * 200

    def score(self, answer):
        return self.state["total"] / 100

WORLD = Counter

def problems(split):
    return [{"prompt": f"Count for {split}."}]
'''
PROBLEM, ADD = {"prompt": "Count."}, ("add", {"amount": 1})


@pytest.fixture
def run(tmp_path):
    (tmp_path / "counter.py").write_text(WORLD)
    return lambda script, *modules: play(tmp_path / "counter.py", PROBLEM, script, [*modules])


def assert_each_reply_is_kept_as_it_was_sampled(found):
    records = filter(None, (context.record() for context in found.contexts))
    kept = [
        [{k: v for k, v in x.items() if k != "weight"} for x in record["messages"][:at]]
        for record in records
        for at, message in enumerate(record["messages"])
        if message["role"] == "assistant" and message.get("weight") != 0
    ]
    assert sorted(map(str, kept)) == sorted(map(str, found.seen))


def test_state_lasts_and_a_mistake_is_shown_to_the_model(run):
    mistakes = [
        {"amount": -1},
        {},
        {"amount": "1"},
        {"amount": True},
        {"amount": 1, "x": 1},
        {"amount": 1, "notes": [1]},
    ]
    found = run([ADD, [("add", x) for x in mistakes], ("other", {}), [ADD] * 17])
    assert [x.startswith("Error") for x in found.results] == [False, *[True] * 7, *[False] * 16, True]
    assert (found.status, found.score, len(found.contexts)) == ("answered", 0.17, 1)


@pytest.mark.parametrize("module", ["truncate", "drop_results"])
def test_a_shortened_history_keeps_the_task_the_last_result_and_the_memories(run, module):
    script = [("remember", {"key": "goal", "text": "twelve"}), *[ADD] * 12]
    found = run(script, {"memory": {}}, {module: {"characters": 1000}})
    assert found.score == 0.12 and 2 < len(found.contexts) < 8
    assert max(size(messages[2:]) for messages in found.seen) < 1500
    for context in found.contexts[1:]:
        assert "goal: twelve" in context.messages[0]["content"] and context.messages[1]["content"] == "Count."
    assert [messages[-1]["content"].rstrip(".") for messages in found.seen[2:]] == [
        f"{n + 1}" for n in range(12)
    ]
    assert_each_reply_is_kept_as_it_was_sampled(found)


def test_the_model_sums_up_in_a_context_of_its_own(run):
    found = run([ADD, ADD, ADD, "It is at two.", ADD, "At three."], {"summarise": {"characters": 700}})
    first, aside, second = found.contexts[:3]
    assert not aside.tools and "tool: 2." in aside.messages[0]["content"] and "tool: 3." not in str(aside)
    assert "It is at two." in second.messages[1]["content"] and second.messages[3]["content"].startswith("3.")
    assert second.tools == first.tools and found.score == 0.04
    assert_each_reply_is_kept_as_it_was_sampled(found)


def test_a_subagent_shares_the_world_and_its_parent_goes_on_in_the_same_context(run):
    script = [
        [ADD, ("delegate", {"task": "Add."}), ADD],
        ADD,
        ("delegate", {"task": "More."}),
        "Added.",
        "Done.",
    ]
    found = run(script, {"subagents": {}})
    parent, helper = found.contexts
    assert [x["content"][:6] for x in parent.messages[2:]] == ["1.....", "Added.", "3.....", "Done."]
    assert helper.messages[0]["content"] == "Add." and "no tool delegate" in helper.messages[-2]["content"]
    assert found.score == 0.03
    assert_each_reply_is_kept_as_it_was_sampled(found)


def test_skills_show_a_line_and_can_be_read(run):
    found = run([("read_skill", {"name": "adding"})], {"system": {"text": "Hi."}}, {"skills": {}})
    assert found.seen[0][0]["content"] == "Hi.\n\nSkills that you can read:\n- adding: How to add."
    assert found.results == ["How to add.\nCall add."]


def typed(text: str, count: int, words: list[str]):
    """Of each kind."""


TOOLS = {"typed": Tool.of(typed)}
JSON = st.recursive(
    st.none() | st.integers() | st.text(max_size=9),
    lambda x: st.lists(x) | st.dictionaries(st.text(), x),
    max_leaves=4,
)


@given(st.text(), st.integers(), st.lists(st.text()), st.sampled_from(["use", "terminal"]), JSON, JSON)
def test_each_interface_carries_any_call_and_refuses_nonsense_politely(text, count, words, name, a, b):
    call = "typed", {"text": text, "count": count, "words": words}
    for interface in (Functions(), Dispatcher(), CommandLine()):
        assert interface.decode(*interface.encode(*call), TOOLS) == call
        for arguments in ({"tool": a, "input": b}, {"line": a}, {"line": f"typed --count {text}"}):
            try:
                assert isinstance(interface.decode(name, arguments, TOOLS)[1], dict)
            except ToolError as error:
                assert str(error)


SERVER = '''
from mcp.server import MCPServer
from mcp.server.mcpserver import Image

server = MCPServer("test")

@server.tool()
def double(name: int) -> str:
    """Twice it."""
    return str(2 * name)

@server.tool()
def picture() -> Image:
    return Image(data=b"png", format="png")

server.run()
'''


def test_tools_come_from_a_real_mcp_server(run, tmp_path):
    (tmp_path / "server.py").write_text(SERVER)
    script = [("double", {"name": 21}), ("double", {"name": "x"}), ("picture", {}), ADD]
    found = run(script, {"mcp": {"command": [sys.executable, str(tmp_path / "server.py")]}})
    assert found.results[0] == "42" and found.results[1].startswith("Error") and found.score == 0.01
    assert found.results[2][0]["image_url"]["url"] == "data:image/png;base64,cG5n"


def test_a_users_module_is_found_beside_its_harness(run, tmp_path):
    module = (
        "from k3train.agents import Module\nclass Sign(Module):\n    def system(self, agent): return 'Mine.'"
    )
    (tmp_path / "own.py").write_text(module)
    (tmp_path / "h.yaml").write_bytes("\ufeffmodules:\r\n  - own.py:Sign\r\n  - truncate:\r\n".encode())
    assert run([], *read_harness(str(tmp_path / "h.yaml"))).seen[0][0]["content"] == "Mine."


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("modules: [summarize]", "nor one of .*summarise"),
        ("modules: [{truncate: {tokens: 5}}]", "tokens"),
        ("modules: [{truncate: {characters: 0}}]", "positive"),
        ("modules: [{truncate: 5}]", "a module is a name"),
        ("modules: [functions, dispatcher]", "only one interface"),
        ("modules: [{mcp: {command: python a.py}}]", "list of words"),
        ("version: 2\nmodules: []", "version: 1"),
    ],
)
def test_a_bad_harness_is_refused(tmp_path, text, message):
    (tmp_path / "h.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_harness(str(tmp_path / "h.yaml"))
