"""The TPU backends. Each has the contract of the XLA op of the same file name, and is imported on demand."""
