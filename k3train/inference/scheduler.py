"""Which requests get rows and pages, what each pass reads, and where checkpoints are taken."""

import collections
import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from k3train.inference.pool import Block, Copy, Hit, Pool
from k3train.inference.prefix import Key, Prefixes
from k3train.inference.request import Request
from k3train.inference.sizes import Budget, EngineConfig, Layout
from k3train.ops.pages import NOWHERE


class Plan(NamedTuple):
    """A pass of prefill. The pool's copies come before it, and its `saves` after."""

    chunks: dict[Request, range]
    saves: list[Copy]


class Lane:
    """One class of requests. They wait for a row, and with a row for pages, in the order of their coming."""

    def __init__(self, budget: Budget, pages: int, devices: int) -> None:
        self.budget, self.pages_left, self.prefill_left = budget, [pages] * devices, budget.prefill
        self.waiting: dict[Request, None] = {}
        self.seated: dict[Request, None] = {}
        # The prefixes of those that have no pages yet, and those that running ones will take checkpoints of.
        self.wanted, self.planned = collections.Counter[Key](), collections.Counter[Key]()


@dataclasses.dataclass
class _State:
    lane: Lane
    prefixes: Prefixes | None
    """None if it has no use for the cache."""
    marks: dict[int, Key] = dataclasses.field(default_factory=dict)
    """Its hash boundaries and the end of its prompt; once it has pages, only its coming checkpoints."""
    pages: list[Block] = dataclasses.field(default_factory=list)
    has_run: bool = False


def _discount(counts: collections.Counter[Key], keys: Iterable[Key]) -> None:
    for key in keys:
        counts[key] -= 1
        if not counts[key]:
            del counts[key]


class Scheduler:
    """Row `r` lives on device `r % devices`, so that the first few rows spread over all of them.

    After each call the caller starts `pool.copies` and any pass, and calls `pool.land`.
    """

    def __init__(self, cfg: EngineConfig, layout: Layout, counts: collections.Counter[str]) -> None:
        self.cfg, self.layout, self.pool, self.counts = cfg, layout, Pool(layout), counts
        self.lanes = [Lane(*own, layout.devices) for own in zip(cfg.budgets, layout.shares, strict=True)]
        self.states: dict[Request, _State] = {}
        self.rows: list[Request | None] = [None] * cfg.rows
        self.table = np.full((cfg.rows + 1, layout.row_pages), NOWHERE, np.int32)
        """Each row's pages. The last is for the places of a batch that no request has."""

    def add(self, request: Request) -> None:
        lane, prefixes = self.lanes[self.cfg.class_of(len(request.tokens))], None
        if self.cfg.caches and not request.params.scores_prompt:
            prefixes = Prefixes(request, self.layout.block, bool(self.cfg.draft_tokens))
        self.states[request], lane.waiting[request] = _State(lane, prefixes), None
        self._mark(request)

    def _mark(self, request: Request) -> None:
        """The pool holds no logits, so a prompt's last token is always computed."""
        state, block, most = self.states[request], self.layout.block, len(request.tokens) - 1
        if state.prefixes and most:
            state.marks = {end: state.prefixes.key(end) for end in (*range(block, most, block), most)}
            state.lane.wanted.update(state.marks.values())

    def _device(self, request: Request) -> int:
        return request.row % self.layout.devices

    def _seat(self, lane: Lane) -> None:
        """Each takes the first free row of a device that has the fewest of its class."""
        while lane.waiting and len(lane.seated) < lane.budget.rows:
            del lane.waiting[request := next(iter(lane.waiting))]
            seated, devices = collections.Counter(map(self._device, lane.seated)), self.layout.devices
            free = (row for row, taken in enumerate(self.rows) if not taken)
            request.row = min(free, key=lambda row: seated[row % devices])
            lane.seated[request], self.rows[request.row] = None, request

    def _give(self, request: Request, pages: list[Block]) -> None:
        state = self.states[request]
        for block in pages:
            self.table[request.row, len(state.pages)] = block.place.pages[0]
            state.pages.append(block)
        state.lane.pages_left[self._device(request)] -= len(pages)

    def _checkpoints(self, request: Request, hit: Hit) -> dict[int, Key]:
        """At a prompt's last hash boundary, and where it parts from a cached prompt or from a waiting one."""
        state = self.states[request]
        ends, block, marks = list(state.marks), self.layout.block, state.marks
        others = [state.lane.wanted[key] for key in marks.values()]
        found = {end for end, here, on in zip(ends, others, [*others[1:], 0], strict=False) if here > on}
        found |= (
            {end - end % block for end in (ends[-1], min(request.recurring, ends[-1]))} if ends else set()
        )
        if hit.shared >= hit.length + block:
            found.add(hit.shared)
        return {end: marks[end] for end in sorted(found) if end > hit.length}

    def _pages_for(self, request: Request, more: int = 0) -> int:
        return -(-min(len(request.tokens) + more, self.cfg.capacity) // self.layout.page)

    def _admit(self, request: Request) -> bool:
        """Gives it the pages for its prompt, unless another is about to compute some of that."""
        state, device = self.states[request], self._device(request)
        if any(key in state.lane.planned for key in state.marks.values()):
            return False
        hit = self.pool.match(state.prefixes, len(request.tokens) - 1) if state.prefixes else Hit()
        if hit.is_coming or not (
            pages := self.pool.claim(hit, request.row, device, self._pages_for(request))
        ):
            return False
        self._give(request, pages)
        _discount(state.lane.wanted, state.marks.values())
        state.marks, request.computed = self._checkpoints(request, hit), hit.length
        state.lane.planned.update(state.marks.values())
        if not state.has_run:
            state.has_run, request.cached = True, hit.length
            self.counts.update(reused=hit.length, prefilled=len(request.tokens) - hit.length)
        if not request.ids:
            request.prompt_scores.clear()
        return True

    def _prefills(self, request: Request) -> bool:
        """A last token alone is left to decoding, where that draws the same and no new state is needed."""
        is_plain = request.computed and not (self.cfg.draft_tokens or request.params.scores_prompt)
        is_text = not request.images or request.images[-1].places_N[-1] < len(request.tokens) - 1
        return request.computed < len(request.tokens) - bool(request.ids or (is_plain and is_text))

    def _chunk(self, request: Request, left: float) -> range:
        """Up to the next checkpoint, and of a compiled length that it fills more than half of, if any."""
        state, start = self.states[request], request.computed
        wanted = next(iter(state.marks), len(request.tokens) - bool(request.ids)) - start
        sizes = [size for size in self.cfg.chunks if size <= left and size < 2 * wanted]
        return range(start, start + min(wanted, max(sizes, default=self.cfg.chunks[0])))

    def _name(self, request: Request, ends: Iterable[int], takes_over: bool = False) -> None:
        state = self.states[request]
        for end in ends if state.prefixes else ():
            assert state.prefixes
            page = state.pages[(end - 1) // self.layout.page]
            self.pool.name_entries(page, state.prefixes.key(end), takes_over)

    def _read(self, request: Request, chunk: range, plan: Plan) -> None:
        state, block, known = self.states[request], self.layout.block, len(request.tokens)
        plan.chunks[request], request.computed = chunk, chunk.stop
        self._name(request, range(chunk.start // block * block + block, min(chunk.stop + 1, known), block))
        if key := state.marks.pop(chunk.stop, None):
            _discount(state.lane.planned, [key])
            self._name(request, [chunk.stop])
            if place := self.pool.new_checkpoint(self._device(request), key):
                plan.saves.append((request.row, place))

    def _has_far_to_go(self, request: Request) -> bool:
        return not self.states[request].pages or len(request.tokens) - request.computed > self.cfg.chunks[-1]

    def _plan(self, lane: Lane) -> Plan | None:
        plan, taken, has_admitted = Plan({}, []), collections.Counter[int](), False
        short_of_pages = set[int]()
        # A turn that came from the cache must not wait for whole prompts.
        for request in sorted(lane.seated, key=self._has_far_to_go):
            device = self._device(request)
            if not self.states[request].pages:
                # With a page to grow into, or it would soon be preempted.
                if lane.pages_left[device] < self._pages_for(request, self.layout.page):
                    short_of_pages.add(device)
                if device in short_of_pages or not self._admit(request):
                    continue
                has_admitted = True
            if taken[device] < self.cfg.prefill_rows and self._prefills(request):
                self._read(request, self._chunk(request, lane.prefill_left), plan)
                taken[device] += 1
        if plan.chunks:
            longest = max(map(len, plan.chunks.values()))
            lane.prefill_left -= max(taken.values()) * min(x for x in self.cfg.chunks if x >= longest)
        return plan if plan.chunks or has_admitted else None

    def prefill(self) -> Plan | None:
        """For the shortest class that has prompts to read, and budget left for that."""
        for lane in self.lanes:
            self._seat(lane)
            if lane.prefill_left > 0 and (plan := self._plan(lane)):
                return plan
        return None

    def _grow(self, request: Request) -> None:
        """If its class has no page left, the youngest there gives up its own and waits."""
        state, device = self.states[request], self._device(request)
        while 0 < len(state.pages) < self._pages_for(request, self.cfg.draft_tokens or 0):
            if state.lane.pages_left[device] and (block := self.pool.allocate(device)):
                self._give(request, [block])
            elif not state.lane.pages_left[device]:
                rivals = (x for x in reversed(state.lane.seated) if self._device(x) == device)
                self._take_pages(youngest := next(x for x in rivals if self.states[x].pages))
                self._mark(youngest)
                self.counts["preempted"] += 1
            else:
                return  # This step's checkpoints have pinned the spare pages, so it sits out one pass.

    def decode(self) -> list[Request]:
        """Those that have one token to read, which they now count as computed. Prefill's budgets renew."""
        for lane in self.lanes:
            lane.prefill_left = lane.budget.prefill
        seated = (x for lane in self.lanes for x in lane.seated)
        ready = [x for x in seated if 0 < x.computed == len(x.tokens) - 1 and not self._prefills(x)]
        more, page = self.cfg.draft_tokens or 0, self.layout.page
        if growing := [x for x in ready if len(x.tokens) + more > page * len(self.states[x].pages)]:
            for request in growing:
                self._grow(request)
            ready = [x for x in ready if len(self.states[x].pages) >= self._pages_for(x, more)]
        for request in ready:
            request.computed += 1
        return sorted(ready, key=lambda request: request.row)

    def _take_pages(self, request: Request) -> None:
        """The cache keeps what it has computed, with a checkpoint at the end if that is known."""
        state, block, device = self.states[request], self.layout.block, self._device(request)
        _discount(state.lane.planned if state.pages else state.lane.wanted, state.marks.values())
        if state.pages and state.prefixes and not request.broken:
            end = min(request.computed, len(request.tokens) - 1)
            self._name(request, range(block, end + 1, block), takes_over=True)
            if 0 < request.computed == end:
                self._name(request, [end], takes_over=True)
                if place := self.pool.new_checkpoint(device, state.prefixes.key(end)):
                    self.pool.copies.append((request.row, place))
        if state.pages:
            self.pool.unpin(state.pages[::-1])
            state.lane.pages_left[device] += len(state.pages)
            self.table[request.row] = NOWHERE
        state.pages, state.marks, request.computed = [], {}, 0

    def remove(self, request: Request) -> None:
        self._take_pages(request)
        lane = self.states.pop(request).lane
        if request in lane.seated:
            del lane.seated[request]
            self.rows[request.row] = None
        else:
            del lane.waiting[request]
