"""Rollouts for RL and distillation: environments, sampling, rewards, and the batches made of them."""
