"""From a config to its objective. The built-in ones import JAX lazily, as their data are opened first."""

import inspect
from typing import Any

from k3train.config import code
from k3train.config.schema import Config
from k3train.errors import InputError
from k3train.objectives.base import Objective
from k3train.objectives.draft import Draft
from k3train.objectives.preference.dpo import Dpo
from k3train.objectives.pretrain import NextToken
from k3train.objectives.rl.policy import Distillation, Policy

_BUILT_IN: dict[str, Any] = {
    "pretrain": NextToken,
    "sft": NextToken,
    "rl": Policy,
    "distill": Distillation,
    "dpo": Dpo,
    "draft": Draft,
}


def objective_for(config: Config) -> Objective:
    name = config.objective
    if name in _BUILT_IN:
        return _BUILT_IN[name](config)
    with code.blaming("objective", name):
        if not (inspect.isclass(kind := code.resolve(name)) and issubclass(kind, Objective)):
            raise InputError(f"{name} must be a subclass of k3train.Objective")
        objective = kind(config, **config.objective_options)
        if not hasattr(objective, "config"):
            raise InputError(f"{name} must call super().__init__(config)")
        for method, ours in inspect.getmembers(Objective, inspect.isfunction):
            wanted = list(inspect.signature(ours).parameters)[1:]
            try:
                inspect.signature(getattr(objective, method)).bind(*wanted)
            except TypeError as error:
                if method != "__init__":
                    raise InputError(f"{name}.{method} must take ({', '.join(wanted)})") from error
    return objective
