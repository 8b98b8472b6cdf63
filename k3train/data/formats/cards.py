"""The splits that a data set declares: in its card's `configs`, or in what `save_to_disk` wrote."""

import json
import posixpath
import re
from collections.abc import Mapping
from typing import Any

import yaml

from k3train.config import yaml_text
from k3train.data.formats.files import InputFile, matching
from k3train.errors import InputError

CARD = "README.md"
_FRONT_MATTER = re.compile(rb"(?:\xef\xbb\xbf)?\s*---[ \t\r]*\n(.*?)(?:^---\s*$|\Z)", re.S | re.M)

Names = dict[str | None, list[str]]
"""The files of each split. Under None, those whose own names must say."""


def _start_of(file: InputFile) -> bytes:
    with file.open() as opened:
        return opened.read(yaml_text.MAX_BYTES * 2)


def has_front_matter(card: InputFile) -> bool:
    """As a data set's card has, and an ordinary README has not."""
    return bool(_FRONT_MATTER.match(_start_of(card)))


def _configs(card: InputFile) -> Any:
    front = _FRONT_MATTER.match(_start_of(card))
    # The rest of a card, such as its list of features, can be long and is not needed.
    own = front and re.search(rb"^configs:.*?(?=^\w|\Z)", front[1], re.S | re.M)
    if not own:
        return {}
    from datasets.utils.metadata import MetadataConfigs

    return MetadataConfigs.from_dataset_card_data(yaml_text.load(own[0]))


def _files_of(config: Mapping[str, Any], names: list[str]) -> Names:
    from datasets.data_files import sanitize_patterns

    patterns = sanitize_patterns(config["data_files"]) if config.get("data_files") else {None: ["**"]}
    folder, found = config.get("data_dir") or "", {}
    for split, own in patterns.items():
        wanted = (matching(posixpath.normpath(posixpath.join(folder, pattern)), names) for pattern in own)
        found[split] = sorted({name for matched in wanted for name in matched})
    return {split: own for split, own in found.items() if own}


def from_card(given: str, card: InputFile | None, names: list[str], wanted: str | None) -> Names:
    """Of the config `wanted`, the default one, or the only one that was downloaded."""
    try:
        configs: Any = _configs(card) if card else {}
        default = configs.get_default_config_name() if configs else None
        present = {str(name): own for name in configs if (own := _files_of(configs[name], names))}
    except (yaml.YAMLError, ValueError, TypeError, AttributeError, KeyError) as error:
        raise InputError(f"{given}: the `configs` of its {CARD} cannot be read: {error}") from error
    if wanted is None and len(present) <= 1:
        return next(iter(present.values()), {None: names})
    if (name := wanted or str(default)) not in present:
        problem = f"has no files of a config {wanted!r}" if wanted else "has several configs and no default"
        listed = ", ".join(list(present)[:30]) + ", ..." * (len(present) > 30)
        raise InputError(
            f"{given} {problem}. "
            + (f"Add #config=NAME, with one of: {listed}." if present else "It has none.")
        )
    return present[name]


def _listed(file: InputFile, field: str) -> list[Any]:
    try:
        return list(json.loads(_start_of(file))[field])
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{file.path} is damaged ({error!r}). Copy it again.") from error


def without_saved_state(files: Mapping[str, InputFile]) -> list[str]:
    """Of each folder that `save_to_disk` wrote, only the data. `map` leaves other Arrow files there."""
    saved = {}
    for name, file in files.items():
        folder, base = posixpath.split(name)
        if base == "state.json" and posixpath.join(folder, "dataset_info.json") in files:
            saved[folder] = [posixpath.join(folder, x["filename"]) for x in _listed(file, "_data_files")]
            if lost := [x for x in saved[folder] if x not in files]:
                raise InputError(f"{file.path} lists {lost[0]}, which is missing. Copy the folder again.")
    return [name for name in files if name in saved.get(posixpath.dirname(name), [name])]


def from_dictionary(index: InputFile, names: list[str]) -> Names:
    """`index` is the `dataset_dict.json` of a saved `DatasetDict`."""
    return {split: [x for x in names if x.startswith(f"{split}/")] for split in _listed(index, "splits")}
