import os

import pytest


@pytest.fixture(autouse=True)
def no_flushes(monkeypatch):
    """They would take most of the time, and only a loss of power could tell. Jobs of their own keep them."""
    monkeypatch.setattr(os, "fsync", lambda _: None)
