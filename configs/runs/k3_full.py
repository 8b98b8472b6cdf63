"""K3 with MTP, vision and its four context stages: k3train plan --config k3_full --stage 4

The lengths of rows are Moonshot's. The tokens, the batches and the meshes, for 2,048 chips, are our choice.
"""

from ml_collections import ConfigDict

from k3train.config import files
from k3train.config.parse import to_dict
from k3train.config.vision import VisionConfig


def get_config() -> ConfigDict:
    config = files.get_config("k3")
    config.model.update(mtp_layers=1, vision=to_dict(VisionConfig()))
    config.train.update(steps=None, tokens=15e12)
    config.stages = [
        {"seq_len": 2**13},
        {"seq_len": 2**16, "tokens": 1e12, "batch_size": 512, "mesh": {"expert": 32, "context": 4}},
        {"seq_len": 2**18, "tokens": 2e11, "batch_size": 128, "mesh": {"expert": 32, "context": 16}},
        {"seq_len": 2**20, "tokens": 1e11, "batch_size": 16, "mesh": {"expert": 16, "context": 128}},
    ]
    return config
