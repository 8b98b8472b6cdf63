"""One decoding engine, for `generate`, evaluation, rollouts and speculation."""
