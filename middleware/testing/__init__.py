"""A pytest plugin and assertions for MPI programs."""
