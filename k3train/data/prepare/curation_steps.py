"""The work of each curation stage, done by datatrove. Only worker processes import this."""

import functools
import json
import math
import os
import runpy
import sys
from collections.abc import Callable, Iterator, Sequence

import regex
from datatrove.data import Document
from datatrove.pipeline import dedup
from datatrove.pipeline.base import PipelineStep
from datatrove.pipeline.filters import GopherQualityFilter, GopherRepetitionFilter
from datatrove.pipeline.filters.base_filter import BaseFilter
from datatrove.utils.logging import logger
from datatrove.utils.word_tokenizers import WordTokenizer

from k3train.data.prepare.curation_plan import MINHASH_BUCKETS, WorkUnit, part_path
from k3train.errors import InputError

logger.disable("datatrove")
# Standard output is for --json, and a user's classifier may print.
os.dup2(sys.stderr.fileno(), sys.stdout.fileno())


class _Words(WordTokenizer):
    """Splits at white space and around Han characters, where datatrove's default needs spaCy."""

    _WORD = regex.compile(r"\p{Han}|[^\s\p{Han}]+")

    def word_tokenize(self, text: str) -> list[str]:
        return self._WORD.findall(text)

    def sent_tokenize(self, text: str) -> list[str]:
        return [text]

    def span_tokenize(self, text: str) -> list[tuple[int, int]]:
        return [(0, len(text))]


@functools.cache
def _load_classifier(name: str) -> Callable[[list[str]], Sequence[float]]:
    file, _, function = name.rpartition(":")
    sys.path.insert(0, os.path.dirname(os.path.abspath(file)))
    return runpy.run_path(file)[function]


class _Classifier(BaseFilter):
    name = "classifier"

    def __init__(self, function: str, min_score: float) -> None:
        super().__init__(batch_size=64)
        self._function, self._min_score = function, min_score

    def filter(self, doc: Document) -> bool | tuple[bool, str]:
        return self.filter_batch([doc])[0]

    def filter_batch(self, batch: list[Document]) -> list[bool | tuple[bool, str]]:
        try:
            scores = [float(score) for score in _load_classifier(self._function)([doc.text for doc in batch])]
        except Exception as error:  # The user's own code.
            raise InputError(f"--classifier: {self._function} failed with {error!r}.") from None
        if len(scores) != len(batch) or any(map(math.isnan, scores)):
            raise InputError(
                f"--classifier: {self._function} must return one number for each text it is given."
            )
        return [score >= self._min_score for score in scores]


def _content(doc: Document) -> bytes:
    return doc.text.encode()


def _pipeline_step(unit: WorkUnit) -> PipelineStep:
    signatures, matches, clusters = (
        f"{unit.folder}/{name}" for name in ("signatures", "matches", "clusters")
    )
    exact, minhash = dedup.ExactDedupConfig(_content), dedup.MinhashConfig(num_buckets=MINHASH_BUCKETS)
    steps: dict[str, Callable[[], PipelineStep]] = {
        "repetition filter": lambda: GopherRepetitionFilter(language=_Words()),
        "prose filter": lambda: GopherQualityFilter(language=_Words()),
        "exact sign": lambda: dedup.ExactDedupSignature(signatures, exact),
        "exact match": lambda: dedup.ExactFindDedups(signatures, matches, exact, lines_to_buffer=4096),
        "exact filter": lambda: dedup.ExactDedupFilter(matches, exact),
        "minhash sign": lambda: dedup.MinhashDedupSignature(signatures, minhash, language=_Words()),
        "minhash match": lambda: dedup.MinhashDedupBuckets(
            signatures, matches, config=minhash, lines_to_buffer=4096
        ),
        "minhash cluster": lambda: dedup.MinhashDedupCluster(
            matches, clusters, minhash, lines_to_buffer=4096
        ),
        "minhash filter": lambda: dedup.MinhashDedupFilter(clusters),
        "classifier filter": lambda: _Classifier(str(unit.curation.classifier), unit.curation.min_score),
    }
    return steps[f"{unit.stage} {unit.step}"]()


def run_step(unit: WorkUnit) -> dict[str, int]:
    """How many documents the step read, and how many of those it removed."""
    read = kept = 0

    def documents() -> Iterator[Document]:
        nonlocal read
        with part_path(unit.source, unit.rank).open("rb") as part:
            for line in part:
                read += 1
                yield Document(json.loads(line)["text"], str(read), metadata={"line": line})

    data = documents() if unit.step in ("sign", "filter") else None
    output = _pipeline_step(unit).run(data, unit.rank, unit.ranks)
    if unit.step != "filter":
        return {}
    path = part_path(unit.folder, unit.rank)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as part:
        for document in output:
            part.write(document.metadata["line"])
            kept += 1
    return {"documents": read, "removed": read - kept}
