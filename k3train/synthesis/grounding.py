"""The user's documents, as passages that tasks are written from."""

import collections
from collections.abc import Sequence

import numpy as np

from k3train.data.formats.documents import read_documents
from k3train.data.formats.files import InputFile
from k3train.errors import InputError
from k3train.synthesis.growth import Embed
from k3train.synthesis.tasks import Slot
from k3train.synthesis.text import passages

CHARACTERS, MOST_PASSAGES = 1000, 200_000
_NEAREST = 5
# Of the nearest passage's similarity. A concept's tasks take turns among those that reach it.
_NEAR_ENOUGH = 0.8


def read_passages(files: Sequence[InputFile], text_field: str, skip_bad: bool) -> dict[str, str]:
    """Each with where it is from."""
    found: dict[str, str] = {}
    for batch in read_documents(files, text_field, skip_bad=skip_bad):
        for text, origin in zip(batch.texts, batch.origins, strict=True):
            found |= dict.fromkeys(passages(text, CHARACTERS), origin.where)
            if len(found) > MOST_PASSAGES:
                raise InputError(f"--documents: they make more than {MOST_PASSAGES:,} passages. Give fewer.")
    if not found:
        raise InputError("--documents: they hold no text.")
    return found


def ground(slots: Sequence[Slot], before: Sequence[Slot], sources: dict[str, str], embed: Embed) -> None:
    """Gives each slot one of the passages that are nearest to its concepts."""
    texts, turns = list(sources), collections.Counter(x["concepts"][0] for x in before)
    x_ND = embed(texts)
    for slot, query_D in zip(slots, embed([", ".join(x["concepts"]) for x in slots]), strict=True):
        near = x_ND @ query_D
        best, *others = np.argsort(-near, kind="stable")[:_NEAREST]
        chosen = [best, *(x for x in others if near[x] >= _NEAR_ENOUGH * near[best])]
        text = texts[chosen[turns[slot["concepts"][0]] % len(chosen)]]
        turns[slot["concepts"][0]] += 1
        slot |= {"passage": text, "source": sources[text]}
