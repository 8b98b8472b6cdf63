"""Where an export is written: its name holds a whole export or none, and nothing is ever overwritten."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator
from typing import IO

from etils import epath

from k3train import storage
from k3train.checkpoint.released_config import CONFIG
from k3train.errors import InputError, K3Error


def refuse_if_taken(out: epath.Path) -> None:
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    is_cut_off = storage.is_bucket(out) and not (out / CONFIG).exists()
    hint = f" With no {CONFIG}, it may be an export that was killed." if is_cut_off else ""
    raise InputError(
        f"--out: {out} already exists, and is never overwritten.{hint} Delete it or name another."
    )


@contextlib.contextmanager
def create(path: epath.Path) -> Iterator[IO[bytes]]:
    """A new file, which is on the disk or in the bucket once the block ends."""
    if storage.is_bucket(path):
        with storage.filesystem(path).open(str(path), "wb") as file:
            yield file
        return
    with open(path, "xb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


@contextlib.contextmanager
def _in_bucket(out: epath.Path, names: list[str]) -> Iterator[epath.Path]:
    try:
        yield out
    except BaseException:
        for name in reversed(names):
            with contextlib.suppress(OSError):
                storage.filesystem(out).rm_file(str(out / name))
        raise


@contextlib.contextmanager
def _claimed(partial: epath.Path, out: epath.Path) -> Iterator[None]:
    """Makes the folder, or takes over what a killed export left of it."""
    try:
        partial.mkdir(parents=True, exist_ok=True)
        handle = os.open(partial, os.O_RDONLY)
    except OSError as error:
        raise InputError(f"--out: cannot write beside {out}: {error.strerror}") from error
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"--out: another export is writing {out}") from None
        except OSError:
            pass  # Some network file systems have no locks.
        for leftover in partial.iterdir():
            leftover.unlink()
        yield
    finally:
        os.close(handle)


@contextlib.contextmanager
def _renamed_at_last(out: epath.Path, size: int) -> Iterator[epath.Path]:
    final = epath.Path(os.path.realpath(out))
    if os.path.ismount(final) or str(final) == os.getcwd():
        raise InputError(f"--out: {out} is a mount point or the working folder; name a folder inside it")
    partial = final.parent / f".{final.name}.k3train-partial"
    with _claimed(partial, out):
        try:
            if size > (free := shutil.disk_usage(partial).free):
                raise InputError(
                    f"--out: the export needs {size / 1e9:,.2f} GB, and {final.parent} has {free / 1e9:,.2f}"
                )
            yield partial
            refuse_if_taken(out)
            os.rename(partial, final)
        except BaseException:
            shutil.rmtree(partial, ignore_errors=True)
            raise


@contextlib.contextmanager
def staged(out: epath.Path, names: list[str], size: int) -> Iterator[epath.Path]:
    """The folder to create the files `names` in, which have about `size` bytes.

    A bucket cannot rename, so there the folder is `out` itself, and `config.json` must be written last.
    """
    refuse_if_taken(out)
    try:
        with _in_bucket(out, names) if storage.is_bucket(out) else _renamed_at_last(out, size) as folder:
            yield folder
    except OSError as error:
        raise K3Error(f"{out} could not be written: {error}") from error
