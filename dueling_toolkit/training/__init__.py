"""Runs, their directories, and sweeps."""
