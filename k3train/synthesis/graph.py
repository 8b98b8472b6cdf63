"""A graph of concepts, whose edges lead to finer ones. It is kept as GraphML."""

import collections
import io
import pathlib
import statistics
import unicodedata
from collections.abc import Iterator
from typing import Any
from xml.etree import ElementTree

from etils import epy

from k3train import storage
from k3train.errors import InputError

with epy.lazy_imports():
    import networkx as nx

VERSION = 1
LONGEST_NAME = 120
# A policy that has not been tried is taken to fail half of the time.
_UNKNOWN = 0.5


def clean(name: str) -> str:
    return " ".join(
        "".join(x if x.isprintable() else " " for x in unicodedata.normalize("NFC", name)).split()
    )


def _key(name: str) -> str:
    return " ".join(name.casefold().replace("-", " ").split())


class Graph:
    """A node's id is its name. Its `state` is `open`, `expanded`, `atomic`, or after bad replies `unclear`.

    It also has `aliases`, a line each; its `depth` and the `parent` that it was found under; and how many of
    its tasks the policy last `tried` and `failed`.
    """

    def __init__(self, path: pathlib.Path) -> None:
        self._path = path
        try:
            self.net: Any = nx.read_graphml(path) if path.exists() else nx.DiGraph(version=VERSION)
        except (nx.NetworkXError, ElementTree.ParseError, ValueError) as error:
            raise InputError(f"{path} is damaged ({error}).") from error
        if (version := self.net.graph.get("version")) != VERSION:
            raise InputError(f"{path} has version {version}; this k3train reads {VERSION}.")
        self.nodes = self.net.nodes
        self._known = {
            _key(x): name for name, own in self.nodes.items() for x in (*own["aliases"].splitlines(), name)
        }

    def save(self) -> None:
        nx.write_graphml(self.net, file := io.BytesIO(), named_key_ids=True)
        storage.write_atomically(storage.as_path(self._path), file.getvalue())

    def find(self, name: str) -> str | None:
        """The node that has this name or alias, whatever its case."""
        return self._known.get(_key(name))

    def add(self, name: str, parent: str | None) -> None:
        depth = self.nodes[parent]["depth"] + 1 if parent else 0
        self.net.add_node(name, state="open", aliases="", depth=depth, parent=parent or "", tried=0, failed=0)
        self._known[_key(name)] = name

    def add_alias(self, name: str, alias: str) -> None:
        self.nodes[name]["aliases"] = f"{self.nodes[name]['aliases']}\n{alias}".strip()
        self._known[_key(alias)] = name

    def link(self, parent: str | None, child: str) -> None:
        if parent and parent != child:
            self.net.add_edge(parent, child)

    def path(self, name: str) -> list[str]:
        """From a seed down to it."""
        found = [name]
        while parent := self.nodes[found[0]]["parent"]:
            found.insert(0, parent)
        return found

    def neighbours(self, name: str) -> list[str]:
        """Its parents, children and siblings."""
        parents = list(self.net.predecessors(name))
        found = {*parents, *self.net[name], *(x for parent in parents for x in self.net[parent])}
        return sorted(found - {name})

    def failure_rates(self) -> dict[str, float]:
        """Over a concept's own tasks and those below it, with its parents' rate as one more trial."""
        tried, failed, rates = collections.Counter[str](), collections.Counter[str](), dict[str, float]()
        for name, own in self.nodes.items():
            for each in self.path(name):
                tried[each] += own["tried"]
                failed[each] += own["failed"]
        for name in self.nodes:  # Parents were added before their children.
            above = [rates[x] for x in self.net.predecessors(name) if x in rates] or [_UNKNOWN]
            rates[name] = (failed[name] + statistics.fmean(above)) / (tried[name] + 1)
        return rates

    def __iter__(self) -> Iterator[str]:
        return iter(self.nodes)

    def __len__(self) -> int:
        return len(self.nodes)
