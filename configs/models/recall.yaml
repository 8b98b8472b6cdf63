# One sub-layer of each kind: the model of the convergence tests. Its experts can be quantised.
vocab_size: 272
hidden_size: 64
num_hidden_layers: 2
attn_res_block_size: 1
kda_num_heads: 2
kda_head_dim: 64 # As many as the task has keys. With 32, some seeds stall near 93%.
num_attention_heads: 2
q_lora_rank: 32
kv_lora_rank: 48
qk_nope_head_dim: 16
qk_rope_head_dim: 16
v_head_dim: 32
intermediate_size: 64
num_experts: 16
num_experts_per_token: 2
routed_expert_hidden_size: 32
moe_intermediate_size: 32
num_shared_experts: 1
