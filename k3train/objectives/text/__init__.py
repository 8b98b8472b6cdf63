"""Stored text as an objective's data: its batches, and its held-out figures."""
