"""One student of the chain's RL teachers: k3train train --config distill --init-from runs/posttrain/sft"""

from ml_collections import ConfigDict

from k3train.config import files

TEACHERS = [
    ("rl", "sums", "max"),
    ("rl-high", "sums", "high"),
    ("rl-low", "sums", "low"),
    ("rl-sorting", "sorting", "max"),
    ("rl-lookup", "lookup", "max"),
]


def get_config() -> ConfigDict:
    config = files.get_config("rl")
    config.objective = "distill"
    config.train.update(steps=150, seq_len=192)
    config.rl.update(environment=None, group_size=1)
    config.distill.teachers = [
        {"path": f"runs/posttrain/{run}", "environment": environment, "effort": effort}
        for run, environment, effort in TEACHERS
    ]
    config.optimizer.peak_lr = 2e-3
    config.eval.every = config.checkpoint.every = 75
    return config
