"""Keeps a second trainer out of a workdir. A lock never outlives a killed process for long."""

import contextlib
import errno
import fcntl
import os
import threading
import time
import uuid
from collections.abc import Iterator

from etils import epath

from k3train import storage
from k3train.console import log
from k3train.errors import InputError

RENEW_SECONDS = 3.0
LEASE_SECONDS = 15.0


def _taken(path: epath.Path) -> InputError:
    return InputError(f"Another trainer is running in {path.parent}. Stop it, or use another workdir.")


@contextlib.contextmanager
def _file_lock(path: epath.Path) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(open(path, "a"))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _taken(path) from None
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            file.close()
            stack.enter_context(_lease(path))  # As on Lustre, unless it is mounted with `flock`.
        yield


def _read(path: epath.Path) -> str:
    try:
        return storage.read_bytes(path).decode()
    except FileNotFoundError:
        return ""


@contextlib.contextmanager
def _lease(path: epath.Path) -> Iterator[None]:
    """Where there are no locks, the holder keeps rewriting a file, and a newcomer watches for that."""
    if seen := _read(path):
        log.info(f"Waiting up to {LEASE_SECONDS:g} s to see whether another trainer is using {path.parent}.")
        deadline = time.monotonic() + LEASE_SECONDS
        while (now := _read(path)) and time.monotonic() < deadline:
            if now != seen:
                raise _taken(path)
            time.sleep(RENEW_SECONDS / 3)
    owner, released = uuid.uuid4().hex, threading.Event()
    storage.write_atomically(path, owner)
    time.sleep(RENEW_SECONDS / 3)  # Of two that start together, the later write wins.
    if _read(path) != owner:
        raise _taken(path)

    def renew() -> None:
        while not released.wait(RENEW_SECONDS):
            try:
                if (holder := _read(path)) and not holder.startswith(owner):
                    log.error(f"Another trainer has taken over {path.parent}. Stopping.")
                    os._exit(1)
                storage.write_atomically(path, f"{owner} {time.time()}")
            except Exception as error:  # Each client has its own family of exceptions.
                log.warning(f"{path} could not be renewed: {error}")

    thread = threading.Thread(target=renew, name="lease", daemon=True)
    thread.start()
    try:
        yield
    finally:
        released.set()
        thread.join()
        # A lease that stays behind runs out by itself, and must not hide why the run ended.
        with contextlib.suppress(Exception):
            path.unlink()


def locked(workdir: epath.Path) -> contextlib.AbstractContextManager[None]:
    return (_lease if storage.is_bucket(workdir) else _file_lock)(workdir / ".lock")
