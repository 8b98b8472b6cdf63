"""Decoding with the hybrid cache."""
