"""XTML, K3's chat format."""
