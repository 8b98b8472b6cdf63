"""Keys that a command sets, and that its run would never read."""

import operator
from collections.abc import Collection, Iterator

from k3train.config.changes import is_named
from k3train.config.code import is_code
from k3train.config.parse import key_types
from k3train.config.schema import Config


def _idle(config: Config) -> Iterator[tuple[str, object, str]]:
    """Keys or sections, whether they are idle, and when that is."""
    objective, optimizer, stages, model = config.objective, config.optimizer, config.stages, config.model
    yield "rl", not config.samples, f"on the objective {objective}"
    for section in ("distill", "dpo", "draft"):
        yield section, objective != section, f"on the objective {objective}"
    yield "train.mtp_weight", config.train.mtp_weight and objective == "dpo", "on the objective dpo"
    yield "train.mtp_weight", config.train.mtp_weight and not model.mtp_layers, "when model.mtp_layers is 0"
    for rule in ("weight_rule", "activation_rule"):
        yield f"qat.{rule}", config.qat.start_step is None, "without qat.start_step"
    for name in ("per_head", "weight_decay", "momentum", "adam_b1", "adam_b2", "adam_eps"):
        yield f"optimizer.{name}", is_code(optimizer.name), "on your own optimiser; use optimizer.options"
    yield "optimizer.warmup_fraction", optimizer.warmup_tokens, "when optimizer.warmup_tokens is set"
    yield "optimizer.decay_fraction", optimizer.decay_tokens, "when optimizer.decay_tokens is set"
    for keys, fields in (
        (("train.seq_len",), ("seq_len",)),
        (("train.batch_size", "train.batch_tokens"), ("batch_size", "batch_tokens")),
        (("train.microbatches",), ("microbatches",)),
        (("data.path", "data.sources"), ("sources",)),
        (("mesh",), ("mesh",)),
        (("compute",), ("compute",)),
    ):
        replaced = stages and all(any(getattr(stage, name) for name in fields) for stage in stages)
        yield from ((key, replaced, "when every one of the stages sets its own") for key in keys)


def unused_keys(config: Config, named: Collection[str]) -> Iterator[str]:
    """One problem for each named key that is idle, unless it has its default value."""
    for key in (key for key in key_types() if key in named):
        value = operator.attrgetter(key)
        for section, idle, when in _idle(config):
            if idle and is_named(key, [section]) and value(config) != value(Config()):
                yield f"{key}: has no effect {when}"
