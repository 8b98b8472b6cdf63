"""What a run keeps from training, which must be the same in every stage and after every restart."""

import functools
import json
import logging
import os
from typing import Any

from etils import epath

from k3train import storage
from k3train.config.data import DataConfig
from k3train.data import hub, sides, store
from k3train.data.files import InputFile, find_files
from k3train.data.position import VERSION, Position
from k3train.data.source import Source
from k3train.data.splits import ALL, Choice, Splits, files_to_score, find_splits, other_splits
from k3train.data.store import FILES
from k3train.errors import InputError

# How a source's held-out documents are chosen.
NOTHING, CONTENT, NUMBER = "none", "content", "number in "
_AS_BEGUN = "As when it began, this run trains on every split of %s, %s too. A new run would not."

logger = logging.getLogger(__name__)


def _raw_files(path: str) -> list[InputFile]:
    """None of a built-in source, a token store or Megatron data, which no folder of documents can hold."""
    if path.startswith(("task:", "images:")):
        return []
    if not hub.is_hub(path):
        root = storage.as_path(Choice.of(path).path)
        if store.read_manifest(root) or storage.exists(f"{root}.idx"):
            return []
    return files_to_score(path, quietly=True)


class Reserve:
    """`saved` is the data position of the checkpoint that the run goes on from."""

    def __init__(self, config: DataConfig, saved: dict[str, Any] | None = None) -> None:
        old = Position.from_json(saved) if saved else None
        self._config, self.version = config, old.version if old else VERSION
        self._has_begun = old is not None
        self.rules = {key: x.held_out_by for key, x in old.sources.items() if x.held_out_by} if old else {}
        # Once kept out, a file stays out, so that dropping it from `data.validation` changes no batch.
        self.kept_out = set(old.kept_out if old else ())
        self.opened: dict[tuple, Any] = {}  # for the other stages

    @functools.cached_property
    def _validation_files(self) -> list[InputFile]:
        return [file for each in self._config.validation for file in _raw_files(each.path)]

    def files(self, path: str) -> Splits:
        """Those of a source, without any copy of a file that `data.validation` names."""
        if self.version == 1 and Choice.of(path).path == path and not hub.is_hub(path):
            found = Splits(find_files([path]), [])
            if others := other_splits([file.path for file in found.train]):
                logger.warning(_AS_BEGUN, path, others)
        else:
            found = find_splits([path])
        sizes = {file.size for file in found.train} - {0}
        barred = self.kept_out | {file.sampled() for file in self._validation_files if file.size in sizes}
        sizes &= {int(sample.split()[0]) for sample in barred}
        out = {file: own for file in found.train if file.size in sizes and (own := file.sampled()) in barred}
        if len(out) == len(found.train):
            raise InputError(f"data.validation names every file of {path}, which leaves none to train on.")
        if out:
            logger.info("%s: not training on %d file(s) kept for validation.", path, len(out))
        self.kept_out.update(out.values())
        return found._replace(train=[file for file in found.train if file not in out])

    def check_store(self, given: str, root: epath.Path, version: int) -> None:
        """A store cannot leave out a file that went into it."""
        if not (self._validation_files or version < 3) or not storage.exists(root / FILES):
            return
        listed = store.reading(root, lambda: json.loads(storage.read_bytes(root / FILES)))
        if (
            version < 3
            and Choice.of(given).split != ALL
            and (others := other_splits([x["path"] for x in listed]))
        ):
            if not self._has_begun:
                raise InputError(
                    f"The token store {root} was made from every split of its data set, {others} too. "
                    f"Prepare it again to keep them apart. To train on all of it, give '{given}#split={ALL}'."
                )
            logger.warning(_AS_BEGUN, root, others)
        inside = {(os.path.basename(x["path"]), x["bytes"]) for x in listed}
        for file in self._validation_files:
            if (os.path.basename(file.path), file.size) in inside:
                raise InputError(
                    f"data.validation: {file.path} went into the token store {root}, so it would be trained "
                    "on. Prepare the store again without it."
                )

    def sides(self, source: Source, has_validation: bool) -> sides.Sides:
        """What to train on and what to hold out, of a source that does not pack its own rows."""
        if self.version == 1 or (source.draws is None and source.name is None):
            return source.split(self._config.held_out)
        usual = (
            NOTHING if has_validation else CONTENT if source.draws is not None else f"{NUMBER}{source.name}"
        )
        rule = self.rules.setdefault(source.fingerprint, usual)
        if rule == NOTHING or not self._config.held_out:
            return source.split(0)
        if rule.startswith(NUMBER):
            return sides.by_number(source, self._config.held_out, rule.removeprefix(NUMBER))
        if source.draws is None:
            raise InputError(
                "This run holds out documents by their content, which a token store of version 1 or 2 does "
                "not record. Go on with the files themselves, or prepare the store again."
            )
        return sides.by_content(source, self._config.held_out)
