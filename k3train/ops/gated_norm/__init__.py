"""The norm and gate of KDA's output."""
