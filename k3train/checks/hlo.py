"""Reads the text of a compiled program, whose instructions stand in the order of its schedule."""

import math
import re
from typing import NamedTuple

import numpy as np

_HEADER = re.compile(r"(ENTRY )?%([\w.-]+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%([\w.-]+) = (.*?) ([a-z][\w-]*)\((.*?)\)(?:, (.*))?$")
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\](\{[^}]*S\(5\)\})?")

# By XLA's name, JAX's.
COLLECTIVES = {
    "all-gather": "all_gather",
    "all-reduce": "psum",
    "all-to-all": "all_to_all",
    "collective-permute": "ppermute",
    "ragged-all-to-all": "ragged_all_to_all",
    "reduce-scatter": "reduce_scatter",
}


class Shape(NamedTuple):
    dtype: str
    sides: tuple[int, ...]
    bytes: float
    on_host: bool


class Instruction(NamedTuple):
    name: str
    results: tuple[Shape, ...]
    opcode: str
    operands: tuple[str, ...]
    attributes: str

    @property
    def bytes(self) -> float:
        return sum(shape.bytes for shape in self.results)

    def find(self, pattern: str) -> str | None:
        """The first group of `pattern` in its attributes."""
        return match[1] if (match := re.search(pattern, self.attributes)) else None

    def numbers(self, name: str) -> list[int]:
        return [int(x) for x in re.findall(r"\d+", self.find(name + r"=\{([\d,]*)\}") or "")]

    def groups(self) -> np.ndarray:
        """The devices of a permutation's pairs, or of the first of another collective's groups."""
        pairs = re.findall(r"\{(\d+),(\d+)\}", self.find(r"source_target_pairs=\{(.*?\})\}") or "")
        return np.array(pairs, int) if pairs else self._first_group()[None]

    def _first_group(self) -> np.ndarray:
        """XLA has three ways to write them."""
        if listed := self.find(r"replica_groups=\{\{([\d,]+)\}"):
            return np.array(listed.split(","), int)
        if named := re.search(r"replica_groups=mesh\[(.*?)\](.*?) \{(.*?)\}", self.attributes):
            sizes = {name: int(size) for name, size in re.findall(r"'(\w+)'=(\d+)", named[1])}
            ids, group = _iota(named[2], math.prod(sizes.values())), np.zeros(1, int)
            for name, before, size in re.findall(r"'(\w+)'(?::\((\d+)\)(\d+))?", named[3]):
                stride = math.prod(list(sizes.values())[list(sizes).index(name) :])
                count = int(size or sizes[name])
                group = (group[:, None] + np.arange(count) * (stride // int(before or 1) // count)).ravel()
            return ids[group]
        if counted := re.search(r"replica_groups=\[(\d+),(\d+)\]<=(\S+)", self.attributes):
            return _iota(counted[3], int(counted[1]) * int(counted[2]))[: int(counted[2])]
        raise ValueError(f"{self.name}: cannot read its replica groups")


def _iota(text: str, count: int) -> np.ndarray:
    """Device ids from a form such as `[4,8]T(1,0)`."""
    if not (found := re.search(r"\[([\d,]+)\]T\(([\d,]+)\)", text)):
        return np.arange(count)
    sides, order = ([int(x) for x in part.split(",")] for part in found.groups())
    return np.arange(count).reshape(sides).transpose(order).ravel()


def _shapes(text: str) -> tuple[Shape, ...]:
    found = []
    for dtype, bits, sizes, on_host in _ARRAY.findall(text):
        sides = tuple(int(size) for size in sizes.split(",") if size)
        found.append(Shape(dtype, sides, math.prod(sides) * int(bits or 8) / 8, bool(on_host)))
    return tuple(found)


Computation = dict[str, Instruction]
"""By name, in order. The last of a fusion's is its result."""


def parse(text: str) -> tuple[dict[str, Computation], str]:
    """The computations of `compiled.as_text()` by name, and the name of the outermost."""
    computations: dict[str, Computation] = {}
    entry, current = "", Computation()
    for line in text.splitlines():
        if line.startswith(" ") and (found := _INSTRUCTION.match(line)):
            name, results, opcode, operands, attributes = found.groups("")
            names = tuple(re.findall(r"%([\w.#-]+)", operands))
            for part in (part for part in names if "#" in part):  # An element of a tuple, as of jax 0.11.
                whole, index = part.split("#")[:2]
                own = current[whole].results[int(index) :][:1]
                current[part] = Instruction(part, own, "get-tuple-element", (whole,), "")
            current[name] = Instruction(name, _shapes(results), opcode, names, attributes)
        elif header := _HEADER.match(line):
            current = computations[header[2]] = {}
            entry = header[2] if header[1] else entry
    return computations, entry


def collectives(text: str) -> list[Instruction]:
    """Each one that the program holds, once, however often it runs."""
    found = (each for body in parse(text)[0].values() for each in body.values())
    started = (each._replace(opcode=each.opcode.removesuffix("-start")) for each in found)
    return [each for each in started if each.opcode in COLLECTIVES]
