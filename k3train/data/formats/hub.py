"""Data sets on the Hugging Face hub, named `hf://datasets/OWNER/NAME[@REVISION][/PATH]`."""

import os
import re
import urllib.parse
from collections.abc import Callable
from typing import Any

from k3train import storage
from k3train.errors import InputError

_PATH = re.compile(r"hf://datasets/([^/@]+/[^/@]+)(?:@(refs/(?:convert|pr)/[^/]+|[^/]+))?/?(.*)")


def is_hub(path: str) -> bool:
    return path.startswith("hf://")


def _parts(path: str) -> tuple[str, str, str]:
    if not (found := _PATH.fullmatch(path)):
        raise InputError(f"{path} is not hf://datasets/OWNER/NAME, with an optional @REVISION and /PATH.")
    return found[1], urllib.parse.unquote(found[2] or "main"), found[3].rstrip("/")


def _ask(path: str, request: Callable[..., Any], **options: Any) -> Any:
    from huggingface_hub import errors, is_offline_mode

    repository, revision, _ = _parts(path)
    try:
        return request(repository, repo_type="dataset", revision=revision, **options)
    except errors.GatedRepoError as error:
        raise storage.Refused(
            f"{path} is gated. Accept its terms on the hub, and log in with `hf auth login` or HF_TOKEN."
        ) from error
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError) as error:
        raise InputError(
            f"{path}: the hub has no such data set or revision. Check the name; if it is private, log in "
            "with `hf auth login` or HF_TOKEN."
        ) from error
    except Exception as error:  # The client has retried, and its kinds of error change between releases.
        if is_offline_mode():
            raise InputError(f"{path} has not been downloaded, and HF_HUB_OFFLINE is set.") from error
        raise storage.Unavailable(
            f"{path} could not be downloaded: {error} Run the same command again."
        ) from error


def pinned(path: str) -> str:
    """The same path at one commit. Without the hub, that is the commit which was last downloaded."""
    from huggingface_hub import snapshot_download

    repository, _, inner = _parts(path)
    # It also keeps the list of files in the cache.
    folder = _ask(path, snapshot_download, allow_patterns=["README.md", ".gitattributes"])
    return f"hf://datasets/{repository}@{os.path.basename(folder)}/{inner}".rstrip("/")


def listing(path: str) -> list[tuple[str, int, str]]:
    """The path, size and hash of every file of the data set that a pinned path lies in."""
    from huggingface_hub import get_cached_repo_tree

    root = "hf://datasets/{}@{}".format(*_parts(path))
    return [(f"{root}/{file.path}", file.size, file.blob_id) for file in _ask(path, get_cached_repo_tree)]


def download(path: str) -> str:
    """Where the file is in the hub's cache."""
    from huggingface_hub import hf_hub_download

    return _ask(path, hf_hub_download, filename=_parts(path)[2])
