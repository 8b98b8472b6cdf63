"""What a job has paid for and what it has made, in SQLite; and the folder that it fills."""

import contextlib
import json
import os
import pathlib
import sqlite3
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from k3train import storage
from k3train.config.changes import as_lines, differences
from k3train.errors import InputError, K3Error

_SCHEMA = """
CREATE TABLE IF NOT EXISTS replies (key BLOB PRIMARY KEY, text TEXT, ending TEXT, tokens INT, model TEXT);
CREATE TABLE IF NOT EXISTS failures (key BLOB PRIMARY KEY);
CREATE TABLE IF NOT EXISTS items (id TEXT PRIMARY KEY, stamp TEXT);
CREATE TABLE IF NOT EXISTS records (id TEXT, n INT, file TEXT, reason TEXT, line TEXT, PRIMARY KEY (id, n));
"""

# It is there once any shard has a reply.
_PAID = "journal/paid"


class Reply(NamedTuple):
    text: str
    ending: str
    """`stop`, `length` or `content_filter`; or `error`, if it was turned down and `text` says why."""
    tokens: int = 0
    model: str = ""


class Record(NamedTuple):
    file: str
    """Where in the job's folder it belongs."""
    fields: dict[str, Any]
    """With a `reason` if it was rejected."""


def claim(out: str, name: str, version: int, settings: dict[str, Any]) -> pathlib.Path:
    """The job's folder: a new one, or one whose manifest `name` has these settings."""
    if not out or "://" in out:
        raise InputError("--out: must be a folder on a disk, local or shared.")
    root, wanted = pathlib.Path(os.path.expanduser(out)), {"version": version, **settings}
    try:
        root.mkdir(parents=True, exist_ok=True)
        # Listed first, since another shard writes the manifest before anything else.
        others = [x for x in os.listdir(root) if not x.startswith(".")]
        if others and not (root / name).exists():
            raise InputError(f"--out: {out} holds other files. Give a new or empty folder.")
        # Settings that have bought nothing, such as a misspelt model, give way.
        if not others or ("journal" in others and not (root / _PAID).exists()):
            storage.write_atomically(storage.as_path(root / name), json.dumps(wanted, indent=1))
        found = json.loads((root / name).read_bytes())
    except OSError as error:
        raise InputError(f"--out: {out} cannot be written: {error.strerror}") from error
    except json.JSONDecodeError as error:
        raise InputError(f"{root / name} is damaged ({error}).") from error
    if changes := as_lines(differences(found, json.loads(json.dumps(wanted)))):
        raise InputError(
            f"--out: {out} was begun with other settings:{changes}\nUndo that, or give a new folder."
        )
    return root


def write_lines(path: pathlib.Path, lines: Iterable[str]) -> None:
    """A reader finds the old file or the whole new one."""
    path.parent.mkdir(exist_ok=True)
    with open(partial := path.with_name(f".{path.name}"), "w", encoding="utf-8") as file:
        file.writelines(f"{line}\n" for line in lines)
        file.flush()
        os.fsync(file.fileno())
    os.replace(partial, path)


class Journal:
    """One process's at a time, and any of its threads'. A write has outlived a kill once it returns."""

    def __init__(self, root: pathlib.Path, name: str, files: Sequence[str] = ()) -> None:
        """`files` are those that it publishes."""
        self._root, self._path, self._lock = root, root / "journal" / f"{name}.sqlite", threading.RLock()
        self._files, self._has_paid = files, False
        if not self._path.exists() and any((root / x).exists() for x in files):
            raise InputError(f"{self._path} is gone, so this folder cannot be added to. Give a new --out.")
        self._path.parent.mkdir(exist_ok=True)
        self._base = sqlite3.connect(self._path, timeout=1, check_same_thread=False)
        with self._writing() as base:
            # Held exclusively, the log needs no shared memory, which a network's disk cannot give.
            for pragma in ("locking_mode=EXCLUSIVE", "journal_mode=WAL", "synchronous=NORMAL"):
                base.execute(f"PRAGMA {pragma}")
            base.executescript(f"BEGIN EXCLUSIVE; {_SCHEMA} COMMIT;")

    @contextlib.contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock, self._base:
                yield self._base
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorname == "SQLITE_BUSY":
                raise InputError(f"Another process is doing this shard of {self._root}.") from error
            raise K3Error(f"{self._path}: {error}. What was paid for so far is in it.") from error

    def _rows(self, query: str, *values: Any) -> list[Any]:
        with self._writing() as base:
            return base.execute(query, values).fetchall()

    def close(self) -> None:
        with self._lock:
            self._base.close()

    def reply(self, key: bytes) -> Reply | None:
        found = self._rows("SELECT text, ending, tokens, model FROM replies WHERE key = ?", key)
        return Reply(*found[0]) if found else None

    def keep_reply(self, key: bytes, reply: Reply) -> None:
        if not self._has_paid:
            (self._root / _PAID).touch()
        self._has_paid = True
        self._rows("INSERT INTO replies VALUES (?, ?, ?, ?, ?)", key, *reply)

    def tokens(self) -> dict[str, int]:
        """By model."""
        return dict(self._rows("SELECT model, sum(tokens) FROM replies GROUP BY model"))

    def fails_anew(self, key: bytes) -> bool:
        """Notes that a request has failed, and says whether it never had."""
        with self._writing() as base:
            return base.execute("INSERT OR IGNORE INTO failures VALUES (?)", (key,)).rowcount > 0

    def stamp(self, item: str) -> str:
        """Empty unless it is finished."""
        return "".join(x for (x,) in self._rows("SELECT stamp FROM items WHERE id = ?", item))

    def finish(self, item: str, stamp: str, records: Sequence[Record]) -> None:
        """Its records take the place of any that it had. `stamp` stands for the settings that made them."""
        rows = [
            (item, n, x.file, x.fields.get("reason"), json.dumps(x.fields, ensure_ascii=False))
            for n, x in enumerate(records)
        ]
        with self._writing() as base:
            base.execute("REPLACE INTO items VALUES (?, ?)", (item, stamp))
            base.execute("DELETE FROM records WHERE id = ?", (item,))
            base.executemany("INSERT INTO records VALUES (?, ?, ?, ?, ?)", rows)

    def overrule(self, losing: str, winning: str) -> None:
        """For ids of a kind and a hash: drops one kind's records where the other has that hash."""
        name = "substr(id, instr(id, ' ') + 1, 32)"
        among = f"SELECT {name} FROM items WHERE id GLOB ?"
        self._rows(
            f"DELETE FROM records WHERE id GLOB ? AND {name} IN ({among})", f"{losing} *", f"{winning} *"
        )

    def reasons(self) -> dict[str | None, int]:
        """How many records have each. Those that are kept have None."""
        return dict(self._rows("SELECT reason, count(*) FROM records GROUP BY reason"))

    def publish(self) -> None:
        """Writes each file anew from its records. One with none is not there."""
        for name in self._files:
            with self._writing() as base:
                if base.execute("SELECT 1 FROM records WHERE file = ?", (name,)).fetchone():
                    rows = base.execute("SELECT line FROM records WHERE file = ? ORDER BY id, n", (name,))
                    write_lines(self._root / name, (line for (line,) in rows))
                else:
                    (self._root / name).unlink(missing_ok=True)
