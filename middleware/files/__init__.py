"""Checkpoints, saved states and series."""
