"""The two small models that run locally, in PyTorch: one for entailment, and one for embeddings."""

import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from k3train.errors import InputError
from k3train.synthesis.jobs import require

_AT_ONCE, _MOST_TOKENS = 16, 512


class _Local:
    """Threads take turns at it."""

    def __init__(self, flag: str, name: str, kind: str) -> None:
        require("torch", "transformers")
        import torch
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        try:
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            model = getattr(transformers, kind).from_pretrained(
                name, dtype="float32", trust_remote_code=False
            )
        except (OSError, ValueError) as error:
            raise InputError(
                f"{flag}: {name} cannot be loaded: {' '.join(str(error).split())[:300]}"
            ) from error
        self._model = model.requires_grad_(False).eval().to("cuda" if torch.cuda.is_available() else "cpu")
        self._most, self._lock = min(self._tokenizer.model_max_length, _MOST_TOKENS), threading.Lock()

    def _outputs(self, *texts: Sequence[str], **how: Any) -> Iterator[tuple[Any, Any]]:
        """Each batch's inputs and outputs."""
        for start in range(0, len(texts[0]), _AT_ONCE):
            with self._lock:
                own = (list(x[start : start + _AT_ONCE]) for x in texts)
                given = self._tokenizer(*own, padding=True, max_length=self._most, return_tensors="pt", **how)
                found = self._model(**given.to(self._model.device))
            yield given, found


class Nli(_Local):
    def __init__(self, name: str) -> None:
        super().__init__("--nli-model", name, "AutoModelForSequenceClassification")
        labels = self._model.config.id2label
        if not (found := [at for at, label in labels.items() if label.lower().startswith("entail")]):
            raise InputError(
                f"--nli-model: {name} has no label `entailment`, only {', '.join(labels.values())}."
            )
        self._label = found[0]

    def _windows(self, premise: str, claim: str) -> list[str]:
        """They overlap by half, if the premise is too long to be read with the claim."""
        with self._lock:
            found = self._tokenizer([premise, claim], add_special_tokens=False, return_offsets_mapping=True)
        spans, taken = found["offset_mapping"][0], len(found["input_ids"][1]) + 8
        room = max(self._most - taken, self._most // 2)
        starts = range(0, max(1, len(spans) - room // 2), room // 2) if len(spans) > room else ()
        return [premise[spans[x][0] : spans[min(x + room, len(spans)) - 1][1]] for x in starts] or [premise]

    def __call__(self, premise: str, claims: Sequence[str]) -> list[float]:
        """The probability that each follows from it."""
        pairs = [(at, window) for at, claim in enumerate(claims) for window in self._windows(premise, claim)]
        outputs = self._outputs([x for _, x in pairs], [claims[at] for at, _ in pairs], truncation=True)
        scores = (x for _, found in outputs for x in found.logits.softmax(-1)[:, self._label].tolist())
        best = [0.0] * len(claims)
        for (at, _), score in zip(pairs, scores, strict=True):
            best[at] = max(best[at], score)
        return best


class Embedder(_Local):
    def __init__(self, name: str) -> None:
        super().__init__("--embedder", name, "AutoModel")

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        """`[texts, D]`: the means over tokens, at unit length."""
        sums = [
            (found.last_hidden_state * given["attention_mask"][..., None]).sum(1).cpu().numpy()
            for given, found in self._outputs(texts, truncation=True)
        ]
        x_ND = np.concatenate(sums)
        return x_ND / np.linalg.norm(x_ND, axis=1, keepdims=True)
