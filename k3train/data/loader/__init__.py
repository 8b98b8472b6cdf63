"""From sources to batches, in an order that a checkpoint can resume."""
