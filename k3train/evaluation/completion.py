"""Generated text, cut at the first of some strings."""

from collections.abc import Sequence
from typing import Any

from k3train.execution.model import Model
from k3train.inference.generation import stream
from k3train.tokenizers.base import Tokenizer
from k3train.tokenizers.text_stream import TextStream


def _first_stop(text: str, stops: Sequence[str]) -> int | None:
    return min((text.index(stop) for stop in stops if stop in text), default=None)


def complete(
    model: Model, tokenizer: Tokenizer, prompts: Sequence[list[int]], stops: Sequence[str], **sampling: Any
) -> list[str]:
    """One batch. It ends as soon as every text has reached one of `stops` or the end of its document."""
    streams, settled = [TextStream(tokenizer, after=prompt) for prompt in prompts], [""] * len(prompts)
    texts, going = [""] * len(prompts), set(range(len(prompts)))
    for ids in stream(
        model, prompts, stop_ids=(tokenizer.eos_id,), vocab_size=tokenizer.vocab_size, **sampling
    ):
        for row in sorted(going):
            if (token := ids[row]) is None:
                going.remove(row)
                continue
            settled[row] += streams[row].add(token)
            text = settled[row] + streams[row].held()
            end = _first_stop(text, stops)
            texts[row] = text[:end]
            if end is not None:
                going.remove(row)
        if not going:
            break
    return texts
