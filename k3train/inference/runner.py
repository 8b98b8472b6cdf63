"""The engine's side on the devices: it holds the weights, the cache and the pool, and starts programs."""

import collections
import functools
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from k3train.core.mesh import device_count
from k3train.execution.model import Model
from k3train.inference.cache import NOWHERE, copy
from k3train.inference.decoder import Decoder
from k3train.inference.request import EngineConfig, Request, SamplingParams
from k3train.inference.sampling import Sampler
from k3train.inference.steps import Inputs

# Rows that a device prefills at once, and rows that one call copies to or from the pool.
PREFILL_ROWS, COPIES = 4, 8
# It fills the places of a batch that no request has, and is fed nothing.
_IDLE = Request([0], SamplingParams(), row=NOWHERE)
# For each request, a function that waits for its new tokens and their log-probabilities.
InFlight = dict[Request, Callable[[], list[tuple[int, float]]]]


def _in_batches(copies: list) -> list[list]:
    return [copies[start : start + COPIES] for start in range(0, len(copies), COPIES)]


class Runner:
    """Row `r` lives on device `r % devices`, so that the first few rows spread over all of them."""

    def __init__(self, model: Model, cfg: EngineConfig) -> None:
        self.cfg, self.mesh, self.devices = cfg, model.mesh, device_count(model.setup.mesh)
        self.per_device, self.pages = -(-cfg.rows // self.devices), -(-cfg.capacity // cfg.block)
        self._decoding: list[Request] = []
        self.decoder = Decoder(model, cfg.vocab_size)
        self.cache = self.decoder.empty_cache(cfg.rows, self.pages * cfg.block, bool(cfg.draft_tokens))
        self.pool: Any = self.decoder.empty_cache(cfg.pool_blocks, cfg.block) if cfg.pool_blocks else None

    def _index(self, request: Request) -> int:
        return request.row % self.devices * self.per_device + request.row // self.devices

    def restore(self, hits: dict[Request, list[int]]) -> None:
        """Each request's row starts again from the prefix in its slots."""
        for some in _in_batches(list(hits.items()) if self.pool else []):
            states, pages = (np.full((2, COPIES, n), NOWHERE, np.int32) for n in (1, self.pages))
            for at, (request, slots) in enumerate(some):
                states[:, at, 0] = slots[-1] if slots else NOWHERE, self._index(request)
                pages[0, at, : len(slots)] = slots
                pages[1, at] = self._index(request) * self.pages + np.arange(self.pages)
            indices = states.reshape(2, -1), pages.reshape(2, -1)
            self.cache = copy(self.mesh, self.cfg.block, self.pool, self.cache, *indices)

    def save(self, slots: dict[int, Request]) -> None:
        """Fills each slot with the state and the last page of a request's row."""
        for some in _in_batches(list(slots.items())):
            states, pages = np.full((2, 2, COPIES), NOWHERE, np.int32)
            for at, (slot, request) in enumerate(some):
                row, page = self._index(request), (request.computed - 1) // self.cfg.block
                states[:, at], pages[:, at] = (row, slot), (row * self.pages + page, slot)
            self.pool = copy(self.mesh, self.cfg.block, self.cache, self.pool, states, pages)

    def _batches(self, requests: Collection[Request], width: int) -> list[list[Request]]:
        """Batches of `width` places on each device. In one of all rows, a request's place is its row."""
        batches: dict[int, list[Request]] = collections.defaultdict(lambda: [_IDLE] * (width * self.devices))
        taken = [0] * self.devices
        for request in requests:
            own, device = divmod(request.row, self.devices)
            number, at = divmod(own if width == self.per_device else taken[device], width)
            batches[number][device * width + at] = request
            taken[device] += 1
        return list(batches.values())

    def _sampler(self, batch: list[Request]) -> Sampler:
        params = [request.params for request in batch]
        temperatures, top_ps = [x.temperature for x in params], [x.top_p for x in params]
        return Sampler(
            np.array([x.seed for x in params], np.uint32),
            np.array([x.index for x in params], np.int32),
            np.array(temperatures, np.float32) if any(temperatures) or not self.cfg.static_batch else None,
            np.array(top_ps, np.float32) if min(top_ps) < 1 else None,
        )

    def _launch(self, batch: list[Request], inputs: Inputs, guesses: int = 0) -> InFlight:
        is_whole = len(batch) == self.per_device * self.devices
        rows = None if is_whole else np.array([request.row // self.devices for request in batch], np.int32)
        drawn, self.cache = self.decoder.step(self.cache, rows, inputs, guesses)
        fetched: list[list] = []

        def result(at: int) -> list[tuple[int, float]]:
            fetched[:] = fetched or [np.asarray(x).tolist() for x in drawn]
            return list(zip(fetched[0][at], fetched[1][at], strict=True))

        return {x: functools.partial(result, at) for at, x in enumerate(batch) if x is not _IDLE}

    def _chunks(self, batch: list[Request], ends: dict[Request, int]) -> Inputs:
        ids, embedded = np.zeros((len(batch), self.cfg.block), np.int32), None
        counts, following = np.full((2, len(batch)), -1, np.int32)
        for at, request in enumerate(batch):
            start, end = request.computed, ends.get(request, 0)
            ids[at, : end - start], counts[at] = request.tokens[start:end], end - start
            if end < len(request.tokens):
                following[at] = request.tokens[end]
            if (x_TD := request.embedded_TD) is not None:
                embedded = np.zeros((*ids.shape, x_TD.shape[1]), x_TD.dtype) if embedded is None else embedded
                ids[at, : end - start], embedded[at, : end - start] = -1, x_TD[start:end]
        fresh = np.array([request in ends and not request.computed for request in batch])
        return Inputs(ids, counts, self._sampler(batch), fresh, following, embedded)

    def prefill(self, ends: dict[Request, int]) -> InFlight:
        """Feeds each request its tokens up to its end, which is at most a block away."""
        width = self.per_device if self.cfg.static_batch else min(PREFILL_ROWS, self.per_device)
        drawn: InFlight = {}
        for batch in self._batches(ends, width):
            drawn |= self._launch(batch, self._chunks(batch, ends))
        return drawn

    def decode(self, requests: list[Request]) -> InFlight:
        """Feeds each request its last token."""
        if requests != self._decoding:  # Until one comes or goes, only the ids change.
            width = self.per_device // 4
            # Once few rows are left, it pays to take them out and compute only those.
            if self.cfg.static_batch or width < PREFILL_ROWS or len(self._batches(requests, width)) > 1:
                width = self.per_device
            self._decoding, [self._batch] = requests, self._batches(requests, width)
            self._fixed = np.array([x is not _IDLE for x in self._batch], "i4"), self._sampler(self._batch)
        ids = np.array([request.tokens[-1:] for request in self._batch], np.int32)
        return self._launch(self._batch, Inputs(ids, *self._fixed), self.cfg.draft_tokens or 0)
