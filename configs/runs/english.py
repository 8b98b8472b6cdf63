"""The study's baseline, on the text of scripts/english.py: k3train train --config english"""

from ml_collections import ConfigDict

from k3train.config.files import base_config


def get_config() -> ConfigDict:
    config = base_config("english")
    config.data.path = "runs/english/*.jsonl"
    config.train.update(steps=1200, batch_size=8, seq_len=128)
    config.optimizer.update(peak_lr=5e-3, warmup_fraction=0.05)
    config.compute.update(remat="none", scan_layers=False)
    config.eval.update(every=300, batches=96)
    config.checkpoint.update(every=300, keep=1)
    return config
