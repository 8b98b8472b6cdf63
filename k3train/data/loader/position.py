"""What a checkpoint records about the data, and whether a run may go on from it."""

import dataclasses
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from k3train.console import log
from k3train.data.loader.order import Phase
from k3train.errors import InputError

# Covers the order of rows as well as the fields: any change to either needs a new version. A run keeps the
# version that it began with. In version 1 evenly spread blocks are held out, and every file of a folder is
# data unless its source has a `held_out_by`.
VERSION = 2


@dataclasses.dataclass(frozen=True)
class SourcePosition:
    name: str
    share: Fraction  # 0 for a source that has left the mixture, and may return
    history: tuple[Phase, ...] = ()
    rows: int = 0  # read in the present phase
    held_out_by: str = ""  # as `k3train.data.loader.holdout` names it; empty if the source itself decides


@dataclasses.dataclass(frozen=True)
class Position:
    """The settings of the present phase, and how much of each source has been read."""

    tokenizer: str
    held_out: float
    batch_size: int
    seq_len: int
    seed: int
    sources: dict[str, SourcePosition]  # by fingerprint
    first_batch: int = 0  # of the present phase
    next_batch: int = 0
    version: int = VERSION
    kept_out: tuple[str, ...] = ()  # samples of the files in sources' folders that are not trained on

    def tokens_read(self, fingerprint: str) -> int:
        source = self.sources[fingerprint]
        return source.rows * self.seq_len + sum(phase.rows * phase.seq_len for phase in source.history)

    def to_json(self) -> dict[str, Any]:
        sources = [
            {
                "name": source.name,
                "fingerprint": fingerprint,
                "share": str(source.share),
                "tokens_read": self.tokens_read(fingerprint),
                "rows": source.rows,
                "history": [phase._asdict() for phase in source.history],
                **({"held_out_by": source.held_out_by} if source.held_out_by else {}),
            }
            for fingerprint, source in self.sources.items()
        ]
        values = vars(self) | {"sources": sources, "kept_out": list(self.kept_out)}
        return {name: value for name, value in values.items() if value or name != "kept_out"}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Position":
        if saved.get("version") not in (1, VERSION):
            raise InputError(
                f"The checkpoint's data position has version {saved.get('version')}, and this k3train reads "
                f"up to {VERSION}. Resume with the k3train that wrote it."
            )
        sources = {
            s["fingerprint"]: SourcePosition(
                s["name"],
                Fraction(s["share"]),
                tuple(Phase(**phase) for phase in s["history"]),
                s["rows"],
                s.get("held_out_by", ""),
            )
            for s in saved["sources"]
        }
        values: dict[str, Any] = {"sources": sources, "kept_out": tuple(saved.get("kept_out", ()))}
        # Under DPO, the reference's log-probabilities are saved beside it.
        return cls(**{name: x for name, x in saved.items() if name != "reference"} | values)


def _changes(old: Position, new: Position) -> Iterator[str]:
    for name in ("batch_size", "seq_len", "seed"):
        if getattr(old, name) != getattr(new, name):
            yield f"train.{name} was {getattr(old, name)} and is now {getattr(new, name)}"
    gone = {s.name: key for key, s in old.sources.items() if s.share and key not in new.sources}
    for key, source in new.sources.items():
        if key in old.sources:
            if (share := old.sources[key].share) != source.share:
                yield f"{source.name} had weight {float(share):.4%} and now has {float(source.share):.4%}"
        elif source.name in gone:
            read = old.tokens_read(gone.pop(source.name))
            yield f"the content of {source.name} has changed, after {read:,} of its tokens were read"
            if set(new.kept_out) - set(old.kept_out):
                yield "data.validation now takes files from a source, which may have been trained on"
        else:
            yield f"{source.name} is a new source"
    for name, key in gone.items():
        yield f"{name} is no longer a source, after {old.tokens_read(key):,} of its tokens were read"


def resume_position(old: Position, new: Position, allow_change: bool, planned: bool = False) -> Position:
    """Where a run with the settings of `new` stands, given the checkpoint's `old`, or the last stage's."""
    if old.version != new.version:
        raise ValueError(f"The data must be opened for this position, whose version is {old.version}.")
    if old.tokenizer != new.tokenizer:
        raise InputError(
            f"data.tokenizer: the checkpoint was trained with {old.tokenizer}, not {new.tokenizer}, and its "
            "ids would change meaning. Restore the tokenizer, or use a new workdir."
        )
    if old.held_out != new.held_out:
        raise InputError(
            f"data.held_out was {old.held_out} and is now {new.held_out}, which would mix trained and "
            "held-out text. Restore it, or use a new workdir."
        )
    changes = "".join(f"\n  {change}" for change in _changes(old, new))
    if not changes:
        return old
    if not (allow_change or planned):
        raise InputError(
            f"The data is not what the checkpoint was trained on:{changes}\nUndo that, or set "
            "data.allow_change=true to go on from the checkpoint's counts: unchanged sources then continue "
            "with their unread text, and new or edited ones start from their beginning."
        )
    if not planned:
        log.warning("Going on from the checkpoint's counts, as data.allow_change asks:%s", changes)
    sources = dict(new.sources)
    for key, source in old.sources.items():
        history = source.history + ((Phase(source.rows, old.seq_len, old.seed),) if source.rows else ())
        now = sources.get(key, dataclasses.replace(source, share=Fraction(0), rows=0))
        sources[key] = dataclasses.replace(now, history=history)
    return dataclasses.replace(new, sources=sources, first_batch=old.next_batch, next_batch=old.next_batch)
