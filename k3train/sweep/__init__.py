"""What `k3train sweep` runs: a grid of runs, their tuning, and what they show."""
