"""Direct preference optimisation: the loss, and the reference's log-probabilities."""
