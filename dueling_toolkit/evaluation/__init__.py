"""Policies and their scores."""
