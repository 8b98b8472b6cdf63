"""Which files of a data set are trained on, and which are evaluated, by its card, its names or the user."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from k3train.console import log
from k3train.data.formats import cards, split_names
from k3train.data.formats.files import InputFile, each_once, files_at, resolved
from k3train.data.formats.split_names import KEYWORDS, TEST, TRAIN, VALIDATION, is_data, split_of
from k3train.errors import InputError

ALL = "all"
_OPTION = re.compile(r"[#&](config|split)=([^#&/]*)$")
_NAMES_SHOWN = 3


class DatasetPath(NamedTuple):
    """A path, and the `#config=` and `#split=` after it."""

    path: str
    config: str | None = None
    split: str | None = None

    @classmethod
    def of(cls, given: str) -> "DatasetPath":
        options = {}
        while not os.path.lexists(given) and (found := _OPTION.search(given)):
            options[found[1]], given = found[2], given[: found.start()]
        return cls(given, **options)


class Splits(NamedTuple):
    train: list[InputFile]
    validation: list[InputFile]


def _common_folder(paths: Collection[str]) -> str:
    return os.path.commonprefix(list(paths)).rpartition("/")[0]


class _Dataset:
    """Files under their names relative to `root`, and their splits. `unnamed` is as for `group_by_split`."""

    def __init__(
        self, given: str, root: str, files: Mapping[str, InputFile], unnamed: str | None = None
    ) -> None:
        self.given, self.wanted, self.files, self._unnamed = given, DatasetPath.of(given), files, unnamed
        self.is_file, self.is_declared = len(files) == 1, False
        self.splits = {TRAIN: list(files)} if self.wanted.split == ALL else self._find_splits(root)

    @classmethod
    def at(cls, given: str, outside: str | None = None) -> "_Dataset":
        root = resolved(path := DatasetPath.of(given).path)
        found = files_at(root, path, outside)
        if not all(file.path.startswith(root.rstrip("/") + "/") for file in found):
            root = _common_folder([file.path for file in found])
        return cls(given, root, {file.path.removeprefix(root).lstrip("/"): file for file in found})

    def _find_splits(self, root: str) -> dict[str, list[str]]:
        script = re.split("@|--", os.path.basename(os.path.abspath(root)))[0] + ".py"
        names, card = (
            split_names.without_metadata(cards.without_saved_state(self.files)),
            self.files.get(cards.CARD),
        )
        if card and any(map(is_data, names)):
            names = [name for name in names if name != script]
        if (index := self.files.get("dataset_dict.json")) and not self.wanted.config:
            declared = cards.from_dictionary(index, names)
        else:
            names = names or list(self.files) * self.is_file
            declared = cards.from_card(self.given, card, names, self.wanted.config)
        if None in declared:
            has_card = card is not None and cards.has_front_matter(card)
            return split_names.group_by_split(declared[None], self.files, has_card, self._unnamed)
        self.is_declared = True
        return {str(split): own for split, own in declared.items() if own}

    def of_kind(self, kind: str) -> list[str]:
        own = [kind] if kind in self.splits else [x for x in self.splits if KEYWORDS.get(x) == kind]
        return self.splits[own[0]] if own else []

    def chosen(self, kind: str) -> list[str]:
        """The splits that the path asks for; or else that of `kind`; or else the only one."""
        is_described = self.is_declared or cards.CARD in self.files
        if self.wanted.split not in (None, ALL):
            parts = {x: self.splits.get(x) or self.of_kind(x) for x in str(self.wanted.split).split("+")}
            if all(parts.values()):
                return [name for own in parts.values() for name in own]
            kind = next(split for split, own in parts.items() if not own)
        elif found := self.of_kind(kind):
            return found
        elif len(self.splits) == 1 and not (kind == TRAIN and is_described and split_of(*self.splits)):
            return next(iter(self.splits.values()))
        if not self.splits:
            raise InputError(f"{self.given} holds no data, only {_some(list(self.files))}.")
        raise InputError(
            f"{self.given} has no split {kind!r}, only {', '.join(self.splits)}. Name the one to use with "
            f"#split=NAME after the path, or take every file with #split={ALL}."
        )


def _some(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")


def _log_splits(given: str, train: Sequence[str], validation: Sequence[str], left: Sequence[str]) -> None:
    if validation or left:
        parts = {"training on": train, "evaluating on": validation, "leaving alone": left}
        log.info("%s: %s.", given, "; ".join(f"{verb} {_some(x)}" for verb, x in parts.items() if x))


def _for_training(found: _Dataset, shown: Collection[InputFile] | None = None) -> Splits:
    train = found.chosen(TRAIN)
    validation = found.of_kind(VALIDATION)
    # A card may list a file under several splits.
    if found.wanted.split is None and train != validation:
        others = {*validation, *found.of_kind(TEST)} if len(found.splits) > 1 else set()
        train = [name for name in train if name not in others] or train
    if set(validation) & set(train):
        validation = []
    parts = train, validation, sorted(found.files.keys() - {*train, *validation})
    _log_splits(found.given, *([x for x in own if shown is None or found.files[x] in shown] for own in parts))
    return Splits(*([found.files[name] for name in own] for own in (train, validation)))


def _as_one_folder(inputs: Sequence[str], outside: str | None) -> dict[str, Splits]:
    """Those inputs whose splits follow from taking all for one folder, since a shell expands `data/*`."""
    listed = {given: files_at(resolved(given), given, outside) for given in inputs}
    found = each_once(file for own in listed.values() for file in own)
    paths = {x.path if "://" in x.path else os.path.abspath(x.path): x for x in found}
    if (root := _common_folder(paths)).rpartition(":")[2].strip("/"):
        files = {path[len(root) + 1 :]: file for path, file in paths.items()}
    else:  # They have nothing in common, and `/home/dev` is no split.
        files = {
            f"{i}/{file.path.removeprefix(resolved(given).rpartition('/')[0]).lstrip('/')}": file
            for i, (given, own) in enumerate(listed.items())
            for file in own
        }
    whole = _Dataset(root or "The inputs", root, files, unnamed=TRAIN)  # The user named them.
    trained = {files[name] for name in whole.chosen(TRAIN)}
    settled = {
        given: own
        for given, own in listed.items()
        if whole.is_declared
        or len(own) == 1
        or trained.isdisjoint(own)
        or split_of(os.path.basename(given.rstrip("/"))) in (VALIDATION, TEST)
    }  # Each of the others is a folder with splits of its own.
    groups = [set(group) for group in _for_training(whole, {x for own in settled.values() for x in own})]
    return {
        given: Splits(*([x for x in own if x in group] for group in groups)) for given, own in settled.items()
    }


def find_splits(inputs: Sequence[str], outside: str | None = None) -> Splits:
    """The files to train on and to evaluate on, input by input and by name within each."""
    plain = [given for given in inputs if DatasetPath.of(given).path == given]
    settled = _as_one_folder(plain, outside) if len(plain) > 1 else {}
    found = [settled.get(given) or _for_training(_Dataset.at(given, outside)) for given in inputs]
    train = each_once(file for own in found for file in own.train)
    validation = [file for own in found for file in own.validation]
    return Splits(train, each_once([*train, *validation])[len(train) :])


def other_splits(paths: Sequence[str]) -> str:
    """Names the validation and test files among data that was taken whole. Empty if there are none."""
    root = _common_folder(paths)
    named = split_names.named_splits(
        [name for path in paths if is_data(name := path[len(root) :].lstrip("/"))]
    )
    others = [name for name in named if named[name] in (VALIDATION, TEST)]
    return _some(others) if others and TRAIN in named.values() else ""


def files_to_score(given: str, quietly: bool = False) -> list[InputFile]:
    """Of a data set with several splits, those of `validation`."""
    found = _Dataset.at(given)
    names = found.chosen(VALIDATION)
    if len(found.splits) > 1 and not quietly:
        log.info("%s: evaluating on %s.", given, _some(names))
    return each_once(found.files[name] for name in names)
