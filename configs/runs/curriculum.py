"""Four context stages with MTP, on a laptop: k3train train --config curriculum --workdir runs/curriculum"""

from ml_collections import ConfigDict

from k3train.config.files import base_config


def get_config() -> ConfigDict:
    config = base_config("tiny")
    config.model.update(hidden_size=64, num_hidden_layers=4, intermediate_size=128, mtp_layers=1)
    config.model.update(routed_expert_hidden_size=32, moe_intermediate_size=32)
    config.train.steps = 400
    config.stages = [
        {"seq_len": length, "batch_size": 2048 // length, "share": share}
        for length, share in ((32, 4), (64, 2), (128, 1), (256, 1))
    ]
    config.optimizer.peak_lr = 1e-2
    config.compute.update(remat="none", cpu_split=2)
    config.eval.every = config.checkpoint.every = 100
    return config
