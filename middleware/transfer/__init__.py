"""Binds a plan to buffers, which makes it a persistent request."""
