"""The engine's side on the devices: it holds the weights and the cache, and starts programs."""

import functools
import weakref
from collections.abc import Callable, Collection
from typing import Any

import jax
import numpy as np

from k3train.core.mesh import device_count
from k3train.execution.model import Model
from k3train.inference.copies import Copier
from k3train.inference.decoder import Decoder
from k3train.inference.images import embed_image, padded_size
from k3train.inference.pool import Copy
from k3train.inference.request import Image, Request, SamplingParams, Scored
from k3train.inference.sampling import Sampler
from k3train.inference.sizes import EngineConfig, lay_out
from k3train.inference.steps import Inputs
from k3train.ops.pages import NOWHERE

# It fills the places of a batch that no request has, and is fed nothing.
_IDLE = Request([0], SamplingParams())
# For each request, a function that waits for its new tokens.
InFlight = dict[Request, Callable[[], list[Scored]]]


class _Results:
    """Of one pass. They come to the host when the first is asked for."""

    def __init__(self, drawn: Any, scores: Any) -> None:
        self._drawn, self._scores = drawn, scores

    @functools.cached_property
    def _tokens(self) -> list[list]:
        return [np.asarray(x).tolist() for x in self._drawn]

    def scored(self, at: int, first: int, tokens: list[int], count: int) -> list[Scored]:
        """The tokens that follow a row's places from `first` on, with `count` alternatives each."""
        own, ids, others = (np.asarray(x)[at, first : first + len(tokens)].tolist() for x in self._scores)
        likeliest = (list(zip(*pair, strict=True))[:count] for pair in zip(ids, others, strict=True))
        return list(map(Scored, tokens, own, likeliest))

    def drawn(self, at: int, first: int, count: int) -> list[Scored]:
        tokens, log_probs = self._tokens[0][at], self._tokens[1][at]
        return self.scored(at, first, tokens, count) if count else list(map(Scored, tokens, log_probs))


class Runner:
    def __init__(self, model: Model, cfg: EngineConfig) -> None:
        self.cfg, self.devices = cfg, device_count(model.setup.mesh)
        self.per_device, drafts = -(-cfg.rows // self.devices), bool(cfg.draft_tokens)
        self.decoder = Decoder(model, cfg.vocab_size)
        self.layout = lay_out(cfg, self.decoder.cache_shapes(drafts), self.devices)
        self.cache = self.decoder.empty_cache(self.per_device, self.layout, drafts)
        self._copier: Any = Copier(model.mesh, self.layout, self.cache) if cfg.caches else None
        fewer = (
            [self.per_device // 4] * (self.per_device >= 16) if cfg.decode_rows is None else cfg.decode_rows
        )
        self._widths = sorted({min(x, self.per_device) for x in (*fewer, self.per_device)})
        self._decoding: list[Request] = []
        self._embedded: weakref.WeakKeyDictionary[Image, np.ndarray] = weakref.WeakKeyDictionary()

    def copy(self, copies: list[Copy]) -> None:
        if copies:
            self.cache = self._copier.copy(self.cache, copies)

    def wait(self) -> None:
        jax.block_until_ready(self.cache.length_B)

    def _batch(self, requests: Collection[Request], widths: list[int]) -> list[Request]:
        """Of the first width that has places for them on each device. With all rows, a place is a row."""
        by_device: list[list[Request]] = [[] for _ in range(self.devices)]
        for request in requests:
            by_device[request.row % self.devices].append(request)
        width = next(width for width in widths if width >= max(map(len, by_device)))
        batch = [_IDLE] * (width * self.devices)
        for device, own in enumerate(by_device):
            for at, request in enumerate(own):
                batch[device * width + (request.row // self.devices if width == self.per_device else at)] = (
                    request
                )
        return batch

    def _sampler(self, batch: list[Request]) -> Sampler:
        params, always = [request.params for request in batch], not self.cfg.static_batch
        temperatures, top_ps = [x.temperature for x in params], [x.top_p for x in params]
        return Sampler(
            np.array([x.seed for x in params], np.uint32),
            np.array([x.index for x in params], np.int32),
            np.array(temperatures, np.float32) if always or any(temperatures) else None,
            np.array(top_ps, np.float32) if always or min(top_ps) < 1 else None,
        )

    def _launch(self, rows_B: np.ndarray, table: np.ndarray, inputs: Inputs, **options: Any) -> _Results:
        is_whole = len(rows_B) == self.per_device * self.devices
        index_B = None if is_whole else np.where(rows_B < 0, NOWHERE, rows_B // self.devices)
        drawn, scores, self.cache = self.decoder.step(self.cache, index_B, table[rows_B], inputs, **options)
        return _Results(drawn, scores)

    def _images(self, batch: list[Request], chunks: dict[Request, range], size: int) -> Any:
        """The embeddings that replace those of the ids, and where they do; or None."""
        found = None
        for at, request in enumerate(batch):
            for image in request.images:
                chunk = chunks[request]
                inside_N = (image.places_N >= chunk.start) & (image.places_N < chunk.stop)
                if not inside_N.any():
                    continue
                if image not in self._embedded:
                    self._embedded[image] = embed_image(self.decoder.ends, image)
                found, places_N = found or self._no_images(len(batch), size), image.places_N[inside_N]
                found[0][at, places_N - chunk.start] = self._embedded[image][inside_N]
                found[1][at, places_N - chunk.start] = True
        return found

    def _no_images(self, rows: int, size: int) -> tuple[np.ndarray, np.ndarray]:
        model = self.decoder.ends
        return np.zeros((rows, size, model.cfg.hidden_size), model.setup.dtype), np.zeros((rows, size), bool)

    def _inputs(self, batch: list[Request], chunks: dict[Request, range], size: int) -> Inputs:
        ids, (counts, following) = (
            np.zeros((len(batch), size), np.int32),
            np.full((2, len(batch)), -1, np.int32),
        )
        for at, request in enumerate(batch):
            chunk = chunks.get(request, range(0))
            ids[at, : len(chunk)], counts[at] = request.tokens[chunk.start : chunk.stop], len(chunk)
            if chunk.stop < len(request.tokens):
                following[at] = request.tokens[chunk.stop]
        fresh = np.array([request in chunks and not chunks[request].start for request in batch])
        return Inputs(ids, counts, self._sampler(batch), fresh, following)

    def _prefill_batch(self, requests: Collection[Request]) -> tuple[list[Request], np.ndarray]:
        batch = self._batch(requests, [min(self.cfg.prefill_rows, self.per_device)])
        return batch, np.array([request.row for request in batch], np.int32)

    def prefill(self, chunks: dict[Request, range], table: np.ndarray) -> InFlight:
        """Those whose chunk reaches their last token draw the next."""
        (batch, rows_B), longest = self._prefill_batch(chunks), max(map(len, chunks.values()))
        size, drawing = next(size for size in self.cfg.chunks if size >= longest), InFlight()
        ending = [x for x, chunk in chunks.items() if chunk.stop == len(x.tokens)]
        scoring = [x for x in chunks if x.params.scores_prompt and not x.ids]
        options = {"scores": bool(scoring) or any(x.params.alternatives for x in ending)}
        options["images"] = self._images(batch, chunks, size)
        results = self._launch(rows_B, table, self._inputs(batch, chunks, size), **options)
        for request in scoring:
            following = request.tokens[chunks[request].start + 1 : chunks[request].stop + 1]
            request.prompt_scores += results.scored(
                batch.index(request), 0, following, request.params.alternatives
            )
        for request in ending:
            where = batch.index(request), len(chunks[request]) - 1
            drawing[request] = functools.partial(results.drawn, *where, request.params.alternatives)
        return drawing

    def _prepare(self, batch: list[Request]) -> None:
        """Until a request comes or goes, only the ids change."""
        self._batch_now, self._rows_B = batch, np.array([request.row for request in batch], np.int32)
        self._fixed = np.int32(self._rows_B >= 0), self._sampler(batch)

    def _decode(self, table: np.ndarray, scores: bool) -> _Results:
        ids = np.array([request.tokens[-1:] for request in self._batch_now], np.int32)
        options = {"guesses": self.cfg.draft_tokens or 0, "scores": scores}
        return self._launch(self._rows_B, table, Inputs(ids, *self._fixed), **options)

    def decode(self, requests: list[Request], table: np.ndarray) -> InFlight:
        """Feeds each request its last token."""
        if requests != self._decoding:
            self._decoding = requests
            self._prepare(self._batch(requests, self._widths))
        results = self._decode(table, any(request.params.alternatives for request in requests))
        return {
            request: functools.partial(results.drawn, at, 0, request.params.alternatives)
            for at, request in enumerate(self._batch_now)
            if request is not _IDLE
        }

    def rehearsals(self, table: np.ndarray) -> list[Callable[[], Any]]:
        """Before any request has come, these compile every program that one may need."""
        vision, (batch, rows_B) = self.decoder.ends.cfg.vision, self._prefill_batch([])

        def prefill(size: int) -> None:
            images = self._no_images(len(batch), size) if vision else None
            self._launch(rows_B, table, self._inputs(batch, {}, size), scores=True, images=images)

        def decode(width: int) -> None:
            self._prepare(self._batch([], [width]))
            self._decode(table, scores=True)

        def copy() -> None:
            self.cache = self._copier.rehearse(self.cache)

        found: list[Callable[[], Any]] = [functools.partial(prefill, size) for size in self.cfg.chunks]
        found += [functools.partial(decode, width) for width in self._widths] + [copy] * self.cfg.caches
        if vision:
            image = Image(np.arange(1), (1, 2, 2), np.zeros((4, 3, *[vision.patch_size] * 2), np.uint8))
            most = min(self.cfg.capacity, vision.max_patches // 4)
            sizes = sorted({padded_size(min(most, 4**n)) for n in range(most.bit_length())})
            found += [functools.partial(embed_image, self.decoder.ends, image, size) for size in sizes]
        return found
