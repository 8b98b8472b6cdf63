"""Writes stored weights in the released layout."""
