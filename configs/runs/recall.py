"""Associative recall of 32 pairs in 256 tokens: k3train train --config recall --workdir runs/recall"""

from ml_collections import ConfigDict

from k3train.config.files import base_config


def get_config() -> ConfigDict:
    config = base_config("recall")
    config.data.path = "task:recall:pairs=32:values=64"
    # Recall is found all at once, and far sooner among few pairs. The second stage has the full task alone.
    sizes = (4, 32), (12, 64), (32, 128)
    short = [{"path": f"task:recall:pairs={pairs}:length={length}"} for pairs, length in sizes]
    config.stages = [{"steps": 240, "sources": short}, {}]
    config.train.update(steps=600, batch_size=4, seq_len=256)
    config.optimizer.update(
        peak_lr=1e-2, schedule="wsd", warmup_fraction=0.02, decay_fraction=0.5, final_lr_fraction=0.0
    )
    config.compute.update(dtype="float32", remat="none", scan_layers=False)
    config.eval.update(every=120, batches=16)
    config.checkpoint.every = 360
    return config
