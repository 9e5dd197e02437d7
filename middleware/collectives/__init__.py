"""Barriers, broadcasts and reductions over some nodes."""
