"""`synthesize` against an endpoint that knows a taxonomy, with synonyms and a cycle."""

import collections
import json
import pathlib
import re
import zlib
from xml.etree import ElementTree

import networkx as nx
import numpy as np
import pytest

from k3train.cli.main import main
from k3train.config.files import load_config
from k3train.objectives.rl import questions
from k3train.synthesis import growth, models
from tests.synthesis.endpoint import completion, part, records, serving
from tests.trainer import runs

pytest_plugins = ["tests.trainer.fixtures"]

TAXONOMY = {
    "Algebra": ["Linear algebra", "Group theory", "Polynomials"],
    "Geometry": ["Vector spaces", "Symmetry groups", "Triangles & <angles>"],
    "Linear algebra": ["Matrices", "Linear spaces"],
    "Group theory": ["Groups of symmetries", "Matrix groups", "Theory of groups"],
    "Matrix groups": ["linear algebra"],
    "Matrices": ["Determinants", "Matrix Groups"],
}
SYNONYMS = {"linear spaces": "vector spaces", "groups of symmetries": "symmetry groups"}
SYNONYMS |= {"theory of groups": "group theory"}
OUT = pathlib.Path("out")
COMMAND = ["synthesize", "--seeds", "seeds.txt", "--out", "out", "--similarity", 0.3]


def meaning(name):
    return SYNONYMS.get(name.lower(), name.lower())


def scholar(body):
    """One draft in eight has a wrong answer, and one in eight no form."""
    prompt = body["prompt"]
    if "narrower concepts" in prompt:
        own = TAXONOMY.get(re.search('make up "(.*?)"', prompt)[1])
        return (
            "They are:\n" + "\n".join(f"{n}. **{x}**: a part" for n, x in enumerate(own, 1))
            if own
            else "ATOMIC"
        )
    if found := re.match("First: (.*)\nSecond: (.*)", prompt):
        return "YES" if meaning(found[1]) == meaning(found[2]) else "NO"
    if found := re.search('tests "(.*?)"', prompt):
        a, b = body["seed"] // 8 % 997, body["seed"] % 8
        return (
            f"**Question:** In {found[1]}, what is {a}+{b}?\n**Answer:** {a + b + (b == 0)}"
            if b != 1
            else "Hm."
        )
    return f"Adding them up.\nAnswer: {sum(map(int, re.search('([0-9]+)[+]([0-9])', prompt).groups()))}."


def by_words(texts):
    x_ND = np.zeros((len(texts), 512))
    for row, text in zip(x_ND, texts, strict=True):
        row[[zlib.crc32(x[:5].encode()) % 512 for x in re.findall(r"\w+", text.lower())]] = 1
    return x_ND / np.linalg.norm(x_ND, axis=1, keepdims=True)


@pytest.fixture
def server(run, monkeypatch, request):
    if not request.node.get_closest_marker("long"):
        monkeypatch.setattr(models, "Embedder", lambda name: by_words)
    pathlib.Path("seeds.txt").write_bytes("# Ours\r\nAlgebra \r\n\r\nGeometry\r\nalgebra".encode("utf-16"))
    with serving(scholar) as server:
        yield server


def assert_is_the_taxonomy():
    graph = nx.read_graphml(OUT / "graph.graphml")
    edges = {(meaning(a), meaning(b)) for a, own in TAXONOMY.items() for b in own if meaning(a) != meaning(b)}
    assert sorted((meaning(a), meaning(b)) for a, b in graph.edges) == sorted(edges)
    assert sorted(map(meaning, graph)) == sorted({x for edge in edges for x in edge}) and nx.find_cycle(graph)
    assert {x: own["state"] for x, own in graph.nodes.items()} == {
        x: "expanded" if x in TAXONOMY else "atomic" for x in graph
    }
    assert graph.nodes["Vector spaces"]["aliases"] == "Linear spaces"


def test_the_graph_equals_the_taxonomy_and_only_confirmed_tasks_are_kept(run, server):
    found = run(*COMMAND, *server.flags, "--tasks", 110)
    assert_is_the_taxonomy()
    kept, rejected = records(OUT / "tasks"), records(OUT / "rejected")
    assert (found["concepts"], found["tasks"], set(found["removed"])) == (
        11,
        len(kept),
        {"malformed", "unconfirmed"},
    )
    assert all(x["answer"] == str(eval(re.search(r"\d+\+\d", x["prompt"])[0])) for x in kept)
    assert set(collections.Counter(x["concepts"][0] for x in kept + rejected).values()) == {10}
    graph = nx.read_graphml(OUT / "graph.graphml").to_undirected()
    mixed = [x["concepts"] for x in kept if len(x["concepts"]) == 2]
    assert 15 < len(mixed) < 40 and all(nx.shortest_path_length(graph, *x) in (1, 2) for x in mixed)
    assert "Triangles & <angles> (" in "".join(ElementTree.parse(OUT / "graph.svg").getroot().itertext())
    sent = len(server.requests)
    assert run(*COMMAND, *server.flags, "--tasks", 110) == found and len(server.requests) == sent


@pytest.mark.long
def test_so_it_does_with_the_real_embedder(run, server):
    run(*COMMAND[:-2], *server.flags, "--tasks", 0)
    assert_is_the_taxonomy()


def test_a_later_run_grows_the_same_graph_and_pays_for_nothing_twice(run, server):
    assert run(*COMMAND, *server.flags, "--concepts", 4, "--tasks", 8)["concepts"] == 4
    before, how = records(OUT / "tasks"), [*COMMAND, *server.flags, "--tasks", 30, "--max-tokens", 2048]
    for budget in (3500, 5000, 7000):
        found = run(*how, "--budget", budget)
        assert not found["complete"] and found["tokens"] == 100 * len(server.requests) <= budget
    assert run(*how)["complete"] and records(OUT / "tasks")[: len(before)] == before
    assert_is_the_taxonomy()
    assert len({json.dumps(x) for x in server.requests}) == len(server.requests)


@pytest.mark.parametrize("weak", ["Algebra", "Geometry"])
def test_it_grows_most_where_the_policy_fails(run, server, weak):
    run(*COMMAND, *server.flags, "--concepts", 2, "--tasks", 20)
    with serving(lambda body: "No idea." if weak in body["prompt"] else scholar(body)) as policy:
        how = ["--policy-endpoint", policy.url, "--policy-model", "p", "--concepts", 5, "--tasks", 80]
        run(*COMMAND, *server.flags, *how)
    assert set(nx.read_graphml(OUT / "graph.graphml")) == {"Algebra", "Geometry", *TAXONOMY[weak]}
    new = [x["path"][0] for x in questions.read_lines(OUT / "plan.jsonl")][20:]
    assert new.count(weak) >= 55
    held_out = {x["prompt"] for x in questions.problems("test", "out")}
    assert len(policy.requests) == 8 and held_out.isdisjoint(x["prompt"] for x in policy.requests)


@pytest.mark.parametrize("coverage", ["leaves", "seeds"])
def test_coverage_and_shards(run, server, coverage):
    for shard in ("1/2", "0/2"):
        run(*COMMAND, *server.flags, "--tasks", 56, "--coverage", coverage, "--shard", shard)
    assert sorted(x["id"] for x in records(OUT / "tasks") + records(OUT / "rejected")) == list(range(56))
    paths = [x["path"] for x in questions.read_lines(OUT / "plan.jsonl")]
    if coverage == "seeds":
        assert sum(x[0] == "Algebra" for x in paths) == 28
    else:
        assert {x[-1] for x in paths}.isdisjoint(name for x in paths for name in x[:-1])
    assert len({json.dumps(x) for x in server.requests}) == len(server.requests)


def test_tasks_are_written_from_the_nearest_passage_of_the_training_split(run, server):
    pathlib.Path("docs").mkdir()
    for name, texts in {"train": ["On algebra.", "On geometry."], "test": ["Algebra"]}.items():
        pathlib.Path(f"docs/{name}.jsonl").write_text("\n".join(json.dumps({"text": x}) for x in texts))
    run(*COMMAND, *server.flags, "--concepts", 2, "--tasks", 8, "--documents", "docs")
    assert {part(x, "passage") for x in server.requests} == {None, "On algebra.", "On geometry."}
    kept = records(OUT / "tasks")
    assert kept and all(x["prompt"].startswith(f"On {x['concepts'][0].lower()}.") for x in kept)
    assert {x["source"] for x in kept} == {"docs/train.jsonl, line 1", "docs/train.jsonl, line 2"}


def test_replies_that_cannot_be_read_end_a_branch_and_make_no_concept(run, server):
    server.answer = lambda x: (
        completion("- Whole\n- Cut o", "length") if '"Algebra"' in x["prompt"] else "Well."
    )
    assert run(*COMMAND, *server.flags, "--tasks", 2)["tasks"] == 0
    states = dict(nx.read_graphml(OUT / "graph.graphml").nodes(data="state"))
    assert states == {"Algebra": "expanded", "Geometry": "unclear", "Whole": "unclear"}
    assert "has no tasks yet" in run("rollout", "--environment", "out", *server.flags, code=2)
    pathlib.Path("seeds.json").write_text('["a"]')
    assert "one concept a line" in run(*COMMAND, *server.flags, "--seeds", "seeds.json", code=2)


@pytest.mark.parametrize("fault", [(400, "{}"), completion("<think>Hm", "length"), (500, "{}")], ids=str)
@pytest.mark.parametrize("where", ["narrower concepts", "very same concept", "Answer"])
def test_a_bad_first_run_spoils_nothing(run, server, fault, where):
    server.answer = lambda body: fault if where in body["prompt"] else scholar(body)
    main([*map(str, COMMAND), *server.flags, "--judge-model", "j", "--tasks", "22", "--retries", "0"])
    server.answer = scholar
    found = run(*COMMAND, *server.flags, "--judge-model", "j", "--tasks", 22, "--max-tokens", 8000)
    assert_is_the_taxonomy()
    assert found["covered"] >= 9 and set(found["removed"]) <= {"malformed", "unconfirmed"}


def test_another_judge_confirms_the_same_drafts_again(run, server):
    before, sent = run(*COMMAND, *server.flags, "--tasks", 11), len(server.requests)
    server.answer = lambda body: "Answer: none"
    assert before["tasks"] > 0 == run(*COMMAND, *server.flags, "--tasks", 11, "--judge-model", "j")["tasks"]
    assert {x["model"] for x in server.requests[sent:]} == {"j"}


def test_only_the_top_of_a_list_is_read():
    assert growth.listed("- Matrices:\n  - Rank\n- **Norms** - lengths\nThat is all.") == [
        "Matrices",
        "Norms",
    ]


@pytest.mark.usefixtures("quick")
def test_rollout_and_rl_run_on_its_tasks(run, server, corpus, unbroken, tmp_path):
    run(*COMMAND, *server.flags, "--tasks", 110)
    found = run("rollout", "--environment", "out", *server.flags)
    assert found["reward"] == 1 and 3 < found["responses"] < 20
    base = runs.toy(corpus, train={"steps": 1, "seq_len": 192})
    keys = {"objective": "rl", "data.path": "None", "rl.environment": "out", "rl.group_size": "2"}
    assert runs.train(load_config(base, keys), tmp_path / "rl", init_from=unbroken)["step"] == 1


@pytest.mark.parametrize(
    ("reply", "answer", "is_right"),
    [
        ("So:\n**Answer:** $\\boxed{1,000}$.", "1000", True),
        ("The answer is 1/2", "0.50", True),
        ("So the answer is 4. Answer: 4\nI hope this answer is helpful.", "4", True),
        ("Let me find the answer:\n**Final Answer:**\n\n\\(4\\)", "4", True),
        ("It is $\\boxed{\\text{Paris}}$.", "Paris", True),
        ("Answer: $\\frac{1}{2}$", "0.5", True),
        ("the Nile", "Nile.", True),
        ("Answer: 4\nAnswer: 5", "4", False),
        ("Answer: 4 or 5", "4", False),
        ("Answer: -4", "4", False),
        ("Answer: a + b", "+ b", False),
        ("", "0", False),
    ],
)
def test_an_answer_is_compared_whole(reply, answer, is_right):
    assert questions.is_right(reply, answer) == is_right
