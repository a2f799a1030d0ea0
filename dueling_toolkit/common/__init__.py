"""Errors, files, processes and signals."""
