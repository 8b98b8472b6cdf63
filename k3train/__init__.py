"""Train the Kimi K3 architecture in JAX."""

import importlib
import time
from typing import Any

__version__ = "0.1.0"
# A file that has changed since then may not be the code that is running.
_IMPORTED_AT = time.time()

# Imported on first use, so that the command line and data workers start without JAX.
_EXPORTS = {
    "BatchIterator": "k3train.objectives.data",
    "Dataset": "k3train.objectives.data",
    "NextToken": "k3train.objectives.pretrain",
    "Objective": "k3train.objectives.base",
    "Sublayer": "k3train.model.sublayer",
    "Term": "k3train.objectives.base",
    "build": "k3train.execution.build",
    "generate": "k3train.inference.generation",
    "get_config": "k3train.config.files",
    "hf_tensors": "k3train.checkpoint.hf.layout",
    "load": "k3train.checkpoint.load",
    "save": "k3train.checkpoint.save",
    "train": "k3train.trainer.run",
    "update_router_biases": "k3train.optim.recipe",
}
__all__ = [*_EXPORTS, "layers", "ops", "optim"]


def __getattr__(name: str) -> Any:
    if name in _EXPORTS:
        return getattr(importlib.import_module(_EXPORTS[name]), name)
    if name in __all__:
        return importlib.import_module(f"k3train.{name}")
    raise AttributeError(f"module 'k3train' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
