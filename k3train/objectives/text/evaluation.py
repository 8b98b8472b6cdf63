"""Loss, bits per byte and accuracy on each source's held-out documents, and on each validation set."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from k3train.config.schema import Config
from k3train.data.batch import Batch
from k3train.data.loader.corpus import Corpus
from k3train.execution.model import Model
from k3train.objectives.batches import HostRows
from k3train.objectives.text.scores import eval_step
from k3train.optim.recipe import Arrays
from k3train.tokenizers.base import Tokenizer


def byte_counts(tokenizer: Tokenizer, vocab_size: int) -> np.ndarray:
    """The bytes that each of the model's ids stands for."""
    return np.pad(tokenizer.token_bytes, (0, vocab_size - tokenizer.vocab_size))


def run_batches(step: Callable[..., Arrays], batches: Iterable[Batch]) -> Iterator[dict[str, np.ndarray]]:
    """Each batch's results. The next batch is read while the devices work."""
    waiting = iter(batches)
    batch = next(waiting, None)
    while batch is not None:
        running, batch = step(batch), next(waiting, None)
        yield jax.device_get(running)


def add_up(results: Iterable[dict[str, np.ndarray]]) -> np.ndarray:
    """`[3, buckets]`: the loss, the targets and their bytes. There must be at least one result."""
    parts = (np.array([found[name] for name in ("loss", "targets", "bytes")], float) for found in results)
    return sum(parts, next(parts))


def _weights(names: Collection[str], shares: Mapping[str, float]) -> list[float]:
    """Validation sets have no share. If there is nothing else, they count equally."""
    own = [shares[name] for name in names]
    return own if any(own) else [1.0] * len(own)


def mix(sums: Mapping[str, np.ndarray], shares: Mapping[str, float]) -> np.ndarray:
    """The sums of text that is drawn from the sources in these shares."""
    pairs = zip(_weights(sums, shares), sums.values(), strict=True)
    return np.sum([weight * own / own[1].sum() for weight, own in pairs], axis=0)


def figures(sums: np.ndarray) -> dict[str, float]:
    """From the sums of all buckets, or of one."""
    loss, targets, size = sums.reshape(3, -1).sum(1).tolist()
    return {"loss": loss / targets, "bits_per_byte": loss / math.log(2) / size if size else math.nan}


def accuracy_of(results: list[dict[str, np.ndarray]]) -> float:
    wrong, answers = (sum(int(each[key]) for each in results) for key in ("wrong", "answers"))
    return 1 - wrong / answers


def add_accuracy(
    overall: dict, by_source: dict, accuracy: Mapping[str, float], shares: Mapping[str, float]
) -> None:
    """Overall, of the sources that have answers."""
    for name, right in accuracy.items():
        by_source[name]["accuracy"] = right
    if accuracy:
        overall["accuracy"] = float(np.average([*accuracy.values()], weights=_weights(accuracy, shares)))


def evaluate(corpus: Corpus, config: Config, model: Model, rows: HostRows) -> dict[str, Any]:
    """The fields of a row of `metrics.jsonl`. The overall figures weigh the sources as the mixture does."""
    sources = corpus.held_out(
        seq_len=config.train.seq_len, batch_size=config.train.batch_size, batches=config.eval.batches
    )
    token_bytes = byte_counts(corpus.tokenizer, config.model.vocab_size)
    evaluated, sums, accuracy = {item.name: item for item in corpus.eval_sets}, {}, {}
    for name, held_out in sources.items():
        batches = (rows.place([held_out.batch(i, own) for own in rows.slices]) for i in range(len(held_out)))
        among = corpus.tokenizer.vocab_size if evaluated[name].source.has_answers else None
        results = list(run_batches(lambda x, n=among: eval_step(model, x, token_bytes, n), batches))
        if (own := add_up(results))[1].any():
            sums[name] = own
            if among:
                accuracy[name] = accuracy_of(results)
    if not sums:
        return {}
    shares = {name: float(item.share) for name, item in evaluated.items()}
    overall, by_source = figures(mix(sums, shares)), {name: figures(own) for name, own in sums.items()}
    add_accuracy(overall, by_source, accuracy, shares)
    return {f"eval_{name}": x for name, x in overall.items()} | {"eval_sources": by_source}
