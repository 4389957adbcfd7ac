"""One builder for each operator and net. Each module lists its own in `BUILDERS`."""
