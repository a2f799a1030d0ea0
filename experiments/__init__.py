"""One script per question, each run as `python -m experiments.NAME`."""
