"""Chat fine-tuning: k3train train --config sft --init-from runs/tiny --config.data.path=chats.jsonl"""

from ml_collections import ConfigDict

from k3train.config import files


def get_config() -> ConfigDict:
    config = files.get_config("chat_base")
    config.objective = "sft"
    config.model.mtp_layers = 0  # The source's MTP layer is kept, if it has one.
    config.train.update(steps=600, batch_size=8, seq_len=512)
    config.data.update(tokenizer="auto", held_out=0.02)
    config.optimizer.update(peak_lr=6e-3, balancing="none")
    config.qat.start_step = 0
    return config
