"""Sources whose documents have images."""
