"""Times stillrun from C++ and behind the example server: `python -m benchmarks.serving --help`."""
