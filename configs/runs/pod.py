"""For 256 TPU v5p chips: k3train plan --config pod --hardware v5p --devices 256"""

from ml_collections import ConfigDict

from k3train.config.files import base_config


def get_config() -> ConfigDict:
    config = base_config("pod")
    config.train.update(steps=200_000, batch_size=512, seq_len=8192)
    config.optimizer.peak_lr = 4e-4
    config.mesh.expert = 16
    config.eval.every = config.checkpoint.every = 1000
    config.cluster.accelerator = True
    return config
