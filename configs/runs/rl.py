"""RL on one environment: k3train train --config rl --init-from runs/posttrain/sft"""

from ml_collections import ConfigDict

from k3train.config import files


def get_config() -> ConfigDict:
    config = files.get_config("sft")
    config.objective = "rl"
    config.train.update(steps=40, batch_size=64, seq_len=160)
    config.rl.update(environment="sums", finish_fraction=0.8, cache_block=16, reference_samples=8)
    config.optimizer.update(peak_lr=1.5e-3, warmup_fraction=0.05, weight_decay=0.0)
    config.eval.update(every=20, batches=4)
    config.checkpoint.every = 20
    return config
