"""Which concepts tasks are drawn from, and how one is written and confirmed."""

import collections
import heapq
import random
import re
from collections.abc import Iterator, Sequence
from typing import Any

from k3train.objectives.rl import questions
from k3train.synthesis.client import Client
from k3train.synthesis.graph import Graph
from k3train.synthesis.jobs import Endpoint

Slot = dict[str, Any]
"""A task to write: its `id`, its `concepts`, the `path` to the first, and any `passage` and its `source`."""

REASONS = ("error", "cut off", "malformed", "given away", "unconfirmed")
_EXAMPLE = "Which metal is liquid at room temperature?"
DRAFT = (
    "Write a quiz question and its answer. The question must make sense by itself, and have exactly one "
    "short answer: a number, a word or a phrase. This is the form, on another subject:\n\n"
    f"Question: {_EXAMPLE}\nAnswer: Mercury\n\n"
    'Concept: {path}\n\n{passage}Now write one that tests "{name}"{also}, as "Question:" and "Answer:".'
)
_PASSAGE = "<passage>\n{}\n</passage>\n\n"
_FORM = re.compile(r"(?:.*?\bQ(?:uestion)?\**:\**)?(.+?)\s\**A(?:nswer)?\**:\**\s*([^\n]+)", re.DOTALL)
_LONGEST_ANSWER = 60
_ENDINGS = {"error": "error", "length": "cut off"}
# So that a concept which the policy has mastered is drawn a tenth as often as one that it always fails.
_FLOOR = 1 / 9


def _weights(graph: Graph, coverage: str) -> dict[str, float]:
    rates, seeds = graph.failure_rates(), {name: graph.path(name)[0] for name in graph}
    parents, sizes = {own["parent"] for own in graph.nodes.values()}, collections.Counter(seeds.values())
    names = [x for x in graph if coverage != "leaves" or x not in parents]
    return {x: (_FLOOR + rates[x]) / (sizes[seeds[x]] if coverage == "seeds" else 1) for x in names}


def plan(
    graph: Graph, before: Sequence[Slot], total: int, coverage: str, mixed: float, seed: int
) -> Iterator[Slot]:
    """Each new slot goes to the concept that is furthest below its share. `mixed` of them get a neighbour."""
    weights, counts = _weights(graph, coverage), collections.Counter(x["concepts"][0] for x in before)
    ties = random.Random(seed)
    queue = [((counts[x] + 0.5) / weight, ties.random(), x) for x, weight in weights.items()]
    heapq.heapify(queue)
    for number in range(len(before), total):
        _, tie, name = queue[0]
        counts[name] += 1
        heapq.heapreplace(queue, ((counts[name] + 0.5) / weights[name], tie, name))
        rng, near = random.Random(f"{seed} {number}"), graph.neighbours(name)
        others = [rng.choice(near)] if near and rng.random() < mixed else []
        yield {"id": number, "concepts": [name, *others], "path": graph.path(name)}


def write(client: Client, writer: Endpoint, solver: Endpoint, solutions: int, slot: Slot) -> dict[str, Any]:
    """A task, or one with the `reason` for its rejection. A solver sees only what the policy will."""
    (name, *others), passage = slot["concepts"], slot.get("passage")
    also = "".join(f' together with "{x}"' for x in others) + ", and that the passage answers" * bool(passage)
    shown = _PASSAGE.format(passage) if passage else ""
    asked = DRAFT.format(path=" > ".join(slot["path"]), passage=shown, name=name, also=also)
    draft = client.ask(writer, asked, slot["id"], name=f"draft {slot['id']}")
    about = {key: slot[key] for key in ("id", "concepts", "source") if key in slot} | {"model": draft.model}
    found = _FORM.match(re.sub(rf"Question: {re.escape(_EXAMPLE)}\s*Answer: Mercury", "", draft.text))
    if draft.ending in _ENDINGS:
        return about | {"reason": _ENDINGS[draft.ending], "reply": draft.text}
    question, answer = (x.strip() for x in found.groups()) if found else ("", "")
    if not (
        any(map(str.isalnum, question)) and 0 < len(plain := questions.normal(answer)) <= _LONGEST_ANSWER
    ):
        return about | {"reason": "malformed", "reply": draft.text}
    task = {"prompt": questions.prompt(question, passage), "question": question, "answer": answer} | about
    if len(plain) > 3 and re.search(rf"(?<!\w){re.escape(plain)}(?!\w)", question.casefold()):
        return task | {"reason": "given away"}
    for draw in range(solutions):
        solution = client.ask(solver, task["prompt"], "solution", draw)
        if solution.ending != "stop" or not questions.is_right(solution.text, answer):
            reason = _ENDINGS.get(solution.ending, "unconfirmed")
            return task | {"reason": reason, "solution": solution.text}
    return task
