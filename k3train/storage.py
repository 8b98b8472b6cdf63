"""Paths that may be local, `gs://` or `s3://`."""

import functools
import importlib.util
import os
import uuid
from typing import Any

import fsspec
from etils import epath

from k3train.errors import InputError

_CLIENTS = {"gs": "gcsfs", "s3": "s3fs"}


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
    try:
        fsspec.filesystem(scheme).info(bucket)
    except PermissionError:
        pass  # Access may be granted to a prefix alone.
    except Exception as error:  # Each client has its own family of exceptions.
        raise InputError(
            f"{scheme}://{bucket} cannot be reached: {type(error).__name__}: {error}. Check its name and "
            "your credentials."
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


def write_atomically(path: epath.Path, content: bytes | str) -> None:
    """Whenever the process is killed, `path` holds either its old content or all of the new."""
    data = content.encode() if isinstance(content, str) else content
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


def cache_folder(name: str) -> str:
    """For what can be made again if it is lost."""
    return os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "k3train", name)
