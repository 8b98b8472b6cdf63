"""Stored weights of any kind as float32 tensors in the released layout, with any adapter merged."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from k3train.checkpoint.base import find_base, fingerprint, in_base
from k3train.checkpoint.export.slices import SliceReader
from k3train.checkpoint.hf.layout import Tensor, from_released, released_tensors, to_released
from k3train.checkpoint.source import ModelSource
from k3train.core.params import values
from k3train.errors import InputError
from k3train.execution.convert import with_rows
from k3train.model.k3 import K3
from k3train.model.tuning import FORMS, PACKED, VOCABULARY_AXIS, merged
from k3train.ops import mx

_OF_BASE = "base/"
_merged = jax.jit(merged, static_argnums=(1, 2))
rounded = jax.jit(mx.fake_quantize, static_argnums=(1, 2))


class ReleasedWeights:
    """The caller adds up what `read` finds of each array's checksum, and at last has `check` judge it."""

    def __init__(self, source: ModelSource) -> None:
        self._reader = source.released
        self._reader.report_unused()
        self.identity: Any = self._reader.versions()
        """It changes with the weights."""

    def read(self, tensor: Tensor, sums: Counter[str]) -> np.ndarray:
        return self._reader.read(tensor)

    def check(self, sums: Mapping[str, int]) -> None:
        """`sums` are those of reading every tensor once. These files have no checksums."""


class StepWeights:
    def __init__(self, source: ModelSource) -> None:
        metadata, self._slices = source.metadata(), SliceReader(source.path)
        self._cfg, self._tuning, self._qat = metadata.model, metadata.tuning, metadata.qat
        self.identity: Any = fingerprint(source)
        self._base = None
        if metadata.base:
            base = find_base(source.path, metadata).source
            with in_base():
                self._base, cfg = open_weights(base), base.model_config()
            self._theirs, self._shapes = {x.name: x for x in released_tensors(cfg)}, values(K3(cfg))

    def _from_base(self, tensor: Tensor, sums: Counter[str]) -> dict[str, np.ndarray]:
        """By path, in our layout, and as the adapter saw it."""
        assert self._base
        own, found = Counter[str](), {}
        with in_base():
            x = self._base.read(self._theirs[tensor.name], own)
        sums.update({_OF_BASE + path: share for path, share in own.items()})
        if self._qat and self._tuning.packed and tensor.is_routed:
            x = np.asarray(rounded(x, mx.FP4, self._qat.weight_rule))
        for path in tensor.paths:
            found[path] = from_released(self._cfg, path, self._shapes[path].shape[len(tensor.place) :], x)
            if path in VOCABULARY_AXIS and len(x) < self._cfg.vocab_size:
                found[path] = np.asarray(with_rows(found[path], VOCABULARY_AXIS[path], self._cfg.vocab_size))
        return found

    def read(self, tensor: Tensor, sums: Counter[str]) -> np.ndarray:
        stored, parts = self._slices.stored, []
        is_own = any(tensor.paths[0] + end in stored for end in ("", PACKED))
        frozen = {} if is_own else self._from_base(tensor, sums)
        for path in tensor.paths:
            forms = {"": frozen[path]} if frozen else {}
            for end in (end for end in ("", *FORMS) if path + end in stored):
                forms[end] = self._slices.read(path + end, tensor.place, sums)
            parts.append(forms[""] if len(forms) == 1 else np.asarray(_merged(forms, self._tuning, path)))
        return to_released(tensor, parts)

    def check(self, sums: Mapping[str, int]) -> None:
        self._slices.check({path: x for path, x in sums.items() if not path.startswith(_OF_BASE)})
        if self._base:
            with in_base():
                self._base.check(
                    {k.removeprefix(_OF_BASE): x for k, x in sums.items() if k.startswith(_OF_BASE)}
                )


def open_weights(source: ModelSource) -> ReleasedWeights | StepWeights:
    """`source` is one step, or a Hugging Face directory."""
    return StepWeights(source) if source.steps else ReleasedWeights(source)


def refuse_lossy_merge(source: ModelSource) -> None:
    """For MXFP4. Without QAT, what an adapter adds to an expert is mostly less than a step between codes."""
    while source.steps and (metadata := source.metadata()).base and not source.qat():
        if metadata.tuning.adapts({"routed_experts"}):
            raise InputError(
                f"--format mxfp4: {source.path} has adapters on the routed experts and was trained without "
                "QAT, so rounding would undo them. Use bf16, or train with qat.start_step=0."
            )
        source = find_base(source.path, metadata).source
