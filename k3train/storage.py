"""Paths that may be local, `gs://` or `s3://`, and what to do when their storage fails."""

import contextlib
import errno
import functools
import importlib.util
import logging
import os
import random
import re
import stat
import time
import uuid
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import fsspec
from etils import epath
from etils.epath import backend, gpath

from k3train.console import log
from k3train.errors import InputError, K3Error

Result = TypeVar("Result")

# Seconds between tries. The cloud clients make several tries of their own within each.
WAITS: tuple[float, ...] = (1, 2, 4, 8, 16)

_CLIENTS = {"gs": "gcsfs", "s3": "s3fs"}
_ABSENT = (FileNotFoundError, NotADirectoryError)
_PASSING_ERRNO = re.compile(r"E(IO|REMOTEIO|STALE|BUSY|AGAIN|NOTCONN|SHUTDOWN|NOLCK|[MN]FILE|NET.*|HOST.*)")
_NETWORK_MODULE = re.compile(r"(aio)?botocore|aiohttp|fsspec|gcsfs|google\.(auth|api_core)|requests|urllib3")
_BAD_SETTING = re.compile(r".*(Credentials|ParamValidation|ProfileNotFound|Region|Token)\w*")
# TensorStore raises ValueError for everything, and gives its status in the message.
_PASSING_STATUS = re.compile(r"(^|: )(UNAVAILABLE|DEADLINE_EXCEEDED|RESOURCE_EXHAUSTED|ABORTED): ")
_REFUSED_STATUS = re.compile(r"(^|: )(PERMISSION_DENIED|UNAUTHENTICATED|Forbidden|invalid_grant): ")
_OS_ERROR = re.compile(r"\[os_error_code='(\d+)'")


# Else epath, and so Orbax, reaches buckets through TensorFlow wherever that is installed.
os.environ["EPATH_USE_TF"] = "false"


class Unavailable(K3Error):
    """The storage failed in a way that may pass, which says nothing about what it holds."""

    exit_code = 75


class Refused(InputError, PermissionError):
    """The storage wants a permission or credentials that the user has not given."""


def _kind(error: BaseException | None) -> type[Unavailable | Refused] | None:
    if error is None or isinstance(error, (*_ABSENT, FileExistsError)):
        return None
    if isinstance(error, K3Error):
        return type(error) if isinstance(error, Unavailable | Refused) else None
    text, is_client = str(error), _NETWORK_MODULE.match(type(error).__module__)
    if isinstance(error, PermissionError) or _REFUSED_STATUS.search(text):
        return Refused
    if isinstance(error, ConnectionError | TimeoutError):
        return Unavailable
    if is_client:
        is_ours = _BAD_SETTING.match(type(error).__name__) or getattr(error, "code", None) in (400, 401, 403)
        return Refused if is_ours else Unavailable
    if isinstance(error, OSError) and error.errno:
        return Unavailable if _PASSING_ERRNO.fullmatch(errno.errorcode.get(error.errno, "")) else None
    if found := _OS_ERROR.search(text):
        return _kind(OSError(int(found[1]), text))
    return Unavailable if _PASSING_STATUS.search(text) else _kind(error.__cause__)


def is_transient(error: BaseException) -> bool:
    """Whether trying again may help, for an error of the system's, a cloud client's or TensorStore's."""
    return _kind(error) is Unavailable


def reason(error: BaseException) -> str:
    """Its message, without the details that TensorStore appends in brackets."""
    return " ".join(re.split(r" \[[\w ]+='", str(error))[0].split()) or type(error).__name__


def fault(path: epath.PathLike, error: BaseException) -> Unavailable | Refused | None:
    """What to raise in place of `error`, or None if the storage is not to blame, as for a missing file."""
    if isinstance(error, Unavailable | Refused):
        return error
    kind = _kind(error)
    # Orbax wraps TensorStore's errors in the base class.
    said = reason(error.__cause__ or error if type(error) is Exception else error)
    if kind is Unavailable:
        return Unavailable(f"{path} cannot be reached at present: {said}. Run the same command again.")
    if kind is Refused:
        return Refused(f"{path}: access was refused: {said}. Check permissions and credentials.")
    return None


def retry(path: epath.PathLike, action: Callable[[], Result]) -> Result:
    """`action()`, which uses `path` and is safe to repeat, tried again while its storage fails.

    Raises `Unavailable` (exit 75) at last, or `Refused` (exit 2) at once. Other errors pass unchanged.
    """
    waits = list(WAITS)
    while True:
        try:
            return action()
        except K3Error:
            raise
        except Exception as error:  # Each client has its own family of exceptions.
            if (found := fault(path, error)) is None:
                raise
            if isinstance(found, Refused) or not waits:
                raise found from error
            # At random, so that thousands of processes do not all come back at once.
            wait = waits.pop(0) * random.uniform(0.5, 1.5)
            log.warning(f"{path}: {reason(error)}. Trying again in {wait:.0f} s.")
            time.sleep(wait)


def is_bucket(path: epath.PathLike) -> bool:
    return os.fspath(path).startswith(("gs://", "s3://"))


def filesystem(path: epath.PathLike) -> Any:
    """The client for a bucket's path."""
    return fsspec.filesystem(os.fspath(path).partition("://")[0])


@functools.cache
def _connect(scheme: str, bucket: str) -> None:
    if importlib.util.find_spec(_CLIENTS[scheme]) is None:
        raise InputError(f"{scheme}:// paths need the cloud extra: pip install 'k3train[cloud]'")
    # Other processes write to the same buckets, so a remembered listing goes stale.
    for protocol in ("gs", "gcs", "s3"):
        fsspec.config.conf.setdefault(protocol, {}).setdefault("use_listings_cache", False)
    if not (gcsfs := logging.getLogger("gcsfs")).level:
        gcsfs.setLevel(logging.CRITICAL)  # It logs a traceback for each error that it raises.
    gpath._PREFIX_TO_BACKEND[scheme] = _Buckets()
    gpath._is_tf_installed.cache_clear()  # A program may have used epath before it imported this module.
    # A new pod may be given its credentials some seconds late, and a client looks for them only once.
    for wait in (*WAITS[:3], None):
        try:
            retry(f"{scheme}://{bucket}", lambda: fsspec.filesystem(scheme).info(bucket))
            return
        except Refused as error:
            # Access may be granted to a prefix alone. Without credentials it is granted to nothing.
            if isinstance(error.__cause__, OSError):
                return
            if wait is None:
                raise
            time.sleep(wait)
            fsspec.get_filesystem_class(scheme).clear_instance_cache()
        except (OSError, ValueError) as error:
            raise InputError(
                f"{scheme}://{bucket}: no such bucket ({reason(error)}). Check its name."
            ) from error


def as_path(path: epath.PathLike) -> epath.Path:
    """A user's path, checked and ready for `pathlib`'s methods."""
    text = os.fspath(path)
    scheme, is_url, rest = text.partition("://")
    if not is_url or "/" in scheme:
        return epath.Path(os.path.expanduser(text))
    if scheme not in _CLIENTS:
        raise InputError(f"{text}: paths may be local, gs:// or s3://. Download it first.")
    _connect(scheme, rest.partition("/")[0])
    return epath.Path(text)


def info(path: epath.PathLike) -> dict[str, Any]:
    """Its `type` (file or directory), its `size`, and a `version` that changes when it is written."""
    if is_bucket(path):
        found = retry(path, lambda: filesystem(path).info(os.fspath(path)))
        kind, size, version = found["type"], found["size"], found.get("ETag") or found.get("generation")
    else:
        found = retry(path, lambda: os.stat(path))
        kind = "directory" if stat.S_ISDIR(found.st_mode) else "file"
        size, version = found.st_size, found.st_mtime_ns
    return {"type": kind, "size": size, "version": version}


def _type(path: epath.PathLike) -> str | None:
    try:
        return info(path)["type"]
    except _ABSENT:
        return None
    except Refused:
        if not os.fspath(path).startswith("gs://"):
            raise
        # Access to `team/` does not cover the name `team`.
        return "directory" if listing(epath.Path(path)) else None
    except OSError as error:
        if error.errno in (errno.ENAMETOOLONG, errno.ELOOP):
            return None
        raise


def exists(path: epath.PathLike) -> bool:
    """False only if the storage says so. `os.path.exists` also answers False when the storage fails."""
    return _type(path) is not None


def is_dir(path: epath.PathLike) -> bool:
    """As strict as `exists`."""
    return _type(path) == "directory"


def listing(folder: epath.Path) -> list[epath.Path]:
    """What the folder holds, sorted. Empty if there is no such folder, and an error if that is unknown."""
    try:
        names = retry(folder, lambda: _names(folder) if is_bucket(folder) else os.listdir(folder))
    except _ABSENT:
        return []
    return [folder / name for name in sorted(names)]


def _names(folder: epath.Path) -> Iterable[str]:
    scheme, _, own = f"{folder}/".partition("://")
    bucket, _, prefix = own.partition("/")
    # Given an empty folder, gcsfs goes on to ask for an object of that name, which may be out of bounds.
    where = {"path": bucket, "prefix": prefix} if scheme == "gs" else {"path": own}
    return {key[len(own) :].rstrip("/") for key in filesystem(folder).ls(**where, detail=False)} - {""}


def read_bytes(path: epath.Path) -> bytes:
    return retry(path, lambda: filesystem(path).cat_file(str(path)) if is_bucket(path) else path.read_bytes())


def write_atomically(path: epath.Path, content: bytes | str) -> None:
    """Whenever the process is killed, `path` holds either its old content or all of the new."""
    data = content.encode() if isinstance(content, str) else content
    retry(path, lambda: _write(path, data))


def _write(path: epath.Path, data: bytes) -> None:
    if is_bucket(path):
        # An object appears whole or not at all.
        filesystem(path).pipe_file(str(path), data)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.parent / f".{path.name}.{uuid.uuid4().hex}"
    try:
        with open(partial, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def remove(path: epath.Path) -> None:
    """A file, or a folder with all that it holds. It need not exist."""
    with contextlib.suppress(FileNotFoundError):
        retry(path, path.rmtree)


def kvstore(path: epath.Path) -> dict[str, Any]:
    """TensorStore's name for the folder `path`."""
    if not is_bucket(path):
        return {"driver": "file", "path": os.path.abspath(path) + "/"}
    bucket, _, prefix = str(path)[len("gs://") :].partition("/")
    spec: dict[str, Any] = {"bucket": bucket, "path": prefix + "/" if prefix else ""}
    if str(path).startswith("gs://"):
        return {"driver": "gcs", **spec}
    if os.environ.get("AWS_ACCESS_KEY_ID"):
        # Else TensorStore prints an error for each other place that it looks in, whenever it opens anything.
        spec["aws_credentials"] = {"type": "environment"}
    if endpoint := os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL"):
        spec["endpoint"] = endpoint.rstrip("/")
    if region := os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION"):
        spec["aws_region"] = region
    return {"driver": "s3", **spec}


class _Buckets(backend._FileSystemSpecBackend):
    """How epath, and so Orbax, looks into a bucket."""

    def exists(self, path: epath.PathLike) -> bool:
        return exists(path)

    def isdir(self, path: epath.PathLike) -> bool:
        return is_dir(path)

    def makedirs(self, path: epath.PathLike, **_: Any) -> None:
        """A bucket has no folders. The clients would try to create the bucket if they may not inspect it."""

    mkdir = makedirs


def cache_folder(name: str) -> str:
    """For what can be made again if it is lost."""
    return os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "k3train", name)
