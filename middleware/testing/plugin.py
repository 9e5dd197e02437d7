"""Loads the pytest plugin, which lies outside this package."""

pytest_plugins = ["pytest_middleware.plugin"]
