"""The released text model, for 2,048 chips: k3train plan --config k3 --hardware v5p --devices 2048"""

from ml_collections import ConfigDict

from k3train.config.files import base_config


def get_config() -> ConfigDict:
    config = base_config("k3")
    config.train.update(steps=1_000_000, batch_size=1024, seq_len=8192, microbatches=4)
    config.optimizer.peak_lr = 2e-4
    config.mesh.update(stage=4, interleave=6, expert=32, context=2)
    config.eval.every = config.checkpoint.every = 1000
    config.cluster.accelerator = True
    return config
