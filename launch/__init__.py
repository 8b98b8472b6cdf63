"""Launchers: each starts `k3train train` on one kind of cluster. Installed as `k3train.launch`."""
