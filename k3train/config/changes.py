"""Which keys may differ between one start of a run and the next."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from k3train.config.parse import to_dict
from k3train.config.schema import Config

Changes = dict[str, tuple[Any, Any]]

# These say where and how a run is computed, watched and kept. A key that is not listed is guarded.
_FREE = re.compile(
    r"(stages\[\d+\]\.)?(mesh|compute|microbatches)\b.*|(cluster|eval|checkpoint|recovery|monitor)\..*"
    r"|train\.(microbatches|stop_step)|rl\.(timeout|workers|rows|cache_blocks?)"
    r"|rl\.(host_cache_gib|optimizer_folder)|distill\.keep_on_host"
)
# The checkpoint's weights and data position are checked against these, by their content.
_CHECKED = re.compile(
    r"(model|data)\..*|objective|optimizer\.name|train\.(batch_size|batch_tokens|seq_len|seed)"
    r"|rl\.(environment|harness|sandbox|group_size|thinking)"
)
_STAGE_DATA = re.compile(r"stages\[\d+\]\.(sources|batch_size|batch_tokens|seq_len)\b.*")


def differences(old: Any, new: Any, key: str = "") -> Changes:
    """The old and the new value at each dotted key where two nests of dicts differ."""
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        parts = {f"{key}.{name}" if key else name: (old.get(name), new.get(name)) for name in {**old, **new}}
    elif key == "stages" and isinstance(old, list) and len(old) == len(new):
        parts = {f"stages[{index}]": pair for index, pair in enumerate(zip(old, new, strict=True))}
    else:
        return {} if old == new else {key: (old, new)}
    return {name: found for part, pair in parts.items() for name, found in differences(*pair, part).items()}


def changes(old: Config, new: Config) -> Changes:
    found = differences(to_dict(old), to_dict(new))
    return {key: pair for key, pair in found.items() if key != "train.allow_change"}


def is_named(key: str, named: Collection[str]) -> bool:
    """Whether `named` holds the key, or a section around it or a key within it."""
    return any(f"{key}.".startswith((f"{name}.", f"{name}[")) or name.startswith(f"{key}.") for name in named)


def unasked(old: Config, new: Config, named: Collection[str]) -> Changes:
    """The changes to what is learnt that the command neither names nor allows."""
    return {
        key: pair
        for key, pair in changes(old, new).items()
        if not (_FREE.fullmatch(key) or _CHECKED.fullmatch(key) or is_named(key, named))
        and not (new.train.allow_change or (new.data.allow_change and _STAGE_DATA.fullmatch(key)))
    }


def as_lines(found: Changes) -> str:
    return "".join(f"\n  {key}: {old} -> {new}" for key, (old, new) in found.items())
