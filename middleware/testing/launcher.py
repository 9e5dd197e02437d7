"""Starts and stops MPI jobs, as the pytest plugin does."""

from pytest_middleware.launcher import find_launcher, run_python, start_python, stop, was_launched

__all__ = ["find_launcher", "run_python", "start_python", "stop", "was_launched"]
