"""The pool and the scheduler under random arrivals, cancellations and evictions.

The devices are lists, and a token depends on every entry and on the state, so any wrong page shows.
"""

import collections
import math
import random
import types

import numpy as np
import pytest

from k3train.inference.engine import Engine
from k3train.inference.pool import Place, Pool
from k3train.inference.request import Image, Request, SamplingParams, Scored
from k3train.inference.sampling import REJECTED
from k3train.inference.sizes import Budget, EngineConfig, lay_out
from k3train.model.sublayer import Cache

STOP, CAPACITY = 0, 60
# Pages of 8 tokens, and checkpoints of three pages.
SHAPES = [Cache(state=np.zeros(20, "i4")), Cache(entries=np.zeros(1, "i4"))]


def content(request, at):
    digests = (image.digest for image in request.images if at in image.places_N)
    return int.from_bytes(next(digests, b"")[:4]) or request.tokens[at]


def draw(state, entries, seed):
    return hash((state, *entries, seed)) % 11


def alone(request):
    """Its whole response, with no cache."""
    request, state, entries = (
        Request(request.tokens[: request.prompt_length], request.params, request.images),
        0,
        [],
    )
    while not request.done:
        for at in range(len(entries), len(request.tokens)):
            entries.append(state := hash((state, content(request, at))))
        request.append(draw(state, entries, request.params.seed), 0.0)
    return request.ids


class Lists:
    """In place of a `Runner`."""

    def __init__(self, model, cfg):
        self.cfg, self.layout = cfg, lay_out(cfg, SHAPES, model.devices)
        self.pages = collections.defaultdict(lambda: [-1] * self.layout.page)
        self.states, self.rng, self.passes = {}, random.Random(0), []

    def copy(self, copies):
        for source, target in copies:
            if isinstance(source, Place):
                parcel = [self.pages[(*source[:2], page)][:] for page in source.pages]
            else:
                parcel = [[*self.states[source]] * (self.layout.page // 2) for _ in range(self.layout.groups)]
            if isinstance(target, Place):
                assert max(target.pages) < (self.layout.host_pages if target.on_host else self.layout.pages)
                self.pages |= {(*target[:2], n): x for n, x in zip(target.pages, parcel, strict=True)}
            else:
                self.states[target] = (
                    parcel[0][0],
                    sum(x[1] for x in parcel) - (len(parcel) - 1) * parcel[0][1],
                )

    def wait(self):
        pass

    def read(self, request, table, values):
        """The token after these."""
        (length, state), size = self.states[request.row], self.layout.page
        pages = [self.pages[request.row % self.layout.devices, False, n] for n in table[request.row].tolist()]
        for at, value in enumerate(values, length := length % CAPACITY):
            pages[at // size % len(pages)][at % size] = state = hash((state, value))
        self.states[request.row] = (length := length + len(values)), state
        return draw(state, sum(pages, [])[:length], request.params.seed)

    def prefill(self, chunks, table):
        drawn = {}
        self.passes.append({request: len(chunk) for request, chunk in chunks.items()})
        for request, chunk in chunks.items():
            assert 0 < len(chunk) <= max(self.cfg.chunks)
            if not chunk.start:
                self.states[request.row] = 0, 0
            token = self.read(request, table, [content(request, at) for at in chunk])
            if chunk.stop == len(request.tokens):
                drawn[request] = lambda token=token: [Scored(token, 0.0)]
        return drawn

    def decode(self, requests, table):
        drawn, guesses = {}, self.cfg.draft_tokens or 0
        self.passes.append(None)
        for request in requests:
            tokens = [self.read(request, table, request.tokens[-1:])]
            for _ in range(min(self.rng.randint(0, guesses), CAPACITY - len(request.tokens))):
                tokens.append(self.read(request, table, tokens[-1:]))
            drawn[request] = lambda tokens=tokens: [Scored(x, 0.0) for x in [*tokens, REJECTED]]
        return drawn


@pytest.fixture(autouse=True)
def lists(monkeypatch):
    monkeypatch.setattr("k3train.inference.engine.Runner", Lists)


def loaded(budgets, devices=1, **sizes):
    engine = Engine(EngineConfig(budgets, CAPACITY, [2, 6], **{"block": 4, "page": 8} | sizes))
    engine.load(
        types.SimpleNamespace(devices=devices, cfg=types.SimpleNamespace(vocab_size=99, mtp_layers=1))
    )
    return engine


def submit(engine, ids, images=(), **params):
    request = engine.submit(ids, SamplingParams(**params), images)
    request.prompt_length = len(ids)
    return request


def finish(engine):
    for _ in range(2000):
        if not engine.is_busy:
            return
        engine.launch()
        engine.collect()
    raise TimeoutError("the engine is stuck")


def random_engine(rng):
    tokens, prefill = (rng.choice(x) for x in ([None, 1, 100], [math.inf, 2, 6]))
    return loaded(
        [Budget(rng.randint(1, 4), 12, tokens), Budget(rng.randint(1, 5), math.inf, tokens, prefill)],
        devices=rng.choice([1, 1, 3]),
        prefill_rows=rng.randint(1, 3),
        cache_blocks=rng.choice([1, 3, 8, 100]),
        host_bytes=32 * rng.choice([0, 0, 4, 40]),
        draft_tokens=rng.choice([None, None, 3]),
    )


def random_prompt(rng, requests):
    """A new one, or some or all of an earlier conversation and a little more."""
    earlier = rng.choice(requests[-8:]).tokens if requests and rng.random() < 0.85 else []
    start = earlier[: rng.choice([len(earlier), rng.randint(0, len(earlier))])]
    ids = (start + rng.choices([1, 2], k=rng.choice([0, 1, 5, 14])))[:48] or [1]
    has_image = len(ids) > 4 and rng.random() < 0.2
    return ids, [Image(np.arange(2, 5), (1, 2, 6), np.array([rng.randint(0, 1)]))] * has_image


def traffic(seed):
    """The engine after it, and the requests whose answers are wrong."""
    rng, requests = random.Random(seed), []
    engine = random_engine(rng)
    for _ in range(150):
        for _ in range(rng.choice([0, 0, 0, 0, 0, 1, 3])):
            prompt, params = (
                random_prompt(rng, requests),
                {"max_tokens": rng.randint(1, 13), "stop_ids": [STOP]},
            )
            requests += [submit(engine, *prompt, seed=n, **params) for n in range(rng.choice([1, 1, 3]))]
        if requests and rng.random() < 0.15 and not (leaving := rng.choice(requests[-6:])).done:
            engine.cancel(leaving)
            leaving.has_left = True
        if rng.random() < 0.2:
            engine.step()
        else:
            engine.launch()
            engine.collect()
    finish(engine)
    return engine, [
        x for x in requests if x.ids != alone(x)[: len(x.ids) if hasattr(x, "has_left") else None]
    ]


def test_answers_are_those_of_no_cache_and_no_page_leaks():
    counts = collections.Counter()
    for seed in range(150):
        engine, wrong = traffic(seed)
        scheduler, pool = engine.scheduler, engine.scheduler.pool
        assert not wrong and not pool.counts()["pinned"], seed
        counts += engine.counts + collections.Counter(pool.counts())
        pool.forget()
        for tier in (tier for pair in pool._tiers for tier in pair):
            assert sorted(tier.free) == list(range(tier.size)) and not tier.idle, seed
        for lane, share in zip(scheduler.lanes, scheduler.layout.shares, strict=True):
            assert set(lane.pages_left) == {share} and not (lane.wanted or lane.planned or lane.seated), seed
    assert counts["reused"] > counts["prefilled"] and counts["preempted"] > 20 and counts["on_host"] > 200


def allocates_before_pinning(self, device, count, sources):
    new = [self.allocate(device) for _ in range(count)]
    if None in new:
        return self.unpin(filter(None, new))
    for block in sources:
        if block in self._tier(block).idle:
            self._tier(block).wake(block)
        block.pins += 1
    return new


def evicts_one_group(self, block, whole=Pool._evict):
    if not block.is_checkpoint or hasattr(block, "is_broken"):
        return whole(self, block)
    block.is_broken = True
    self._tier(block).free.append(block.place.pages[-1])
    self._tier(block).idle.move_to_end(block)


@pytest.mark.parametrize(
    ("name", "broken"),
    [
        ("_allocate_all", allocates_before_pinning),
        ("_has_landed", lambda self, is_checkpoint, key: True),
        ("_evict", evicts_one_group),
    ],
)
def test_breaking_any_of_the_three_rules_gives_wrong_answers(monkeypatch, name, broken):
    monkeypatch.setattr(Pool, name, broken)
    assert any(traffic(seed)[1] for seed in range(150))


def cached(engine, ids, max_tokens=1):
    request = submit(engine, ids, max_tokens=max_tokens)
    finish(engine)
    assert request.ids == alone(request)
    return request


TEXT = list(range(1, 60))


def test_a_hit_is_the_longest_boundary_with_both_entries_and_a_checkpoint():
    engine = loaded([Budget(1)], cache_blocks=100)
    turn = cached(engine, TEXT[:23], max_tokens=8).tokens
    assert cached(engine, turn + TEXT[:9]).cached == 30  # The end of the turn, inside a page and a block.
    assert cached(engine, TEXT[:22] + [70] * 9).cached == 20  # The prompt's last hash boundary.
    # Entries reach 12 with no checkpoint, so the first to branch there takes one.
    assert [cached(engine, TEXT[:14] + [last] * 9).cached for last in (71, 72)] == [0, 12]


def test_what_the_device_evicts_comes_back_from_the_host():
    for host_bytes, reused in ((0, 0), (32 * 100, 29)):
        engine = loaded([Budget(1)], cache_blocks=1, host_bytes=host_bytes)
        for first in (70, 71, 72, 73):
            cached(engine, [first, *TEXT[:29]])
        assert cached(engine, [70, *TEXT[:40]]).cached >= reused
        assert bool(engine.counts["reused"]) == bool(reused)


def test_other_pixels_under_the_same_placeholders_are_another_prefix():
    engine = loaded([Budget(1)], cache_blocks=100)
    requests = []
    for pixel in (0, 1, 0):
        requests.append(submit(engine, TEXT[:22], [Image(np.arange(1, 4), (1, 2, 6), np.array([pixel]))]))
        finish(engine)
    assert [request.cached for request in requests] == [0, 0, 20]


def test_a_burst_of_long_requests_takes_only_its_own_share():
    engine = loaded([Budget(2, 12, prefill=12), Budget(2, prefill=2)], prefill_rows=1, cache_blocks=1)
    burst = [submit(engine, [70 + n, *TEXT[:40]], max_tokens=19) for n in range(9)]
    for _ in range(5):
        engine.launch()
        engine.collect()
    short, passes = submit(engine, TEXT[:10], max_tokens=6), engine._runner.passes
    passes.clear()
    while not short.done:
        engine.launch()
        engine.collect()
    assert sum(request.row >= 0 for request in burst) == 2
    # Its own chunks come first, and then two tokens of a long prompt between any two of its tokens.
    assert passes[:3] == [{short: 6}, {short: 2}, {short: 2}]
    assert [x and [*x.values()] for x in passes[3:] if x != {burst[0]: 2}] == [None] * 5


def test_a_cached_turn_goes_before_whole_prompts():
    engine = loaded([Budget(4, prefill=2)], prefill_rows=1, cache_blocks=100)
    turn = cached(engine, TEXT[:40]).tokens
    cold = [submit(engine, [70 + n, *TEXT[:40]], max_tokens=1) for n in range(3)]
    warm = submit(engine, [*turn, 1, 2, 3], max_tokens=1)
    while not warm.done:
        engine.launch()
        engine.collect()
    assert sum(request.computed for request in cold) == 2


def test_a_class_spreads_over_the_devices():
    engine = loaded([Budget(6, 12), Budget(2, tokens=1)], devices=4)
    first = submit(engine, TEXT[:40], max_tokens=9)
    for ids in (TEXT[:5], TEXT[:6], TEXT[:7], None):
        engine.step()
        last = submit(engine, ids or TEXT[:41], max_tokens=9)
    engine.step()
    assert last.ids and first.row % 4 != last.row % 4


def test_k3s_pages_are_the_reports():
    kda = Cache(state=np.empty(96 * 128 * 128 * 4 + 3 * 288 * 128 * 2, "u1"))
    mla, sizes = (
        Cache(entries=np.empty(576 * 2, "u1")),
        EngineConfig([Budget(1)], 2**20, [512], cache_blocks=1),
    )
    layout = lay_out(sizes, [kda] * 69 + [mla] * 24, 1)
    assert (layout.block, layout.page, layout.groups) == (512, 6144, 3)
