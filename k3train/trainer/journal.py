"""A JSON Lines file that only ever holds whole, strict rows."""

import json
import math
import mmap
import os
import pathlib
from typing import Any


def strict(value: Any) -> Any:
    """`value` with None for each number that JSON cannot hold."""
    if isinstance(value, dict):
        return {name: strict(item) for name, item in value.items()}
    if isinstance(value, list):
        return [strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def append(path: pathlib.Path, row: dict[str, Any]) -> None:
    with open(path, "a") as file:
        file.write(json.dumps(strict(row), allow_nan=False) + "\n")


def _is_kept(line: bytes, step: float) -> bool:
    try:
        return line.endswith(b"\n") and json.loads(line)["step"] <= step
    except (ValueError, KeyError, TypeError):
        return False


def cut_after(path: pathlib.Path, step: float = math.inf, keep_in: pathlib.Path | None = None) -> None:
    """Drops a torn last line, and the rows of later steps, which `keep_in` gets. Reads from the end."""
    if not path.exists() or not path.stat().st_size:
        return
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        end = len(text)
        while end and not _is_kept(text[(start := text.rfind(b"\n", 0, end - 1) + 1) : end], step):
            end = start
        if keep_in and (rows := text[end : text.rfind(b"\n") + 1]):
            cut_after(keep_in)
            with open(keep_in, "ab") as kept:
                kept.write(rows)
                kept.flush()
                os.fsync(kept.fileno())
    os.truncate(path, end)
