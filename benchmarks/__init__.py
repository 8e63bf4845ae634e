"""Times stillrun beside its peers: `python -m benchmarks --help`."""
