"""Paths as Orbax needs them. It knows local folders and `gs://`, and is taught `s3://` here."""

import functools
import os
from typing import Any

from etils import epath
from orbax.checkpoint._src.serialization import tensorstore_utils

from k3train import storage

_STAND_IN = "/k3train-s3/"


@functools.cache
def _teach_s3() -> None:
    """Has Orbax describe a local folder to TensorStore, then puts the bucket in that folder's place."""
    build = tensorstore_utils.build_kvstore_tspec

    def in_bucket(local: dict[str, Any]) -> dict[str, Any]:
        return storage.kvstore(epath.Path("s3://" + local["path"].removeprefix(_STAND_IN)))

    def build_anywhere(directory: str, *args: Any, **kwargs: Any) -> dict[str, Any]:
        if not directory.startswith("s3://"):
            return build(directory, *args, **kwargs)
        spec = build(_STAND_IN + directory.removeprefix("s3://"), *args, **kwargs)
        if spec["driver"] == "ocdbt":
            spec.pop("manifest", None)
            return spec | {"base": in_bucket(spec["base"])}
        file = in_bucket(spec)
        return file | {"path": file["path"].rstrip("/")}

    tensorstore_utils.build_kvstore_tspec = build_anywhere


def orbax_path(path: epath.Path) -> epath.Path:
    if str(path).startswith("s3://"):
        _teach_s3()
    return path if storage.is_bucket(path) else epath.Path(os.path.abspath(path))
