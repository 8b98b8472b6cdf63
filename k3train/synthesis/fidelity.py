"""Whether a rephrasing says what its source says, and nothing else. The cheap checks come first."""

import dataclasses
import re
from collections.abc import Sequence
from typing import NamedTuple

from k3train.errors import InputError
from k3train.synthesis import facts, models
from k3train.synthesis.journal import Reply
from k3train.synthesis.text import sentences, without_markers

OPTIONAL = ("copy", "numbers", "names", "formulas", "entailment")
REASONS = ("error", "cut off", "refusal", "remark", "empty", *OPTIONAL[:-1], "added", "dropped", "judge")
"""In the order of the checks."""
_REFUSAL = re.compile(
    r"\b(i(['’]m| am) (so )?(sorry|unable|not able)"
    r"|i (can['’]?t|cannot|can not|won['’]t|apologi[sz]e)|as an ai\b)",
    re.IGNORECASE,
)
_PREAMBLE = re.compile(
    r"\A(sure|certainly|of course|okay|here(['’]s| is| are)|(the )?(rewritten|rephrased))\b"
    r"[^\n]{0,150}:\s*\n",
    re.IGNORECASE,
)
_REMARK = re.compile(r"\b(rewritten|rephrased|revised|original) (text|version|passage)\b", re.IGNORECASE)
# A near copy has this share of its runs of four words in the source.
_RUN, _MOST_COPIED = 4, 0.8
_FEWEST_WORDS = 4


@dataclasses.dataclass(frozen=True)
class Fidelity:
    nli_model: str = "MoritzLaurer/DeBERTa-v3-base-mnli-fever-anli"
    min_entailment: float = 0.1
    skip: Sequence[str] = ()
    """Some of `OPTIONAL`."""


class Rejection(NamedTuple):
    reason: str
    detail: str = ""


def without_preamble(source: str, text: str) -> str:
    """Such as "Here is the text:"."""
    return text if _PREAMBLE.match(source.lstrip()) else _PREAMBLE.sub("", text).strip()


def _runs(text: str) -> set[tuple[str, ...]]:
    words = re.findall(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+", text.casefold())
    return {tuple(words[at : at + _RUN]) for at in range(max(1, len(words) - _RUN + 1))}


def claims(text: str) -> list[str]:
    """Its sentences. A question or a heading claims nothing, and a fragment goes with its neighbour."""
    found, before = list[str](), ""
    for sentence in sentences(without_markers(text)):
        if facts.is_heading(sentence):
            continue
        is_fragment = len(re.findall(r"[\u3040-\u9fff]|[^\s\u3040-\u9fff]+", sentence)) < _FEWEST_WORDS
        if sentence.endswith(("?", "？")):
            before = sentence
        elif is_fragment and found and not before:
            found[-1] += f" {sentence}"
        else:
            found.append(f"{before} {sentence}".strip() if is_fragment else sentence)
            before = ""
    return found or [" ".join(text.split())]


class Checker:
    def __init__(self, cfg: Fidelity) -> None:
        if unknown := [name for name in cfg.skip if name not in OPTIONAL]:
            raise InputError(f"--skip-checks: {unknown[0]} is not one of {', '.join(OPTIONAL)}.")
        self._cfg, self._nli = cfg, None if "entailment" in cfg.skip else models.Nli(cfg.nli_model)

    def __call__(self, source: str, reply: Reply) -> Rejection | None:
        text = reply.text
        if reply.ending == "error":
            return Rejection("error", text)
        if reply.ending == "length":
            return Rejection("cut off")
        if reply.ending == "content_filter" or (_REFUSAL.search(text[:200]) and not _REFUSAL.search(source)):
            return Rejection("refusal")
        if (remark := _REMARK.search(text)) and not _REMARK.search(source):
            return Rejection("remark", remark[0])
        if not any(map(str.isalnum, text)):
            return Rejection("empty")
        share = len((runs := _runs(text)) & _runs(source)) / len(runs)
        if share >= _MOST_COPIED and "copy" not in self._cfg.skip:
            return Rejection("copy", f"{share:.0%} of it is in the source")
        for lacking in (facts.numbers, facts.names, facts.formulas):
            for how, pair in {"lost": (source, text), "new": (text, source)}.items():
                if lacking.__name__ not in self._cfg.skip and (found := lacking(*pair)):
                    return Rejection(lacking.__name__, f"{how}: {', '.join(found[:10])}")
        for reason, (premise, other) in {"added": (source, text), "dropped": (text, source)}.items():
            if self._nli:
                own = claims(other)
                least, claim = min(zip(self._nli(" ".join(premise.split()), own), own, strict=True))
                if least < self._cfg.min_entailment:
                    return Rejection(reason, f"{least:.2f}: {claim}")
        return None
