"""A K3 as lm-eval's harness sees a model. Importing this needs the `eval` extra."""

import collections
import hashlib
import json
import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from k3train.checkpoint.source import open_tokenizer
from k3train.console import log
from k3train.errors import InputError
from k3train.evaluation.completion import complete
from k3train.evaluation.extra import require_lm_eval
from k3train.evaluation.likelihood import Pair, log_likelihoods
from k3train.evaluation.progress import tracked
from k3train.evaluation.scorer import Scorer, default_batch_size
from k3train.execution.model import Model
from k3train.runtime import hosts
from k3train.tokenizers.base import Tokenizer

require_lm_eval()

from lm_eval.api.instance import Instance  # noqa: E402
from lm_eval.api.model import LM  # noqa: E402
from lm_eval.models.utils import normalize_gen_kwargs  # noqa: E402

_SETTINGS = {"until", "max_gen_toks", "do_sample", "temperature", "top_p"}
# Ways of decoding that we lack, and the value at which each changes nothing.
_LACKING = {"num_beams": 1, "repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
_LACKING_IN_SAMPLING = {"top_k": 0, "min_p": 0}


def _agree(requests: Sequence[Instance]) -> None:
    if jax.process_count() > 1:
        asked = repr([request.args for request in requests]).encode()
        hosts.require_equal({"requests": hashlib.sha256(asked).hexdigest()})


class HarnessModel(LM):
    """Pass it to `lm_eval.simple_evaluate`. With several processes, each makes the same call.

    Args:
        model: From `k3train.load`, on any mesh.
        tokenizer: The workdir, step or directory that holds it, or anything that `data.tokenizer` takes.
        seq_len: The most tokens that a score or a prompt reaches back.
        batch_size: Rows over all devices. By default 8, or fewer if they are long.
        seed: For tasks that sample.
    """

    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer | str | os.PathLike,
        *,
        seq_len: int = 2048,
        batch_size: int | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        if seq_len < 1 or (batch_size is not None and batch_size < 1):
            raise InputError(f"seq_len and batch_size must be positive, got {seq_len} and {batch_size}")
        self._tokenizer = tokenizer if isinstance(tokenizer, Tokenizer) else open_tokenizer(tokenizer)
        self._model, self._scorer = model, Scorer(model, self._tokenizer, greedy=True)
        self._seq_len, self._batch_size, self._seeds = seq_len, batch_size, np.random.default_rng(seed)

    def _context(self, text: str) -> np.ndarray:
        ids = self._tokenizer.encode(text)
        return ids if len(ids) else np.array([self._tokenizer.eos_id], np.int32)

    def _pair(self, context: str, continuation: str) -> Pair:
        # A space belongs to the word after it, as in the harness's own models.
        whole, context = context + continuation, context.rstrip()
        return self._tokenizer.encode_pair(context, whole[len(context) :])

    def _note_cuts(self, lengths: Sequence[int]) -> None:
        if cut := sum(length > self._seq_len for length in lengths):
            log.warning(
                f"{cut} of {len(lengths)} requests lose their start to a row of {self._seq_len} tokens."
            )

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        _agree(requests)
        pairs = [self._pair(*request.args) for request in requests]
        self._note_cuts([len(context) + len(continuation) - 1 for context, continuation in pairs])
        return log_likelihoods(self._scorer, pairs, self._seq_len, self._batch_size)

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        _agree(requests)
        pairs = [self._pair("", *request.args) for request in requests]
        return [total for total, _ in log_likelihoods(self._scorer, pairs, self._seq_len, self._batch_size)]

    def _generate(self, prompts: list[list[int]], settings: dict[str, Any]) -> list[str]:
        lacking = _LACKING | (_LACKING_IN_SAMPLING if settings.get("temperature") else {})
        for name, neutral in lacking.items():
            if settings.get(name) not in (None, neutral):
                raise InputError(
                    f"The task asks for {name}={settings[name]}, which generation lacks, so its score would "
                    "be another task's. Copy the task without that setting."
                )
        if ignored := sorted(settings.keys() - _SETTINGS):
            log.warning(f"Generation has no setting {', '.join(ignored)}; going on without.")
        order = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
        size = self._scorer.fit(self._batch_size or default_batch_size(len(prompts[order[0]])))
        groups = [order[start : start + size] for start in range(0, len(order), size)]

        def run(group: list[int]) -> list[str]:
            # A short last batch is filled up, so that it needs no program of its own.
            rows = group + group[-1:] * (len(groups[0]) - len(group))
            return complete(
                self._model,
                self._tokenizer,
                [prompts[index] for index in rows],
                [stop for stop in settings["until"] if stop],
                max_tokens=settings["max_gen_toks"],
                temperature=float(settings.get("temperature", 0.0)),
                top_p=float(settings.get("top_p", 1.0)),
                seed=int(self._seeds.integers(2**31)),
            )[: len(group)]

        texts = [text for batch in tracked(map(run, groups), len(groups), "generating") for text in batch]
        return [text for _, text in sorted(zip(order, texts, strict=True))]

    def generate_until(self, requests: list[Instance]) -> list[str]:
        _agree(requests)
        prompts = [self._context(request.args[0]) for request in requests]
        self._note_cuts([len(prompt) for prompt in prompts])
        alike = collections.defaultdict(list)
        for index, request in enumerate(requests):
            alike[json.dumps(normalize_gen_kwargs(request.args[1]), sort_keys=True)].append(index)
        texts: dict[int, str] = {}
        for settings, members in alike.items():
            own = [prompts[index][-self._seq_len :].tolist() for index in members]
            texts.update(zip(members, self._generate(own, json.loads(settings)), strict=True))
        return [texts[index] for index in range(len(requests))]
