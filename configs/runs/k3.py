"""The released text model, for 2,048 chips: k3train plan --config k3 --hardware v5p --devices 2048"""

from ml_collections import ConfigDict

from k3train.config.files import base_config


def get_config() -> ConfigDict:
    config = base_config("k3")
    config.train.update(steps=250_000, batch_size=4096, seq_len=8192)
    config.optimizer.peak_lr = 2e-4
    config.mesh.expert = 32
    config.compute.offload_activations = True
    config.eval.every = config.checkpoint.every = 1000
    config.cluster.accelerator = True
    return config
