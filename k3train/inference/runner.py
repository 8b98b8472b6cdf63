"""The engine's side on the devices: it holds the weights, the cache and the pool, and starts programs."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence

import jax
import numpy as np

from k3train.core.mesh import device_count
from k3train.execution.model import Model
from k3train.inference.cache import NOWHERE, copy, empty_cache, for_decoding
from k3train.inference.request import EngineConfig, Request
from k3train.inference.sampling import Sampler
from k3train.inference.steps import Inputs, program

# Rows that a device prefills at once, and rows that one call copies to or from the pool.
PREFILL_ROWS, COPIES = 4, 8
# For each request, a function that waits for its new tokens and their log-probabilities.
InFlight = dict[Request, Callable[[], list[tuple[int, float]]]]


class Runner:
    """Row `r` lives on device `r % devices`, so that the first few rows spread over all of them."""

    def __init__(self, model: Model, cfg: EngineConfig) -> None:
        self.cfg, self.mesh, self.devices = cfg, model.mesh, device_count(model.setup.mesh)
        self.per_device, self.pages = -(-cfg.rows // self.devices), -(-cfg.capacity // cfg.block)
        model = for_decoding(model)
        self.leaves, structure = jax.tree.flatten(model)
        among = cfg.vocab_size or model.cfg.vocab_size
        self._prefill, self._decode = (program(structure, among, n) for n in (None, cfg.draft_tokens))
        self.cache = empty_cache(model, cfg.rows, self.pages * cfg.block, bool(cfg.draft_tokens))
        self.pool = empty_cache(model, cfg.pool_blocks, cfg.block).target if cfg.pool_blocks else None
        if self.mesh is None:  # Else a program compiles again once its inputs are committed to the device.
            held = self.leaves, self.cache, self.pool
            self.leaves, self.cache, self.pool = jax.device_put(held, self.leaves[0].sharding)

    def _index(self, request: Request) -> int:
        return request.row % self.devices * self.per_device + request.row // self.devices

    def _wait(self) -> None:
        """CPU devices deadlock when very many programs with collectives are queued."""
        if self.mesh is not None:
            jax.block_until_ready((self.cache.target.length_B, self.pool and self.pool.length_B))

    def _in_turns(self, copies: list) -> Iterator[list]:
        for start in range(0, len(copies), COPIES):
            self._wait()
            yield copies[start : start + COPIES]

    def restore(self, hits: dict[Request, list[int]]) -> None:
        """Each request's row starts again from the prefix in its slots."""
        for some in self._in_turns(list(hits.items()) if self.pool else []):
            states, pages = (np.full((2, COPIES, n), NOWHERE, np.int32) for n in (1, self.pages))
            for at, (request, slots) in enumerate(some):
                states[:, at, 0] = slots[-1] if slots else NOWHERE, self._index(request)
                pages[0, at, : len(slots)] = slots
                pages[1, at] = self._index(request) * self.pages + np.arange(self.pages)
            indices = states.reshape(2, -1), pages.reshape(2, -1)
            target = copy(self.mesh, self.cfg.block, self.pool, self.cache.target, *indices)
            self.cache = self.cache._replace(target=target)

    def save(self, slots: dict[int, Request]) -> None:
        """Fills each slot with the state and the last page of a request's row."""
        for some in self._in_turns(list(slots.items())):
            states, pages = np.full((2, 2, COPIES), NOWHERE, np.int32)
            for at, (slot, request) in enumerate(some):
                row, page = self._index(request), (request.computed - 1) // self.cfg.block
                states[:, at], pages[:, at] = (row, slot), (row * self.pages + page, slot)
            self.pool = copy(self.mesh, self.cfg.block, self.cache.target, self.pool, states, pages)

    def _batches(self, requests: Collection[Request], width: int) -> list[dict[Request, int]]:
        """Batches of `width` rows on each device, as each request's place in its batch."""
        if width == self.per_device:
            return [{request: self._index(request) for request in requests}]
        batches: dict[int, dict[Request, int]] = {}
        taken = [itertools.count() for _ in range(self.devices)]
        for request in requests:
            number, at = divmod(next(taken[device := request.row % self.devices]), width)
            batches.setdefault(number, {})[request] = device * width + at
        return list(batches.values())

    def _sampler(self, requests: Collection[Request]) -> Sampler:
        params = [request.params for request in requests]
        temperature, top_p = np.array([(x.temperature, x.top_p) for x in params], np.float32).T
        return Sampler(
            np.array([x.seed for x in params], np.uint32),
            np.array([x.index for x in params], np.int32),
            None if self.cfg.static_batch and not temperature.any() else temperature,
            top_p if top_p.min() < 1 else None,
        )

    def _launch(self, step: Callable, batch: dict[Request, int], width: int, inputs: Inputs) -> InFlight:
        """`inputs` has a row for each request. The places that they leave empty are fed nothing."""
        places = list(batch.values())

        def padded(x: np.ndarray, fill: int = 0) -> np.ndarray:
            whole = np.full((width * self.devices, *x.shape[1:]), fill, x.dtype)
            whole[places] = x
            return whole

        rows = None
        if width < self.per_device:
            rows = padded(np.array([request.row // self.devices for request in batch], np.int32), NOWHERE)
        drawn, self.cache = step(self.leaves, self.cache, rows, jax.tree.map(padded, inputs))
        fetch = functools.cache(lambda: [np.asarray(x).tolist() for x in drawn])

        def result(at: int) -> list[tuple[int, float]]:
            return list(zip(*(x[at] for x in fetch()), strict=True))

        return {request: functools.partial(result, at) for request, at in batch.items()}

    def _chunks(self, requests: Collection[Request], ends: Sequence[int]) -> Inputs:
        ids, embedded = np.zeros((len(ends), self.cfg.block), np.int32), None
        starts = np.array([request.computed for request in requests], np.int32)
        following = np.full_like(starts, -1)
        for at, (request, start, end) in enumerate(zip(requests, starts, ends, strict=True)):
            ids[at, : end - start] = request.tokens[start:end]
            if end < len(request.tokens):
                following[at] = request.tokens[end]
            if (x_TD := request.embedded_TD) is not None:
                embedded = np.zeros((*ids.shape, x_TD.shape[1]), x_TD.dtype) if embedded is None else embedded
                ids[at, : end - start], embedded[at, : end - start] = -1, x_TD[start:end]
        counts = np.array(ends, np.int32) - starts
        return Inputs(ids, counts, self._sampler(requests), starts == 0, following, embedded)

    def prefill(self, ends: dict[Request, int]) -> InFlight:
        """Feeds each request its tokens up to its end, which is at most a block away."""
        width = self.per_device if self.cfg.static_batch else min(PREFILL_ROWS, self.per_device)
        drawn: InFlight = {}
        for batch in self._batches(ends, width):
            self._wait()
            drawn |= self._launch(self._prefill, batch, width, self._chunks(batch, [ends[x] for x in batch]))
        return drawn

    def decode(self, requests: Collection[Request]) -> InFlight:
        """Feeds each request its last token."""
        width = self.per_device // 4
        # Once few rows are left, it pays to take them out and compute only those.
        if self.cfg.static_batch or width < PREFILL_ROWS or len(self._batches(requests, width)) > 1:
            width = self.per_device
        [batch] = self._batches(requests, width)
        ids = np.array([request.tokens[-1:] for request in batch], np.int32)
        inputs = Inputs(ids, np.ones(len(batch), np.int32), self._sampler(batch))
        return self._launch(self._decode, batch, width, inputs)
