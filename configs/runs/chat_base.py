"""The base model of the post-training chain: scripts/posttrain.sh"""

from ml_collections import ConfigDict

from k3train.config.files import base_config


def get_config() -> ConfigDict:
    config = base_config("posttrain")
    config.train.update(steps=500, batch_size=16, seq_len=128)
    config.optimizer.update(peak_lr=1e-2, warmup_fraction=0.03)
    config.compute.update(remat="none", scan_layers=False)
    config.eval.update(every=250, batches=4)
    config.checkpoint.update(every=250, keep=1)
    return config
