"""The study's baseline, on the text of scripts/english.py: k3train train --config english"""

from ml_collections import ConfigDict

from k3train.config.files import base_config


def get_config() -> ConfigDict:
    config = base_config("tiny")
    config.model.update(
        hidden_size=64,
        num_hidden_layers=4,
        kda_num_heads=4,
        kda_head_dim=16,
        num_attention_heads=4,
        q_lora_rank=32,
        kv_lora_rank=32,
        qk_nope_head_dim=16,
        qk_rope_head_dim=8,
        v_head_dim=16,
        intermediate_size=128,
        routed_expert_hidden_size=32,
        moe_intermediate_size=32,
    )
    config.data.path = "runs/english/*.jsonl"
    config.train.update(steps=1200, batch_size=8, seq_len=128)
    config.optimizer.update(peak_lr=5e-3, warmup_fraction=0.05)
    config.compute.update(remat="none", scan_layers=False)
    config.eval.update(every=300, batches=96)
    config.checkpoint.update(every=300, keep=1)
    return config
