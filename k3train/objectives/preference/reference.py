"""The reference model's log-probability of each side of each pair. Every checkpoint holds them."""

import base64
import dataclasses
import hashlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from rich.progress import track

from k3train.checkpoint.base import Base
from k3train.checkpoint.load import read_base
from k3train.checkpoint.source import open_source
from k3train.config.tuning import Tuning
from k3train.console import console
from k3train.core.params import fill
from k3train.data.batch import Batch
from k3train.data.loader.stream import EvalBatches
from k3train.errors import InputError
from k3train.execution.model import Model
from k3train.objectives.rl.teachers import for_sampling, log_probs
from k3train.runtime import hosts
from k3train.runtime.watchdog import note_progress

VERSION = 1
_ENTRY = np.dtype([("key", "<u8"), ("log_prob", "<f4")])


def _sides(batch: Batch) -> Iterator[tuple[np.uint64, int, np.ndarray]]:
    """Each one's key, which is of its content alone; its row; and the places of its scored targets."""
    for row, (ids_T, tokens_T, weights_T) in enumerate(
        zip(batch.segment_ids, batch.inputs, batch.weights, strict=True)
    ):
        for start, stop in itertools.pairwise(np.flatnonzero(np.diff(ids_T, prepend=0, append=0))):
            scored = np.flatnonzero(weights_T[start:stop])
            content = tokens_T[start:stop].astype("<u4").tobytes() + scored.astype("<u4").tobytes()
            key = int.from_bytes(hashlib.blake2b(content, digest_size=8).digest())
            yield np.uint64(key), row, start + scored


class Reference:
    def __init__(self, saved: dict[str, Any] | None) -> None:
        if saved and saved["version"] != VERSION:
            raise InputError(f"The reference's log-probabilities have version {saved['version']}. Upgrade.")
        self._saved = saved or {"version": VERSION, "model": None, "sets": [], "entries": ""}
        self._entries = np.frombuffer(base64.b64decode(self._saved["entries"]), _ENTRY)
        self._keys = self._entries["key"].copy()

    def to_json(self) -> dict[str, Any]:
        return self._saved

    def _open(self, init_from: str, like: Model) -> tuple[Model, str]:
        """As the run's own first step computes it."""
        base, qat = Base.of(open_source(init_from)), like.setup.qat
        if self._saved["model"] not in (None, base.fingerprint):
            raise InputError(f"New pairs need the reference, and {init_from} no longer holds that model.")
        qat = qat if qat and qat.covers(1) else None
        cfg = dataclasses.replace(like.cfg, mtp_layers=0, draft=False, vision=None)
        model = for_sampling(like.with_setup(tuning=Tuning(packed=qat is not None)), cfg, qat)
        return fill(model, read_base(base, model)), base.fingerprint

    def extended(self, sets: Mapping[str, EvalBatches], init_from: str, like: Model) -> "Reference":
        """With all the pairs of these sets. Those that it has by name are not read again."""
        if not (new := {name: each for name, each in sets.items() if name not in self._saved["sets"]}):
            return self
        (model, fingerprint), parts = self._open(init_from, like), [self._entries]
        batches = (each.batch(index) for each in new.values() for index in range(len(each)))
        total, quiet = sum(map(len, new.values())), not hosts.is_leader()
        for batch in track(batches, "Scoring with the reference", total, console=console, disable=quiet):
            found_BT = log_probs(model, batch, max(1, len(batch.inputs) // like.setup.microbatches))
            sums = [(key, found_BT[row, at].sum(dtype=float)) for key, row, at in _sides(batch)]
            parts.append(np.array(sums, _ENTRY))
            note_progress()
        entries = np.concatenate(parts)
        entries = entries[np.unique(entries["key"], return_index=True)[1]]
        if not np.isfinite(entries["log_prob"]).all():
            raise InputError(f"{init_from} gives log-probabilities that are not finite.")
        done, text = [*self._saved["sets"], *new], base64.b64encode(entries.tobytes()).decode()
        return Reference({"version": VERSION, "model": fingerprint, "sets": done, "entries": text})

    def of(self, batch: Batch) -> np.ndarray:
        """`[B, T]`: each side's, at its first scored target."""
        found_BT = np.zeros_like(batch.weights)
        for key, row, at in _sides(batch):
            entry = self._entries[self._keys.searchsorted(key) % len(self._keys)]
            assert entry["key"] == key, "a pair was not scored"
            found_BT[row, at[0]] = entry["log_prob"]
        return found_BT
