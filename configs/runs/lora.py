"""Chat tuning with adapters: k3train train --config lora --init-from SRC --config.data.path=chats.jsonl"""

from ml_collections import ConfigDict

from k3train.config import files


def get_config() -> ConfigDict:
    config = files.get_config("sft")
    config.lora.rank = 16
    config.train.update(steps=None, epochs=3.0)
    config.qat.start_step = None  # That of the source is kept.
    return config
