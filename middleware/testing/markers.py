"""Reads and checks the plugin's markers and time limits."""

import math

import pytest


def rank_counts(item: pytest.Item) -> list[int]:
    """The counts in a test's `mpi_ranks` marker, or none if it has no such marker."""
    marker = item.get_closest_marker("mpi_ranks")
    if marker is None:
        return []
    if marker.kwargs or not marker.args or any(type(n) is not int or n < 1 for n in marker.args):
        given = [*map(repr, marker.args), *(f"{name}={value!r}" for name, value in marker.kwargs.items())]
        raise pytest.UsageError(
            f"{item.nodeid}: mpi_ranks({', '.join(given)}) must list positive integers, "
            "as in mpi_ranks(1, 2, 4)"
        )
    return sorted(set(marker.args))


def time_limit(item: pytest.Item) -> float:
    """The seconds that a test may take, with its fixtures."""
    marker = item.get_closest_marker("mpi_timeout")
    if marker is None:
        return configured_seconds(item.config, "mpi_timeout")
    return _seconds(f"{item.nodeid}: mpi_timeout", marker.args[0] if len(marker.args) == 1 else marker.args)


def configured_seconds(config: pytest.Config, name: str) -> float:
    """A limit from the command line, or else from the configuration file."""
    option = config.getoption(name)
    if option is None:
        return _seconds(name, config.getini(name))
    return _seconds("--" + name.replace("_", "-"), option)


def _seconds(source: str, value: object) -> float:
    try:
        seconds = float(str(value))
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise pytest.UsageError(f"{source} is {value!r}; give a number of seconds, or 0 for no limit")
    return seconds or math.inf
