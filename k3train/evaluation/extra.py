"""What must hold before lm-eval is imported."""

import importlib.util
import os

from k3train.errors import InputError


def require_lm_eval() -> None:
    if importlib.util.find_spec("lm_eval") is None:
        raise InputError("lm-eval's tasks need the eval extra: pip install 'k3train[eval]'")
    # Its bootstrap would fork, which can deadlock beside JAX's threads.
    os.environ.setdefault("DISABLE_MULTIPROC", "1")
    # `datasets` would report each load to a server, even that of a local file.
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
