"""Images and text together, from scratch: k3train train --config vision --workdir runs/vision"""

from ml_collections import ConfigDict

from k3train.config.files import base_config


def get_config() -> ConfigDict:
    config = base_config("vision")
    config.train.update(steps=600, batch_size=8, seq_len=256)
    config.data.sources = [
        {"path": "images:digits", "name": "digits", "weight": 6},
        {"path": "images:drawings", "name": "drawings"},
        {"name": "stdlib"},
    ]
    config.data.held_out = 0.2
    config.optimizer.peak_lr = 6e-3
    config.compute.update(remat="none", cpu_split=2)
    config.eval.every = config.checkpoint.every = 200
    return config
