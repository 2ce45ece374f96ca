"""Finding a set's files: layouts, YAML, discovery and pairing."""
