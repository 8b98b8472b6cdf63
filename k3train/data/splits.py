"""Which files of a data set are trained on, and which are evaluated, by the hub's conventions."""

import logging
import mimetypes
import os
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from k3train.data import cards
from k3train.data.files import InputFile, each_once, files_at, resolved
from k3train.data.readers import ARCHIVE, format_of
from k3train.errors import InputError

TRAIN, VALIDATION, TEST, ALL = "train", "validation", "test", "all"
KEYWORDS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("validation", "valid", "dev", "val"), VALIDATION),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), TEST),
}
_SEPARATORS = re.compile(r"[-._ 0-9]+")
_OPTION = re.compile(r"[#&](config|split)=([^#&/]*)$")
_PAPERS = re.compile(r"README\.md|LICEN[CS]E(\.\w+)?|config\.json|dataset_(infos?|dict)\.json")
_NAMES_SHOWN = 3

logger = logging.getLogger(__name__)


class Choice(NamedTuple):
    """A path, and the `#config=` and `#split=` after it."""

    path: str
    config: str | None = None
    split: str | None = None

    @classmethod
    def of(cls, given: str) -> "Choice":
        options = {}
        while not os.path.lexists(given) and (found := _OPTION.search(given)):
            options[found[1]], given = found[2], given[: found.start()]
        return cls(given, **options)


class Splits(NamedTuple):
    train: list[InputFile]
    validation: list[InputFile]


def split_of(name: str) -> str | None:
    """What a relative path says that its file belongs to. A folder's name comes before the file's."""
    for part in name.split("/"):
        if said := [KEYWORDS[word] for word in _SEPARATORS.split(part) if word in KEYWORDS]:
            return said[-1]
    return None


def _is_data(name: str) -> bool:
    return format_of(name) != "text" or ARCHIVE.sub("", name.lower()).endswith(".txt")


def _is_media(name: str) -> bool:
    return (mimetypes.guess_type(name)[0] or "").startswith(("image/", "video/"))


def _by_name(names: list[str], files: Mapping[str, InputFile]) -> dict[str, list[str]]:
    def size(split: str | None) -> int:
        return sum(files[name].size for name in names if said[name] == split and not _is_media(name))

    said = {name: split_of(name) for name in names}
    if None in said.values() and size(TRAIN) <= size(None):
        # No data set, but a folder of documents: `train.py` does not make the others ancillary, as on the
        # hub it would, and `test_parser.py` is one of them.
        said = {name: (_is_data(name) and split) or TRAIN for name, split in said.items()}
    found: dict[str, list[str]] = {}
    for name, split in said.items():
        if split:
            found.setdefault(split, []).append(name)
    return found


class _Input:
    """The files of a path under their relative names, and its splits."""

    def __init__(self, given: str, outside: str | None = None) -> None:
        self.given, self.choice = given, Choice.of(given)
        root = resolved(self.choice.path)
        found = files_at(root, self.choice.path, outside)
        if not all(file.path.startswith(root.rstrip("/") + "/") for file in found):
            root = os.path.commonprefix([file.path for file in found]).rpartition("/")[0]
        self.files = {file.path.removeprefix(root).lstrip("/"): file for file in found}
        self.is_file, self.is_declared = len(found) == 1, False
        self.splits = {TRAIN: list(self.files)} if self.choice.split == ALL else self._find_splits(root)

    def _find_splits(self, root: str) -> dict[str, list[str]]:
        script = re.split("@|--", os.path.basename(os.path.abspath(root)))[0] + ".py"
        names = [x for x in cards.without_saved_state(self.files) if not _PAPERS.fullmatch(x)]
        if cards.CARD in self.files and any(map(_is_data, names)):
            names = [name for name in names if name != script]
        if (index := self.files.get("dataset_dict.json")) and not self.choice.config:
            declared = cards.from_dictionary(index, names)
        else:
            card, names = self.files.get(cards.CARD), names or list(self.files) * self.is_file
            declared = cards.from_card(self.given, card, names, self.choice.config)
        if None in declared:
            return _by_name(declared[None], self.files)
        self.is_declared = True
        return {str(split): own for split, own in declared.items() if own}

    def of_kind(self, kind: str) -> list[str]:
        own = [kind] if kind in self.splits else [x for x in self.splits if KEYWORDS.get(x) == kind]
        return self.splits[own[0]] if own else []

    def chosen(self, kind: str) -> list[str]:
        """The splits that the path asks for; or else that of `kind`; or else the only one."""
        if self.choice.split not in (None, ALL):
            parts = {x: self.splits.get(x) or self.of_kind(x) for x in str(self.choice.split).split("+")}
            if all(parts.values()):
                return [name for own in parts.values() for name in own]
            kind = next(split for split, own in parts.items() if not own)
        elif found := self.of_kind(kind):
            return found
        elif len(self.splits) == 1 and not (kind == TRAIN and self.is_declared and split_of(*self.splits)):
            return next(iter(self.splits.values()))
        if not self.splits:
            raise InputError(f"{self.given} holds no data, only {_some(list(self.files))}.")
        raise InputError(
            f"{self.given} has no split {kind!r}, only {', '.join(self.splits)}. Name the one to use with "
            "#split=NAME after the path."
        )


def _some(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")


def _say(given: str, train: Sequence[str], validation: Sequence[str], left: Sequence[str]) -> None:
    if validation or left:
        parts = {"training on": train, "evaluating on": validation, "leaving alone": left}
        logger.info("%s: %s.", given, "; ".join(f"{verb} {_some(x)}" for verb, x in parts.items() if x))


def _for_training(found: _Input) -> Splits:
    train = found.chosen(TRAIN)
    validation = found.of_kind(VALIDATION)
    # A card may list a file under several splits.
    if found.choice.split is None and train != validation:
        others = {*validation, *found.of_kind(TEST)} if len(found.splits) > 1 else set()
        train = [name for name in train if name not in others] or train
    if set(validation) & set(train):
        validation = []
    _say(found.given, train, validation, sorted(found.files.keys() - {*train, *validation}))
    return Splits(*([found.files[name] for name in own] for own in (train, validation)))


def find_splits(inputs: Sequence[str], outside: str | None = None) -> Splits:
    """The files to train on and to evaluate on, input by input and by name within each."""
    # A shell expands `data/*` into several inputs, whose own names then say their splits.
    names = {given: os.path.basename(given.rstrip("/")) for given in inputs if Choice.of(given).path == given}
    said = {given: TEST if _PAPERS.fullmatch(name) else split_of(name) for given, name in names.items()}
    if TRAIN not in said.values():
        said = {given: TEST for given, name in names.items() if _PAPERS.fullmatch(name) and len(inputs) > 1}
    scored, left = ([given for given in said if said[given] == split] for split in (VALIDATION, TEST))
    trained = [given for given in inputs if said.get(given) not in (VALIDATION, TEST)] or list(inputs)
    _say("The inputs", trained, scored, left)
    found = [_for_training(_Input(given, outside)) for given in trained]
    train = each_once(file for own in found for file in own.train)
    validation = [file for own in found for file in own.validation]
    validation += [file for given in scored for file in files_to_score(given)]
    return Splits(train, each_once([*train, *validation])[len(train) :])


def other_splits(paths: Sequence[str]) -> str:
    """Names the validation and test files among data that was taken whole. Empty if there are none."""
    root = os.path.commonprefix(list(paths)).rpartition("/")[0]
    said = {
        name: split_of(name) for name in (path[len(root) :].lstrip("/") for path in paths) if _is_data(name)
    }
    others = [name for name in said if said[name] in (VALIDATION, TEST)]
    return _some(others) if others and TRAIN in said.values() else ""


def files_to_score(given: str, quietly: bool = False) -> list[InputFile]:
    """Of a data set with several splits, those of `validation`."""
    found = _Input(given)
    names = found.chosen(VALIDATION)
    if len(found.splits) > 1 and not quietly:
        logger.info("%s: evaluating on %s.", given, _some(names))
    return each_once(found.files[name] for name in names)
