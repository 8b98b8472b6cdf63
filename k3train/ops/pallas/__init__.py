"""The TPU backends. Each has the contract of its XLA op, and is imported only when it is wanted."""
