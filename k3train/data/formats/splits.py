"""Which files of a data set are trained on, and which are evaluated, by the hub's conventions."""

import logging
import mimetypes
import os
import posixpath
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from k3train.data.formats import cards
from k3train.data.formats.files import InputFile, each_once, files_at, resolved
from k3train.data.formats.readers import ARCHIVE, format_of, suffix_of
from k3train.errors import InputError

TRAIN, VALIDATION, TEST, ALL = "train", "validation", "test", "all"
KEYWORDS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("validation", "valid", "dev", "val"), VALIDATION),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), TEST),
}
_SEPARATORS = re.compile(r"[-._ 0-9]+")
_BARE = re.compile(rf"[-._ 0-9]*({'|'.join(KEYWORDS)})([-._ 0-9]|of)*", re.I)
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
        if said := [KEYWORDS[word] for word in _SEPARATORS.split(part.lower()) if word in KEYWORDS]:
            return said[-1]
    return None


def _is_data(name: str) -> bool:
    return format_of(name) != "text" or suffix_of(name) in ("txt", "raw", "tokens")


def _is_media(name: str) -> bool:
    return (mimetypes.guess_type(name)[0] or "").startswith(("image/", "video/"))


def _is_bare(name: str) -> bool:
    """Whether one of its folders, or its own stem if it is data, is only a keyword and shard numbers."""
    *folders, base = name.split("/")
    stem = posixpath.splitext(ARCHIVE.sub("", base))[0]
    return any(map(_BARE.fullmatch, folders + [stem] * _is_data(name)))


def _twins(said: Mapping[str, str | None]) -> set[str]:
    """The names that differ from one of `train` only in their keywords and numbers, and those of `train`."""
    shapes = {
        name: tuple(word in KEYWORDS or word for word in re.split(r"[-._ 0-9/]+", name.lower()) if word)
        for name, split in said.items()
        if split
    }
    of_train = {shape for name, shape in shapes.items() if said[name] == TRAIN}
    return {name for name, shape in shapes.items() if shape in of_train}


def _said(names: Collection[str]) -> dict[str, str | None]:
    """A file's own name, if it leaves no doubt, overrules a folder that says `train` or that all share."""
    said = {name: split_of(name) for name in names}
    own = {name: split_of(posixpath.basename(name)) for name in names if said[name] and _is_data(name)}
    twins, are_alike = _twins(own), len(set(said.values())) == 1
    for name, split in own.items():
        if (are_alike or said[name] == TRAIN) and (name in twins or _is_bare(posixpath.basename(name))):
            said[name] = split
    return said


def _by_name(
    names: list[str], files: Mapping[str, InputFile], has_card: bool, unnamed: str | None
) -> dict[str, list[str]]:
    """`unnamed` is the split of a data set's files whose names say nothing."""

    def size(split: str | None) -> int:
        return sum(files[name].size for name in names if said[name] == split and not _is_media(name))

    def counts(name: str) -> bool:
        return format_of(name) != "text" or (_is_data(name) and (name in twins or _is_bare(name)))

    twins = _twins(said := _said(names))
    is_sure = has_card or any(
        _is_bare(name) if split == TRAIN else split and (name in twins or counts(name))
        for name, split in said.items()
    )
    if None in said.values() and not (is_sure and size(TRAIN) > size(None)):
        # No data set, but a folder of documents: `train.py` does not make the others ancillary, as on the
        # hub it would, and `test_parser.py` is one of them.
        said = {name: split if split and counts(name) else TRAIN for name, split in said.items()}
    found: dict[str, list[str]] = {}
    for name in names:
        if split := said[name] or unnamed:
            found.setdefault(split, []).append(name)
    return found


def _without_papers(names: list[str]) -> list[str]:
    """Those at the top, and those of each folder that holds records."""
    papers = {name for name in names if _PAPERS.fullmatch(posixpath.basename(name))}
    folders = {PurePosixPath(x).parent for x in names if x not in papers and format_of(x) != "text"}
    tops = {PurePosixPath()}.union(folders, *(folder.parents for folder in folders))
    return [name for name in names if name not in papers or PurePosixPath(name).parent not in tops]


def _common_folder(paths: Collection[str]) -> str:
    return os.path.commonprefix(list(paths)).rpartition("/")[0]


class _Input:
    """Files under their names relative to `root`, and their splits. `unnamed` is as for `_by_name`."""

    def __init__(
        self, given: str, root: str, files: Mapping[str, InputFile], unnamed: str | None = None
    ) -> None:
        self.given, self.choice, self.files, self._unnamed = given, Choice.of(given), files, unnamed
        self.is_file, self.is_declared = len(files) == 1, False
        self.splits = {TRAIN: list(files)} if self.choice.split == ALL else self._find_splits(root)

    @classmethod
    def at(cls, given: str, outside: str | None = None) -> "_Input":
        root = resolved(path := Choice.of(given).path)
        found = files_at(root, path, outside)
        if not all(file.path.startswith(root.rstrip("/") + "/") for file in found):
            root = _common_folder([file.path for file in found])
        return cls(given, root, {file.path.removeprefix(root).lstrip("/"): file for file in found})

    def _find_splits(self, root: str) -> dict[str, list[str]]:
        script = re.split("@|--", os.path.basename(os.path.abspath(root)))[0] + ".py"
        names, card = _without_papers(cards.without_saved_state(self.files)), self.files.get(cards.CARD)
        if card and any(map(_is_data, names)):
            names = [name for name in names if name != script]
        if (index := self.files.get("dataset_dict.json")) and not self.choice.config:
            declared = cards.from_dictionary(index, names)
        else:
            names = names or list(self.files) * self.is_file
            declared = cards.from_card(self.given, card, names, self.choice.config)
        if None in declared:
            has_card = card is not None and cards.has_front_matter(card)
            return _by_name(declared[None], self.files, has_card, self._unnamed)
        self.is_declared = True
        return {str(split): own for split, own in declared.items() if own}

    def of_kind(self, kind: str) -> list[str]:
        own = [kind] if kind in self.splits else [x for x in self.splits if KEYWORDS.get(x) == kind]
        return self.splits[own[0]] if own else []

    def chosen(self, kind: str) -> list[str]:
        """The splits that the path asks for; or else that of `kind`; or else the only one."""
        is_described = self.is_declared or cards.CARD in self.files
        if self.choice.split not in (None, ALL):
            parts = {x: self.splits.get(x) or self.of_kind(x) for x in str(self.choice.split).split("+")}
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


def _say(given: str, train: Sequence[str], validation: Sequence[str], left: Sequence[str]) -> None:
    if validation or left:
        parts = {"training on": train, "evaluating on": validation, "leaving alone": left}
        logger.info("%s: %s.", given, "; ".join(f"{verb} {_some(x)}" for verb, x in parts.items() if x))


def _for_training(found: _Input, shown: Collection[InputFile] | None = None) -> Splits:
    train = found.chosen(TRAIN)
    validation = found.of_kind(VALIDATION)
    # A card may list a file under several splits.
    if found.choice.split is None and train != validation:
        others = {*validation, *found.of_kind(TEST)} if len(found.splits) > 1 else set()
        train = [name for name in train if name not in others] or train
    if set(validation) & set(train):
        validation = []
    parts = train, validation, sorted(found.files.keys() - {*train, *validation})
    _say(found.given, *([x for x in own if shown is None or found.files[x] in shown] for own in parts))
    return Splits(*([found.files[name] for name in own] for own in (train, validation)))


def _together(inputs: Sequence[str], outside: str | None) -> dict[str, Splits]:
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
    whole = _Input(root or "The inputs", root, files, unnamed=TRAIN)  # The user named them.
    trained = {files[name] for name in whole.chosen(TRAIN)}
    settled = {
        given: own
        for given, own in listed.items()
        if whole.is_declared
        or len(own) == 1
        or trained.isdisjoint(own)
        or split_of(os.path.basename(given.rstrip("/"))) in (VALIDATION, TEST)
    }  # Each of the others is a folder with splits of its own.
    sides = [set(side) for side in _for_training(whole, {x for own in settled.values() for x in own})]
    return {
        given: Splits(*([x for x in own if x in side] for side in sides)) for given, own in settled.items()
    }


def find_splits(inputs: Sequence[str], outside: str | None = None) -> Splits:
    """The files to train on and to evaluate on, input by input and by name within each."""
    plain = [given for given in inputs if Choice.of(given).path == given]
    settled = _together(plain, outside) if len(plain) > 1 else {}
    found = [settled.get(given) or _for_training(_Input.at(given, outside)) for given in inputs]
    train = each_once(file for own in found for file in own.train)
    validation = [file for own in found for file in own.validation]
    return Splits(train, each_once([*train, *validation])[len(train) :])


def other_splits(paths: Sequence[str]) -> str:
    """Names the validation and test files among data that was taken whole. Empty if there are none."""
    root = _common_folder(paths)
    said = _said([name for path in paths if _is_data(name := path[len(root) :].lstrip("/"))])
    others = [name for name in said if said[name] in (VALIDATION, TEST)]
    return _some(others) if others and TRAIN in said.values() else ""


def files_to_score(given: str, quietly: bool = False) -> list[InputFile]:
    """Of a data set with several splits, those of `validation`."""
    found = _Input.at(given)
    names = found.chosen(VALIDATION)
    if len(found.splits) > 1 and not quietly:
        logger.info("%s: evaluating on %s.", given, _some(names))
    return each_once(found.files[name] for name in names)
