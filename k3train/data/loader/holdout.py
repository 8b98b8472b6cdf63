"""What a run keeps from training, which must be the same in every stage and after every restart."""

import contextlib
import functools
import json
import os
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from etils import epath

from k3train import storage
from k3train.config.data import DataConfig
from k3train.console import log
from k3train.data.formats import hub
from k3train.data.formats.files import InputFile, find_files
from k3train.data.formats.splits import (
    ALL,
    DatasetPath,
    Splits,
    files_to_score,
    find_splits,
    other_splits,
)
from k3train.data.loader.position import VERSION, Position
from k3train.data.sources import hash_split, store
from k3train.data.sources.base import DataSource, PackedSource
from k3train.data.sources.spans import Split
from k3train.errors import InputError

# How a source's held-out documents are chosen.
NOTHING, CONTENT, NUMBER, PLACE = "none", "content", "number in ", "place"
_STILL_UNSPLIT = "As when it began, this run trains on every split of %s, %s too. A new run would not."


Files: TypeAlias = list[InputFile] | epath.Path
"""Files, or the token store that lists them."""


def _eval_files(path: str) -> Files:
    """No file for a built-in source or Megatron data."""
    if path.startswith(("task:", "images:")):
        return []
    if found := store.find(path, store.VALIDATION):
        return found[0]
    if not hub.is_hub(path) and storage.exists(f"{storage.as_path(path)}.idx"):
        return []
    return files_to_score(path, quietly=True)


def _files_of(origin: Files) -> list[InputFile]:
    if isinstance(origin, list):
        return origin
    if not storage.exists(origin / store.FILES):
        return []
    listed = store.reading(origin, lambda: json.loads(storage.read_bytes(origin / store.FILES)))
    return [InputFile(x["path"], x["bytes"], "") for x in listed]


def _shared(files: Iterable[InputFile], others: Iterable[InputFile]) -> list[InputFile]:
    """By name and size, which is all that a store records."""
    known = {(os.path.basename(file.path), file.size) for file in others if file.size}
    return [file for file in files if (os.path.basename(file.path), file.size) in known]


class Holdout:
    """Keeps validation files and held-out documents out of training.

    `saved` is the data position of the checkpoint that the run goes on from.
    """

    def __init__(self, config: DataConfig, saved: dict[str, Any] | None = None) -> None:
        old = Position.from_json(saved) if saved else None
        self._config, self.version = config, old.version if old else VERSION
        self._saved = old.sources if old else {}
        self.rules = {key: x.held_out_by for key, x in old.sources.items() if x.held_out_by} if old else {}
        # Once kept out, a file stays out, so that dropping it from `data.validation` changes no batch.
        self.kept_out = set(old.kept_out if old else ())
        self.opened: dict[tuple, Any] = {}  # sources, for the other stages
        self.origins: dict[str | None, tuple[Files, Files]] = {}  # of what is trained on, and evaluated

    @functools.cached_property
    def _validation(self) -> list[Files]:
        return [_eval_files(each.path) for each in self._config.validation]

    def _has_read(self, name: str, source: DataSource) -> bool:
        """Whether the saved position has the source. The fingerprint of packed rows changes with seq_len."""
        names = (x.name for x in self._saved.values() if not x.held_out_by)
        return source.fingerprint in self._saved or (isinstance(source, PackedSource) and name in names)

    def _without_validation(self, path: str, files: list[InputFile]) -> list[InputFile]:
        """Without any copy of a file that `data.validation` names, or that went into a store it names."""
        sizes, named = {file.size for file in files} - {0}, list[InputFile]()
        for origin in self._validation:
            named += origin if isinstance(origin, list) else _shared(files, _files_of(origin))
        excluded = self.kept_out | {file.sampled() for file in named if file.size in sizes}
        sizes &= {int(sample.split()[0]) for sample in excluded}
        out = {file: own for file in files if file.size in sizes and (own := file.sampled()) in excluded}
        if len(out) == len(files):
            raise InputError(f"data.validation names every file of {path}, which leaves none to train on.")
        if out:
            log.info("%s: not training on %d file(s) kept for validation.", path, len(out))
        self.kept_out.update(out.values())
        return [file for file in files if file not in out]

    def unsplit_source(self, name: str, path: str, read: Callable[..., DataSource]) -> DataSource | None:
        """Every file of the path, if that is a source which a run of version 1 has already read."""
        if self.version > 1 or DatasetPath.of(path).path != path or hub.is_hub(path):
            return None
        with contextlib.suppress(InputError):  # What the splits hold of it will be reported.
            source = read(path, files := self._without_validation(path, find_files([path])))
            if self._has_read(name, source):
                if others := other_splits([file.path for file in files]):
                    log.warning(_STILL_UNSPLIT, path, others)
                self.origins[path] = files, []
                return source
        return None

    def files(self, path: str) -> Splits:
        train, validation = find_splits([path])
        self.origins[path] = found = Splits(self._without_validation(path, train), validation)
        return found

    def check_store(
        self, name: str, given: str, root: epath.Path, manifest: dict[str, Any], source: DataSource
    ) -> None:
        """A store cannot leave out a file that went into it."""
        self.origins[given] = root, root / store.VALIDATION if manifest.get("validation") else []
        may_be_mixed = manifest["version"] < 3 and DatasetPath.of(given).split != ALL
        inside = _files_of(root) if may_be_mixed or self._validation else []
        if may_be_mixed and (others := other_splits([file.path for file in inside])):
            if not self._has_read(name, source):
                raise InputError(
                    f"The token store {root} was made from every split of its data set, {others} too. "
                    f"Prepare it again to keep them apart. To train on all of it, give '{given}#split={ALL}'."
                )
            log.warning(_STILL_UNSPLIT, root, others)
        if both := _shared((file for origin in self._validation for file in _files_of(origin)), inside):
            raise InputError(
                f"data.validation: {both[0].path} went into the token store {root}, so it would be trained "
                "on. Prepare the store again without it."
            )

    def check_apart(self, path: str | None) -> None:
        """No other source, of this stage or an earlier one, may train on this one's validation split."""
        others = {other: own[0] for other, own in self.origins.items() if other != path}
        scored = _files_of(self.origins[path][1]) if others and path in self.origins else []
        for other, trained in others.items() if scored else ():
            if both := _shared(scored, _files_of(trained)):
                raise InputError(
                    f"data.sources: {other} trains on {both[0].path}, which {path} evaluates. Leave it out, "
                    "or train on both splits as one source, with #split=train+validation after its folder."
                )

    def split(self, name: str, source: DataSource, has_validation: bool) -> Split:
        """By the rule that the run began with. Built-in sources, and those that pack rows, have their own."""
        if self.version == 1:
            if not self._has_read(name, source):
                self.rules.setdefault(source.fingerprint, NOTHING if has_validation else PLACE)
            return source.split(0 if self.rules.get(source.fingerprint) == NOTHING else self._config.held_out)
        if source.hashes is None and source.name is None:
            return source.split(self._config.held_out)
        by_hash = CONTENT if source.hashes is not None else f"{NUMBER}{source.name}"
        rule = self.rules.setdefault(source.fingerprint, NOTHING if has_validation else by_hash)
        if rule == NOTHING or not self._config.held_out:
            return source.split(0)
        if rule.startswith(NUMBER):
            return hash_split.by_number(source, self._config.held_out, rule.removeprefix(NUMBER))
        if source.hashes is None:
            raise InputError(
                "This run holds out documents by their content, which a token store of version 1 or 2 does "
                "not record. Go on with the files themselves, or prepare the store again."
            )
        return hash_split.by_content(source, self._config.held_out)
