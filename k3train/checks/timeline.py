"""Times a step that was compiled for GPUs, by following its schedule at a table of rates.

A kernel takes the longer of its arithmetic and its memory traffic. Collectives share one stream, and copies
to and from the host another. A transfer is hidden only by what the schedule puts between its start and its
end, and a loop that communicates first waits for the transfers that are under way.
"""

import dataclasses
import functools
import math
import re

from k3train.checks.hlo import COLLECTIVES, Computation, Instruction, parse
from k3train.core.amounts import Amounts
from k3train.core.hardware import Rates
from k3train.parallel.links import sent_within

# The least that a kernel and a collective take. They are our choice.
_KERNEL_SECONDS, _COLLECTIVE_SECONDS = 2e-6, 2e-5
_FREE = {"add-dependency", "after-all", "bitcast", "constant", "get-tuple-element", "opt-barrier"}
_FREE |= {"parameter", "partition-id", "replica-id", "tuple"}
_DECLARED = r'flops="(\w+:\d+)"'
_CASTS = {"bitcast", "convert"}
_SLICES, _UPDATES = {"slice", "dynamic-slice", "gather"}, {"dynamic-update-slice", "scatter"}


@dataclasses.dataclass
class Timing:
    seconds: Amounts = dataclasses.field(default_factory=Amounts)
    """By the rate that decides them. Those of a link are the ones that nothing hides."""
    amounts: Amounts = dataclasses.field(default_factory=Amounts)
    """FLOPs or bytes, by rate. `memory` is of the kernels that it bounds, and `all_memory` of all.

    `wide_operands` are the FLOPs of matmuls that have a float32 operand, outside our own kernels.
    """

    def add(self, other: "Timing", times: float = 1) -> None:
        self.seconds.add(other.seconds * times)
        self.amounts.add(other.amounts * times)


def _source(body: Computation, name: str) -> Instruction:
    """What stands behind any casts."""
    each = body[name]
    return _source(body, each.operands[0]) if each.opcode in _CASTS else each


def _written(body: Computation, each: Instruction) -> float:
    """An update is made in place, and a scatter also reads what it adds to."""
    if each.opcode in ("tuple", "bitcast"):
        return sum(_written(body, body[name]) for name in each.operands)
    if each.opcode not in _UPDATES:
        return each.bytes
    return 2 * body[each.operands[2]].bytes if each.opcode == "scatter" else body[each.operands[1]].bytes


def _fusion_bytes(body: Computation) -> float:
    """An input is read once, or only those parts of it that are sliced out."""
    read, root = Amounts(), next(reversed(body.values()))
    for each in (each for each in body.values() if each.opcode not in _CASTS or each is root):
        for at, name in enumerate(each.operands):
            source = _source(body, name)
            if source.opcode == "parameter" and not (at == 0 and each.opcode in _UPDATES):
                sliced = at == 0 and each.opcode in _SLICES
                read[source.name] += source.bytes * (each.bytes / (body[name].bytes or 1) if sliced else 1)
    return sum(min(amount, body[name].bytes) for name, amount in read.items()) + _written(body, root)


def _matmul(body: Computation, each: Instruction) -> dict[str, float]:
    """Of a `dot`, or of a call to cuBLAS."""
    left, right = (body[name].results[0] for name in each.operands[:2])
    axes = each.find(r"lhs_contracting_dim\w*(?:=\{|\":\[)([\d,\"]*)") or ""
    depth = math.prod(left.sides[int(axis)] for axis in re.findall(r"\d+", axes))
    kind = "matmul" if "f32" not in (left.dtype, right.dtype) else "tf32"
    kind = "float32" if kind == "tf32" and "highest" in each.attributes.lower() else kind
    return {kind: 2 * depth * math.prod(each.results[0].sides)}


def _flops(body: Computation, each: Instruction) -> dict[str, float]:
    """By rate. A kernel of ours declares its own."""
    if each.opcode == "dot" or "__cublas" in each.attributes[:80]:
        return _matmul(body, each)
    noted = each.opcode == "custom-call" and each.find(_DECLARED)
    return {noted.split(":")[0]: int(noted.split(":")[1])} if noted else {}


class _Timeline:
    def __init__(self, text: str, rates: Rates, domain: int) -> None:
        self._rates, self._domain = rates, domain
        self._computations, self.entry = parse(text)
        self.time = functools.cache(self._time)

    def _called(self, each: Instruction) -> Computation:
        return self._computations[each.find(r"calls=%([\w.-]+)") or ""]

    def kernel(self, body: Computation, each: Instruction) -> Timing:
        flops = Amounts(_flops(body, each))
        if each.opcode == "fusion":
            inner = self._called(each)
            moved = _fusion_bytes(inner)
            for part in inner.values():
                flops.add(_flops(inner, part))
        elif each.opcode in _SLICES | _UPDATES:
            moved = 2 * _written(body, each)
        elif "AllocateBuffer" in each.attributes[:80]:
            moved = 0
        else:
            moved = each.bytes + sum(body[name].bytes for name in each.operands)
        if len(each.results) == 2 and each.results[1].dtype == "s8" and "matmul" in flops:
            moved -= each.results[1].bytes  # cuBLAS's scratch space, of which most matmuls use none.
        seconds, amounts = flops.at(self._rates), flops + {"all_memory": moved}
        if not each.find(_DECLARED):
            amounts["wide_operands"] = flops["tf32"] + flops["float32"]
        if seconds.total() < (least := max(moved / self._rates["memory"], _KERNEL_SECONDS)):
            seconds, amounts["memory"] = Amounts(memory=least), moved
        return Timing(seconds, amounts)

    def transfer(self, body: Computation, each: Instruction) -> dict[str, float]:
        """The bytes by link of a collective or of a copy to or from the host; else nothing."""
        opcode, given = each.opcode.removesuffix("-start"), [body[name] for name in each.operands]
        if opcode == "async":
            inner = self._called(each)
            return self.transfer(inner, next(reversed(inner.values())))
        if opcode in COLLECTIVES:
            size = sum(x.bytes for x in (given[:1] if opcode == "ragged-all-to-all" else given))
            return sent_within(each.groups(), self._domain, COLLECTIVES[opcode], size)
        shapes = [shape for x in (each, *given) for shape in x.results if shape.sides]
        if opcode in {"fusion", "copy", *_SLICES, *_UPDATES} and any(shape.on_host for shape in shapes):
            return {"host": max(shape.bytes for shape in shapes if not shape.on_host)}
        return {}

    def _loop(self, each: Instruction) -> Timing:
        timing = Timing()
        if each.opcode == "while":
            trips = each.find(r'"known_trip_count":\{"n":"(\d+)"') or each.find(r"trips:([\d.e-]+)/while\"")
            timing.add(self.time(each.find(r"body=%([\w.-]+)")), float(trips or 1))
            return timing
        names = re.findall(r"%([\w.-]+)", each.find(r"(?:to_apply|computations?)=(\{.*?\}|\S+)") or "")
        return max(map(self.time, names), key=lambda branch: branch.seconds.total())

    def _time(self, name: str) -> Timing:
        body, timing = self._computations[name], Timing()
        # When each stream is free, and the link that it waits on until then.
        free = {"collectives": (0.0, "far"), "host": (0.0, "host")}
        ends: dict[str, tuple[float, str]] = {}

        def wait(until: float, link: str) -> None:
            timing.seconds[link] += max(until - timing.seconds.total(), 0)

        for each in (each for each in body.values() if each.opcode not in _FREE):
            if each.opcode.endswith("-done"):
                wait(*ends.pop(each.operands[0], (0, "far")))
            elif each.opcode in ("while", "call", "conditional"):
                inner = self._loop(each)
                if inner.amounts["near"] or inner.amounts["far"]:
                    wait(*free["collectives"])
                timing.add(inner)
            elif sent := self.transfer(body, each):
                timing.amounts.add(sent)
                took, link = max((amount / self._rates[link], link) for link, amount in sent.items())
                stream = "host" if link == "host" else "collectives"
                end = max(timing.seconds.total(), free[stream][0]) + took + _COLLECTIVE_SECONDS
                ends[each.name] = free[stream] = end, link
                if not each.opcode.endswith("-start") or '"is_sync":true' in each.attributes:
                    wait(end, link)
            else:
                timing.add(self.kernel(body, each._replace(opcode=each.opcode.removesuffix("-start"))))
        return timing


def time_step(text: str, rates: Rates, domain: int) -> Timing:
    """For one device, of which `domain` in a row share fast links."""
    timeline = _Timeline(text, rates, domain)
    return timeline.time(timeline.entry)
