"""Partitioned communication, from ordinary messages and shared memory. See docs/partitioned.md."""
