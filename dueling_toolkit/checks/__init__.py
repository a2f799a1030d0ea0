"""Tests of a student's own code, by its behavior."""
