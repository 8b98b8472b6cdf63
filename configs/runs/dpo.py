"""Preference tuning: k3train train --config dpo --init-from runs/sft --config.data.path=pairs.jsonl"""

from ml_collections import ConfigDict

from k3train.config import files


def get_config() -> ConfigDict:
    config = files.get_config("sft")
    config.objective = "dpo"
    config.train.update(steps=None, epochs=1.0)
    config.optimizer.peak_lr = 3e-4
    config.qat.start_step = None  # That of the source is kept.
    return config
