"""What the names of a data set's files say about their splits, by the hub's conventions."""

import mimetypes
import posixpath
import re
from collections.abc import Collection, Mapping
from pathlib import PurePosixPath

from k3train.data.formats.files import InputFile
from k3train.data.formats.readers import ARCHIVE, format_of, suffix_of

TRAIN, VALIDATION, TEST = "train", "validation", "test"
KEYWORDS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("validation", "valid", "dev", "val"), VALIDATION),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), TEST),
}
_SEPARATORS = re.compile(r"[-._ 0-9]+")
_KEYWORD_ALONE = re.compile(rf"[-._ 0-9]*({'|'.join(KEYWORDS)})([-._ 0-9]|of)*", re.I)
_METADATA = re.compile(r"README\.md|LICEN[CS]E(\.\w+)?|config\.json|dataset_(infos?|dict)\.json")


def split_of(name: str) -> str | None:
    """What a relative path says that its file belongs to. A folder's name comes before the file's."""
    for part in name.split("/"):
        if named := [KEYWORDS[word] for word in _SEPARATORS.split(part.lower()) if word in KEYWORDS]:
            return named[-1]
    return None


def is_data(name: str) -> bool:
    return format_of(name) != "text" or suffix_of(name) in ("txt", "raw", "tokens")


def _is_media(name: str) -> bool:
    return (mimetypes.guess_type(name)[0] or "").startswith(("image/", "video/"))


def _is_keyword(name: str) -> bool:
    """Whether one of its folders, or its own stem if it is data, is only a keyword and shard numbers."""
    *folders, base = name.split("/")
    stem = posixpath.splitext(ARCHIVE.sub("", base))[0]
    return any(map(_KEYWORD_ALONE.fullmatch, folders + [stem] * is_data(name)))


def _siblings(named: Mapping[str, str | None]) -> set[str]:
    """The names that differ from one of `train` only in their keywords and numbers, and those of `train`."""
    shapes = {
        name: tuple(word in KEYWORDS or word for word in re.split(r"[-._ 0-9/]+", name.lower()) if word)
        for name, split in named.items()
        if split
    }
    of_train = {shape for name, shape in shapes.items() if named[name] == TRAIN}
    return {name for name, shape in shapes.items() if shape in of_train}


def named_splits(names: Collection[str]) -> dict[str, str | None]:
    """A file's own name, if it leaves no doubt, overrules a folder that says `train` or that all share."""
    named = {name: split_of(name) for name in names}
    own = {name: split_of(posixpath.basename(name)) for name in names if named[name] and is_data(name)}
    siblings, are_alike = _siblings(own), len(set(named.values())) == 1
    for name, split in own.items():
        if (are_alike or named[name] == TRAIN) and (
            name in siblings or _is_keyword(posixpath.basename(name))
        ):
            named[name] = split
    return named


def group_by_split(
    names: list[str], files: Mapping[str, InputFile], has_card: bool, unnamed: str | None
) -> dict[str, list[str]]:
    """`unnamed` is the split of a data set's files whose names say nothing."""

    def size(split: str | None) -> int:
        return sum(files[name].size for name in names if named[name] == split and not _is_media(name))

    def is_trusted(name: str) -> bool:
        return format_of(name) != "text" or (is_data(name) and (name in siblings or _is_keyword(name)))

    siblings = _siblings(named := named_splits(names))
    is_dataset = has_card or any(
        _is_keyword(name) if split == TRAIN else split and (name in siblings or is_trusted(name))
        for name, split in named.items()
    )
    if None in named.values() and not (is_dataset and size(TRAIN) > size(None)):
        # No data set, but a folder of documents: `train.py` does not make the others ancillary, as on the
        # hub it would, and `test_parser.py` is one of them.
        named = {name: split if split and is_trusted(name) else TRAIN for name, split in named.items()}
    found: dict[str, list[str]] = {}
    for name in names:
        if split := named[name] or unnamed:
            found.setdefault(split, []).append(name)
    return found


def without_metadata(names: list[str]) -> list[str]:
    """Without the cards, licences and the like at the top, or in a folder that holds records."""
    metadata = {name for name in names if _METADATA.fullmatch(posixpath.basename(name))}
    folders = {PurePosixPath(x).parent for x in names if x not in metadata and format_of(x) != "text"}
    tops = {PurePosixPath()}.union(folders, *(folder.parents for folder in folders))
    return [name for name in names if name not in metadata or PurePosixPath(name).parent not in tops]
