"""For one 80 GB GPU: k3train plan --config one_gpu --hardware h100 --devices 1"""

from ml_collections import ConfigDict

from k3train.config.files import base_config


def get_config() -> ConfigDict:
    config = base_config("one_gpu")
    config.train.update(steps=20_000, batch_size=32, seq_len=8192, microbatches=8)
    config.optimizer.peak_lr = 1e-3
    config.eval.every = config.checkpoint.every = 1000
    config.cluster.accelerator = True
    return config
