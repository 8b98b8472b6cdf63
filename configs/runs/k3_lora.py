"""Adapters on the released weights: k3train plan --config k3_lora --hardware h100 --devices 64"""

from ml_collections import ConfigDict

from k3train.config.files import base_config


def get_config() -> ConfigDict:
    config = base_config("k3")
    config.objective = "sft"
    config.lora.rank = 16
    config.qat.start_step = 0
    config.train.update(steps=None, epochs=1.0, batch_size=64, seq_len=8192)
    config.data.tokenizer = "auto"
    config.optimizer.peak_lr = 1e-4
    config.mesh.expert = 32
    config.cluster.accelerator = True
    return config
