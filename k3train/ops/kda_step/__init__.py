"""All that KDA does to one token between its projections."""
