"""Grows a graph: a model splits concepts into finer ones, and a judge says which of those it already has."""

import re
from collections.abc import Callable, Sequence

import numpy as np

from k3train.synthesis.client import Client
from k3train.synthesis.graph import LONGEST_NAME, Graph, clean
from k3train.synthesis.jobs import Endpoint
from k3train.synthesis.sending import NoReply

Embed = Callable[[Sequence[str]], np.ndarray]
Proposal = tuple[str | None, str]
"""A parent, or None for a seed; and a name."""

EXPAND = (
    'Concept: {path}\n\nList at most {most} narrower concepts that together make up "{name}", one a line, '
    'each starting with "- ". Give only names, which make sense by themselves. If it is a single fact or '
    "skill that cannot usefully be split, reply ATOMIC."
)
SAME = (
    "First: {}\nSecond: {}\n\nAre these two names for the very same concept? If one is narrower than the "
    "other, or they are only related, they are not. Reply with YES or NO."
)
# Fixed, so that a run that was stopped asks the same questions again, and finds their answers in the journal.
_WAVE = 64
CANDIDATES = 3
_TRIES = 3
BULLET = r"(?:[-*•]|\d+[.)])[ \t]+"
_ITEM = re.compile(rf"^([ \t]*){BULLET}(.+)$", re.MULTILINE)


def listed(text: str) -> list[str]:
    """The names at a list's top level, without any bold type or explanation."""
    items = _ITEM.findall(text.replace("**", ""))
    top = min((len(indent) for indent, _ in items), default=0)
    names = (clean(re.split(r":(?: |$)| [-–—] ", x)[0]).rstrip(".") for at, x in items if len(at) <= top + 1)
    return [x for x in dict.fromkeys(names) if any(map(str.isalnum, x)) and len(x) <= LONGEST_NAME]


class Growth:
    def __init__(
        self, graph: Graph, client: Client, writer: Endpoint, judge: Endpoint, embed: Embed, similarity: float
    ) -> None:
        self._graph, self._client, self._writer, self._judge = graph, client, writer, judge
        self._embed, self._similarity = embed, similarity
        self._vectors: dict[str, np.ndarray] = {}

    def _split(self, name: str, most: int) -> list[str] | None:
        """None if no reply can be read."""
        prompt = EXPAND.format(path=" > ".join(self._graph.path(name)), name=name, most=most)
        for draw in range(_TRIES):
            text, ending, *_ = self._client.ask(self._writer, prompt, draw)
            names = listed(text.rpartition("\n")[0] if ending == "length" else text * (ending != "error"))
            if names := [x for x in names if x.upper() != "ATOMIC"]:
                return names[:most]
            if ending != "error" and re.search(r"\bATOMIC\b", text):
                return []
        return None

    def _candidates(self, new: list[str]) -> dict[str, list[str]]:
        """For each, the nearest among the graph's names and the new ones before it."""
        if not new:
            return {}
        names = [*self._graph, *new]
        if missing := [x for x in names if x not in self._vectors]:
            self._vectors |= dict(zip(missing, self._embed(missing), strict=True))
        x_ND, found = np.array([self._vectors[x] for x in names]), {}
        for at, name in enumerate(new, len(self._graph)):
            near = x_ND[:at] @ x_ND[at]
            nearest = np.argsort(-near, kind="stable")[:CANDIDATES]
            found[name] = [names[x] for x in nearest if near[x] >= self._similarity]
        return found

    def _is_same(self, pair: tuple[str, str]) -> bool:
        reply = self._client.ask(self._judge, SAME.format(*pair), is_verdict=True)
        if not (found := re.match(r"\W*(yes|no)\b", reply.text, re.IGNORECASE)) and reply.ending != "stop":
            raise NoReply(reply.text if reply.ending == "error" else f"{self._judge.model}: it was cut off")
        return bool(found and found[1].lower() == "yes")

    def _merge(self, proposals: Sequence[Proposal], most: float) -> set[str | None]:
        """Returns the parents of those that there was no room for, or no verdict on."""
        graph, waiting = self._graph, set()
        near = self._candidates(list(dict.fromkeys(x for _, x in proposals if not graph.find(x))))
        same = dict(self._client.each(self._is_same, [(x, other) for x in near for other in near[x]]))
        for parent, name in proposals:
            equal = (graph.find(other) for other in near.get(name, ()) if same.get((name, other)))
            if not graph.find(name) and (known := next(filter(None, equal), None)):
                graph.add_alias(known, name)
            is_new = all((name, other) in same for other in near.get(name, ())) and not graph.find(name)
            if is_new and len(graph) < most:
                graph.add(name, parent)
            if node := graph.find(name):
                graph.link(parent, node)
            else:
                waiting.add(parent)
        return waiting

    def plant(self, seeds: Sequence[str]) -> None:
        self._merge([(None, x) for x in seeds], float("inf"))
        self._client.refuse_unfinished()
        self._graph.save()

    def grow(self, most: int, depth: int, branches: int, show: Callable[[float], None]) -> None:
        """Where the policy fails most comes first, and then what is nearest to the seeds."""
        graph, tried = self._graph, set[str]()
        while len(graph) < most:
            rates = graph.failure_rates()
            left = [
                x for x, own in graph.nodes.items() if own["state"] in ("open", "unclear") and x not in tried
            ]
            left = [x for x in left if graph.nodes[x]["depth"] < depth]
            left.sort(key=lambda x: (-round(rates[x], 6), graph.nodes[x]["depth"]))
            if not (wave := left[: min(_WAVE, -(-(most - len(graph)) // branches))]):
                self._client.refuse_unfinished(
                    f" To go on with the graph as it is, give --concepts {len(graph)}."
                )
                return
            tried.update(wave)
            found = dict(self._client.each(lambda x: self._split(x, branches), wave))
            waiting = self._merge([(x, name) for x in wave for name in found.get(x) or ()], most)
            for name in found.keys() - waiting:
                state = "expanded" if graph.net[name] else "atomic"
                graph.nodes[name]["state"] = "unclear" if found[name] is None else state
            graph.save()
            show(len(graph) / most)
