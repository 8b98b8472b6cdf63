"""Finding files, and reading their records: one reader for each format."""
