"""Requests of every kind, their completion, and what a rank reports while it waits."""
