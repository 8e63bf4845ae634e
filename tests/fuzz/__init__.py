"""Random programs compared with eager. Run `PYTHONPATH=tests python -m fuzz --help` for long runs."""
