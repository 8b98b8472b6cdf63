"""Learning-rate schedules."""

import math

from k3train.config.curriculum import tokens_through
from k3train.config.schema import Config


def _scheduled(config: Config, step: int) -> float:
    """The schedule runs on tokens if any length is given in them, and else on steps."""
    cfg, spans = config.optimizer, config.planned_spans
    given = config.train.tokens, cfg.warmup_tokens, cfg.decay_tokens, *(s.tokens for s in config.stages)
    first, now, end = (tokens_through(spans, at) if any(given) else at for at in (1, step, spans[-1].last))
    warmup = max(first, cfg.warmup_tokens or round(cfg.warmup_fraction * end))
    if now <= warmup:
        return now / warmup
    if cfg.schedule == "cosine":
        left = (1 + math.cos(math.pi * (now - warmup) / (end - warmup))) / 2
    else:
        decay = cfg.decay_tokens or round(cfg.decay_fraction * end)
        left = min(1, (end - now) / decay) if decay else 1
    return cfg.final_lr_fraction + (1 - cfg.final_lr_fraction) * left


def learning_rate(config: Config, step: int) -> float:
    """The rate of `step`, counted from 1."""
    cfg, start = config.optimizer, config.cooldown.start_step
    if not start or step <= start:
        return cfg.peak_lr * _scheduled(config, step)
    high, left = _scheduled(config, start), (config.steps - step) / (config.steps - start)
    low = min(cfg.final_lr_fraction, high)
    return cfg.peak_lr * (low + (high - low) * left)
