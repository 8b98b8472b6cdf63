"""The draft model: k3train train --config draft --init-from runs/sft --config.data.path=chats.jsonl"""

from ml_collections import ConfigDict

from k3train.config import files


def get_config() -> ConfigDict:
    config = files.get_config("sft")
    config.objective = "draft"
    config.model.update(mtp_layers=1, draft=True)
    config.train.steps = 80
    config.data.format = "chat"
    config.eval.every = 0
    return config
