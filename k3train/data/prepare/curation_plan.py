"""What curation's driver and its workers share: the settings, the units of work, and their files."""

import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

from etils import epath

from k3train import storage
from k3train.data.formats.documents import ORIGINAL_HASH, Derived

# In the order in which they run: the classifier is the dearest, so it sees the fewest documents.
STAGES = ("repetition", "prose", "exact", "minhash", "classifier")
MINHASH_BUCKETS = 14


@dataclasses.dataclass(frozen=True)
class Curation:
    stages: tuple[str, ...]
    classifier: str | None = None  # FILE.py:FUNCTION, from a list of texts to their scores
    min_score: float = 0.5

    def identity(self) -> dict[str, Any]:
        """What decides the result."""
        identity: dict[str, Any] = {"stages": [stage for stage in STAGES if stage in self.stages]}
        if self.classifier:
            file, _, function = self.classifier.rpartition(":")
            code = hashlib.sha256(Path(file).read_bytes()).hexdigest()[:32]
            identity["classifier"] = {"code": code, "function": function, "min_score": self.min_score}
        return identity


class WorkUnit(NamedTuple):
    """One process's share of one step of a stage."""

    curation: Curation
    stage: str
    step: str
    rank: int
    ranks: int
    source: str  # the folder of parts to read
    folder: str  # the stage's own


def part_path(folder: epath.PathLike, rank: int) -> epath.Path:
    return storage.as_path(folder) / "parts" / f"{rank:06d}.jsonl"


def as_line(text: str) -> bytes:
    own = {ORIGINAL_HASH: text.original} if isinstance(text, Derived) else {}
    return json.dumps({"text": text, **own}, ensure_ascii=False).encode() + b"\n"
