"""A pytest plugin and assertions for MPI programs."""

# This package is pytest's entry point. Naming the plugin here keeps pytest out of a plain import.
pytest_plugins = ["middleware.testing.plugin"]
