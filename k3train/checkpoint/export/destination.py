"""Where an export is written: its name holds a whole export or none, and nothing is ever overwritten.

Until it is whole, a hidden folder beside its files holds the plan, and a note for each file that is done.
With those a killed export goes on, and several processes share one.
"""

import contextlib
import fcntl
import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from typing import IO, Any

from etils import epath

from k3train import storage
from k3train.checkpoint.hf.config import CONFIG
from k3train.errors import InputError, K3Error

NOTES, NOTES_VERSION = ".k3train-export", 1
_PLAN = "plan"


def refuse_if_taken(out: epath.Path) -> None:
    names = {path.name for path in storage.listing(out)}
    is_unfinished = storage.is_bucket(out) and NOTES in names and CONFIG not in names
    if not is_unfinished and (names or (storage.exists(out) and not storage.is_dir(out))):
        raise InputError(f"--out: {out} already exists, and is never overwritten. Delete it or name another.")


class NoRoom(InputError):
    """The disk is too small for the files that are still to be written."""


class Staging:
    """The files of an export that is not yet whole. `plan` changes with anything that changes them."""

    def __init__(self, out: epath.Path, folder: epath.Path, plan: str, sizes: Mapping[str, int]) -> None:
        self._out, self._folder, self._plan, self._sizes = out, folder, plan, sizes

    @contextlib.contextmanager
    def create(self, name: str) -> Iterator[IO[bytes]]:
        """A file, which is on the disk or in the bucket once the block ends."""
        if storage.is_bucket(self._folder):
            with storage.filesystem(self._folder).open(str(self._folder / name), "wb") as file:
                yield file
            return
        partial = self._folder / NOTES / f"{os.path.basename(name)}.{uuid.uuid4().hex}"
        try:
            with open(partial, "xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, self._folder / name)
        finally:
            partial.unlink(missing_ok=True)

    def _write(self, name: str, content: bytes) -> None:
        def write() -> None:
            with self.create(name) as file:
                file.write(content)

        storage.retry(self._folder / name, write)

    def note(self, name: str, sums: Mapping[str, int]) -> None:
        """Records that a file is done, with its share of each array's checksum."""
        note = {"format_version": NOTES_VERSION, "plan": self._plan, "sums": sums}
        self._write(f"{NOTES}/{name}.json", json.dumps(note).encode())

    def _read_note(self, name: str) -> dict[str, Any]:
        try:
            return json.loads(storage.read_bytes(self._folder / NOTES / f"{name}.json"))
        except (FileNotFoundError, json.JSONDecodeError):
            return {}

    def done(self, name: str) -> dict[str, int] | None:
        """What `note` was given, if the file is done and is still as long as it should be."""
        note = self._read_note(name)
        if (note.get("format_version"), note.get("plan")) == (NOTES_VERSION, self._plan):
            with contextlib.suppress(FileNotFoundError):
                return (
                    note["sums"] if storage.info(self._folder / name)["size"] == self._sizes[name] else None
                )
        return None

    def begin(self, is_alone: bool) -> None:
        """Takes up what the same export left. Another's files are cleared only if no one is writing them."""
        found = self._read_note(_PLAN).get("plan")
        if found == self._plan:
            return
        if is_alone:
            for path in storage.listing(self._folder):
                storage.remove(path)
        elif found:
            raise InputError(
                f"--out: {self._folder} holds an unfinished export of another step, format or shard size. "
                "Repeat that command with the step's own folder as SRC, or delete the unfinished one."
            )
        if not storage.is_bucket(self._folder):
            (self._folder / NOTES).mkdir(exist_ok=True)
        self.note(_PLAN, {})

    def reserve(self, names: list[str]) -> None:
        """Clears what kills left of these files, and refuses a disk that has no room for them."""
        if storage.is_bucket(self._folder):
            return
        for path in storage.listing(self._folder / NOTES):
            if path.stem in names and path.suffix != ".json":
                storage.remove(path)
        size, free = sum(self._sizes[name] for name in names), shutil.disk_usage(self._folder).free
        if size > free:
            where = self._folder.parent
            raise NoRoom(f"--out: the export needs {size / 1e9:,.2f} GB, and {where} has {free / 1e9:,.2f}")

    def is_published(self) -> bool:
        return storage.exists(self._out / CONFIG)

    def publish(self, files: Mapping[str, bytes]) -> None:
        """Adds the small files, of which `config.json` must be the last. Several may do so at once."""
        try:
            for name, content in files.items():
                self._write(name, content)
            if not storage.is_bucket(self._out):
                for path in storage.listing(self._folder):
                    if path.name not in (NOTES, *files, *self._sizes):
                        storage.remove(path)
                os.rename(self._folder, os.path.realpath(self._out))
        except OSError:
            if storage.is_bucket(self._out) or storage.exists(self._folder):
                refuse_if_taken(self._out)
                raise
            if not self.is_published():  # Else another process has renamed the folder.
                raise
        with contextlib.suppress(OSError):
            storage.remove(self._out / NOTES)

    def tidy_after(self, error: BaseException) -> None:
        """Deletes this export's files, unless the same command could go on from some of them."""
        if isinstance(error, storage.Unavailable | storage.Refused):
            return
        if self._read_note(_PLAN).get("plan") not in (None, self._plan):
            return
        is_hopeless = isinstance(error, InputError) and not isinstance(error, NoRoom)
        if not is_hopeless and any(self.done(name) is not None for name in self._sizes):
            return
        if not storage.is_bucket(self._folder):
            shutil.rmtree(self._folder, ignore_errors=True)
        elif not self.is_published():
            for name in (*self._sizes, NOTES):
                storage.remove(self._folder / name)


@contextlib.contextmanager
def _claimed(out: epath.Path, is_shared: bool) -> Iterator[tuple[epath.Path, bool]]:
    """The folder to write in, and whether a lock proves that no other process does.

    A bucket cannot rename, so there it is `out` itself.
    """
    if storage.is_bucket(out):
        yield out, False
        return
    final = epath.Path(os.path.realpath(out))
    if os.path.ismount(final) or str(final) == os.getcwd():
        raise InputError(f"--out: {out} is a mount point or the working folder; name a folder inside it")
    partial = final.parent / f".{final.name}.k3train-partial"
    try:
        storage.retry(partial, lambda: partial.mkdir(parents=True, exist_ok=True))
        handle = os.open(partial, os.O_RDONLY)
    except OSError as error:
        raise InputError(f"--out: cannot write beside {out}: {error.strerror or error}") from error
    try:
        try:
            fcntl.flock(handle, (fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"--out: another export is writing {out}") from None
        except OSError:
            is_shared = True  # Some network file systems have no locks.
        yield partial, not is_shared
    finally:
        os.close(handle)


@contextlib.contextmanager
def staged(out: epath.Path, plan: str, sizes: Mapping[str, int], is_shared: bool) -> Iterator[Staging]:
    """For files that have these `sizes` in bytes. Finished ones outlast any failure but a bad source."""
    refuse_if_taken(out)
    try:
        with _claimed(out, is_shared) as (folder, is_alone):
            staging = Staging(out, folder, plan, sizes)
            try:
                staging.begin(is_alone)
                yield staging
            except BaseException as error:
                if not is_shared:
                    with contextlib.suppress(K3Error, OSError):
                        staging.tidy_after(error)
                raise
    except storage.Refused:
        raise
    except OSError as error:
        raise storage.fault(out, error) or K3Error(
            f"{out} could not be written: {error}. Once that is mended, the same command goes on."
        ) from error
