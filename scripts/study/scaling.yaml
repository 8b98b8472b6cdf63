# The `english` preset, whose width is 64, at four widths and three lengths; a fifth width tests the law.
# Depth, the heads' size and the number of experts stay as they are.
grid: {train.steps: [200, 600, 1800]}
tune: {optimizer.peak_lr: [5e-3, 1e-2, 2e-2]}
widen: 2
seeds: [0, 1, 2]
repeat: best
hold_out: [w96]
arms:
  w16:
    tune: {optimizer.peak_lr: [1e-2, 2e-2, 4e-2]}
    model: {hidden_size: 16, kda_num_heads: 1, num_attention_heads: 1, q_lora_rank: 8, kv_lora_rank: 8,
            intermediate_size: 32, routed_expert_hidden_size: 8, moe_intermediate_size: 8}
  w32:
    model: {hidden_size: 32, kda_num_heads: 2, num_attention_heads: 2, q_lora_rank: 16, kv_lora_rank: 16,
            intermediate_size: 64, routed_expert_hidden_size: 16, moe_intermediate_size: 16}
  w48:
    model: {hidden_size: 48, kda_num_heads: 3, num_attention_heads: 3, q_lora_rank: 24, kv_lora_rank: 24,
            intermediate_size: 96, routed_expert_hidden_size: 24, moe_intermediate_size: 24}
  w64:
  w96:
    grid: {train.steps: [1800]}
    tune: {optimizer.peak_lr: [2.5e-3, 5e-3, 1e-2]}
    model: {hidden_size: 96, kda_num_heads: 6, num_attention_heads: 6, q_lora_rank: 48, kv_lora_rank: 48,
            intermediate_size: 192, routed_expert_hidden_size: 48, moe_intermediate_size: 48}
