"""What a run's config leaves to its tokenizer and its data: new tokens' rows, and the length of an epoch."""

import dataclasses
import math
from typing import Any

from k3train.config.files import load_config
from k3train.config.run import UNCOUNTED, TrainConfig
from k3train.config.schema import Config
from k3train.console import log
from k3train.errors import InputError
from k3train.objectives.data import Dataset
from k3train.tokenizers.base import CHAT_TOKENS, Tokenizer

# Tensor cores need it of the head's width.
_ROW_MULTIPLE = 8


def _replaced(config: Config, section: str, **values: Any) -> Config:
    return dataclasses.replace(config, **{section: dataclasses.replace(getattr(config, section), **values)})


def with_new_tokens(config: Config, before: Tokenizer, after: Tokenizer) -> Config:
    """Tokens that were added to a model's tokenizer take its spare rows, or else new ones."""
    if not (added := sorted(after.specials.keys() - before.specials.keys())):
        return config
    if not config.lora.rank and (frozen := {"embedding", "head"}.intersection(config.train.freeze)):
        raise InputError(
            f"train.freeze: with the {min(frozen)} frozen, the new chat tokens could not be learnt."
        )
    new, own = {after.specials[name] for name in added}, config.lora.token_ids
    if own is not None and not new <= set(own):
        raise InputError(f"lora.token_ids: must include the new chat tokens, {sorted(new)}, or be unset.")
    size = config.model.vocab_size
    if before.vocab_size <= size < after.vocab_size:
        config = _replaced(config, "model", vocab_size=after.vocab_size + -after.vocab_size % _ROW_MULTIPLE)
    rows = "spare rows" if config.model.vocab_size == size else f"new rows, for {config.model.vocab_size:,}"
    log.info(f"The tokenizer gains {', '.join(added)}, in the embedding's {rows}.")
    return config


def for_adapter(config: Config, tokenizer: Tokenizer, has_mtp: bool) -> Config:
    """With the rows that train, and with an MTP layer that the base lacks among the whole parts."""
    if not (lora := config.lora).rank:
        return config
    ids = lora.token_ids
    if ids is None:
        ids = tuple(sorted(tokenizer.specials[name] for name in CHAT_TOKENS)) if config.chats else ()
    if bad := [i for i in ids if not 0 <= i < config.model.vocab_size]:
        raise InputError(f"lora.token_ids: {bad[0]} is not one of the model's {config.model.vocab_size} ids")
    is_new = config.model.mtp_layers and not has_mtp and "mtp" not in lora.whole
    if is_new and "mtp" in config.train.freeze:
        raise InputError("train.freeze: the base has no MTP layer to freeze. Set model.mtp_layers to 0.")
    return _replaced(config, "lora", token_ids=ids, whole=(*lora.whole, "mtp") if is_new else lora.whole)


def as_begun(config: Config, before: Config) -> Config:
    """For a run that resumes: what was filled in when it began."""
    ids, whole = config.lora.token_ids, config.lora.whole
    if config.lora.rank:
        ids = before.lora.token_ids if ids is None else ids
        whole = before.lora.whole if (*whole, "mtp") == before.lora.whole else whole
    config = _replaced(config, "lora", token_ids=ids, whole=whole)
    return _replaced(config, "train", steps=before.train.steps) if config.train.epochs else config


def in_steps(config: Config, data: Dataset, is_new: bool) -> Config:
    """With the steps that `train.epochs` comes to."""
    if (tokens := data.epoch_tokens()) is None:
        raise InputError("train.epochs: this objective's data have no length. Give train.steps.")
    train = config.train
    steps = math.ceil((train.epochs or 1) * tokens / (train.batch_size * train.seq_len))
    if is_new and train.steps not in (UNCOUNTED, TrainConfig.steps, steps):
        raise InputError(
            f"train.epochs: they come to {steps:,} steps, and train.steps is {train.steps:,}. Unset one."
        )
    return load_config(_replaced(config, "train", steps=steps))
