"""Associative recall of 32 pairs in 256 tokens: k3train train --config recall --workdir runs/recall"""

from ml_collections import ConfigDict

from k3train.config.files import base_config


def get_config() -> ConfigDict:
    config = base_config("recall")
    config.data.path = "task:recall:pairs=32:values=64"
    # Recall is found all at once, and far sooner among few pairs. The second stage has the full task alone.
    easy = [{"path": "task:recall:pairs=4:length=32"}, {"path": "task:recall:pairs=12:length=64"}]
    config.stages = [{"steps": 120, "sources": easy}, {}]
    config.train.update(steps=840, batch_size=4, seq_len=256)
    config.optimizer.update(
        peak_lr=1.5e-2, schedule="wsd", warmup_fraction=0.02, decay_fraction=0.5, final_lr_fraction=0.0
    )
    config.compute.update(dtype="float32", remat="none", scan_layers=False)
    config.eval.update(every=120, batches=16)
    config.checkpoint.every = 360
    return config
