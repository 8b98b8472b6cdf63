"""Loss, bits per byte and loss by position, on a whole source or on what a config holds out."""

import dataclasses
from typing import Any

import numpy as np

from k3train.checkpoint.source import open_source
from k3train.config.schema import Config
from k3train.config.vision import VisionConfig
from k3train.console import log
from k3train.data.images.rows import ImagePacking, ImageRows
from k3train.data.loader.corpus import Corpus
from k3train.data.loader.factory import SourceFactory
from k3train.data.loader.holdout import Holdout
from k3train.data.loader.position import Position
from k3train.data.loader.stream import EvalBatches
from k3train.data.sources.base import DataSource, PackedSource
from k3train.errors import InputError
from k3train.evaluation.progress import tracked
from k3train.evaluation.scorer import Scorer, default_batch_size
from k3train.objectives.text.evaluation import accuracy_of, add_accuracy, add_up, figures, mix
from k3train.objectives.text.scores import bucket_ends
from k3train.tokenizers.base import Tokenizer


@dataclasses.dataclass(frozen=True)
class Text:
    """The rows to score from one source."""

    name: str
    rows: EvalBatches
    share: float
    source: DataSource
    is_held_out: bool = False  # from a source that is trained on

    @property
    def fingerprint(self) -> str:
        return self.source.fingerprint


def _most_rows(max_tokens: int, seq_len: int) -> int:
    if max_tokens < seq_len:
        raise InputError(
            f"--max-tokens: {max_tokens} is less than one row of {seq_len}. Raise it, or lower --seq-len."
        )
    return max_tokens // seq_len


def whole_source(
    path: str,
    tokenizer: Tokenizer,
    text_field: str,
    seq_len: int,
    max_tokens: int | None,
    vision: VisionConfig | None = None,
) -> list[Text]:
    if not path:
        raise InputError("--data: the path is empty.")
    packing = ImagePacking(vision, seq_len) if vision else None
    source = SourceFactory(tokenizer, text_field, packing).for_eval(path)
    blocks, _ = source.split(0)
    if blocks.size < 2:
        raise InputError(f"{path} has no token to predict: a document's first is never scored.")
    most = blocks.size if max_tokens is None else _most_rows(max_tokens, seq_len)
    rows = EvalBatches(source, blocks, seq_len=seq_len, batch_size=1, batches=most)
    return [Text(path, rows, 1.0, source)]


def held_out_sources(
    config: Config, tokenizer: Tokenizer, seq_len: int, max_tokens: int | None, saved: Any = None
) -> list[Text]:
    """With no `max_tokens`, as much of each source as training evaluates. `saved` is the run's position."""
    train = config.train
    rows = dataclasses.replace(config, train=dataclasses.replace(train, seq_len=seq_len))
    corpus = Corpus(config.data, tokenizer.vocab_size, tokenizer, rows, Holdout(config.data, saved))
    if not corpus.eval_sets:
        raise InputError(
            f"--held-out: the config holds nothing out: data.held_out is {config.data.held_out:g}. Name some "
            "text with --data PATH."
        )
    usual = max(seq_len, config.eval.batches * train.batch_size * train.seq_len)
    found = corpus.held_out(seq_len=seq_len, batch_size=1, batches=_most_rows(max_tokens or usual, seq_len))
    return [
        Text(item.name, found[item.name], float(item.share), item.source, item.is_held_out)
        for item in corpus.eval_sets
    ]


def shuffle_images(texts: list[Text]) -> None:
    if not (found := [text.source for text in texts if isinstance(text.source, ImageRows)]):
        raise InputError("--shuffle-images: the data has no images.")
    for source in found:
        source.shuffled = True


def check_unchanged(texts: list[Text], run: str, config: Config, tokenizer: Tokenizer) -> None:
    """Other text splits otherwise, so its held-out part may hold documents that the run trained on."""
    saved = open_source(run).metadata().progress["data"]
    if any(isinstance(x.source, PackedSource) and x.source.seq_len != config.train.seq_len for x in texts):
        texts = held_out_sources(config, tokenizer, config.train.seq_len, None, saved)  # As packed then.
    known = Position.from_json(saved).sources
    if changed := [text.name for text in texts if text.is_held_out and text.fingerprint not in known]:
        raise InputError(
            f"--held-out: {', '.join(changed)} is no longer the text that {run} was trained on. To score "
            "today's held-out part anyway, name the config: --held-out W/config.yaml."
        )


def _by_position(mixed: np.ndarray, counts: np.ndarray, seq_len: int) -> list[dict[str, Any]]:
    ends = bucket_ends(seq_len)
    return [
        {"first": after + 1, "last": min(end, seq_len), "tokens": int(counts[i]), **figures(mixed[:, i])}
        for i, (after, end) in enumerate(zip([0, *ends[:-1]], ends, strict=True))
        if counts[i]
    ]


def score_texts(scorer: Scorer, texts: list[Text], seq_len: int, batch_size: int | None) -> dict[str, Any]:
    """The fields of `k3train eval --json`. Several sources are weighed by their shares, as in training."""
    size = scorer.fit(min(batch_size or default_batch_size(seq_len), max(text.rows.rows for text in texts)))
    sums, accuracy = {}, {}
    for text in texts:
        rows = text.rows.in_batches_of(size)
        results = list(tracked(scorer.run(rows.batch, len(rows), size, seq_len), len(rows), text.name))
        if (own := add_up(results))[1].any():
            sums[text.name] = own
            if text.source.has_answers and "answers" in results[0]:
                accuracy[text.name] = accuracy_of(results)
    if not sums:
        names = ", ".join(text.name for text in texts)
        raise InputError(f"{names} has no token to predict: a document's first is never scored.")
    shares = {text.name: text.share for text in texts}
    mixed, total = mix(sums, shares), np.sum(list(sums.values()), axis=0)
    if not np.isfinite(total).all():
        log.warning("The loss is not finite.")
    overall = figures(mixed)
    by_source = {name: figures(own) | {"tokens": int(own[1].sum())} for name, own in sums.items()}
    add_accuracy(overall, by_source, accuracy, shares)
    return overall | {
        "tokens": int(total[1].sum()),
        "bytes": int(total[2].sum()),
        "seq_len": seq_len,
        "by_position": _by_position(mixed, total[1], seq_len),
        "sources": by_source,
    }
