"""Paths as Orbax needs them. It knows local folders and `gs://`, and has no hook for another storage."""

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any

from etils import epath
from orbax.checkpoint._src.serialization import tensorstore_utils

from k3train import storage

_STAND_IN = "/k3train-s3/"
_build_spec = tensorstore_utils.build_kvstore_tspec
# A save goes on in the background, so calls overlap, and the last to end takes the patch away.
_lock, _calls = threading.Lock(), list[epath.Path]()


def _in_bucket(local: dict[str, Any]) -> dict[str, Any]:
    return storage.kvstore(epath.Path("s3://" + local["path"].removeprefix(_STAND_IN)))


def _build_s3_spec(directory: str, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """Has Orbax describe a local folder to TensorStore, then puts the bucket in that folder's place."""
    if not directory.startswith("s3://"):
        return _build_spec(directory, *args, **kwargs)
    spec = _build_spec(_STAND_IN + directory.removeprefix("s3://"), *args, **kwargs)
    if spec["driver"] == "ocdbt":
        spec.pop("manifest", None)
        return spec | {"base": _in_bucket(spec["base"])}
    file = _in_bucket(spec)
    return file | {"path": file["path"].rstrip("/")}


@contextlib.contextmanager
def orbax_path(path: epath.Path) -> Iterator[epath.Path]:
    """What Orbax is to be given. For `s3://`, it is patched while the block lasts."""
    if not str(path).startswith("s3://"):
        yield path if storage.is_bucket(path) else epath.Path(os.path.abspath(path))
        return
    with _lock:
        _calls.append(path)
        tensorstore_utils.build_kvstore_tspec = _build_s3_spec
    try:
        yield path
    finally:
        with _lock:
            _calls.remove(path)
            if not _calls:
                tensorstore_utils.build_kvstore_tspec = _build_spec
