"""For eight 80 GB GPUs: k3train plan --config one_node --hardware h100 --devices 8"""

from ml_collections import ConfigDict

from k3train.config.files import base_config


def get_config() -> ConfigDict:
    config = base_config("one_node")
    config.train.update(steps=50_000, batch_size=128, seq_len=8192, microbatches=16)
    config.optimizer.peak_lr = 6e-4
    config.mesh.expert = 8
    config.eval.every = config.checkpoint.every = 1000
    config.cluster.accelerator = True
    return config
