"""Reads and checks the plugin's markers. Each gives way to a project's own of the same name."""

import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import TypeVar

import pytest

from .settings import as_seconds, configured_seconds

Value = TypeVar("Value")
DECLARATIONS = [
    "mpi_ranks(*counts): run this test on each of these numbers of ranks",
    "mpi_timeout(seconds): this MPI test's own time limit; 0 for none",
]


def rank_counts(item: pytest.Item) -> list[int]:
    """The counts in a test's `mpi_ranks` marker, or none if it has no such marker."""
    return _read(item, "mpi_ranks", _counts) or []


def time_limit(item: pytest.Item) -> float:
    """The seconds that a test may take, with its fixtures."""
    return _read(item, "mpi_timeout", _seconds) or configured_seconds(item.config, "mpi_timeout")


def belongs_to_project(config: pytest.Config, name: str) -> bool:
    """Whether the project declares a marker and has code for it. Some declare ours, for --strict-markers."""
    if not _is_declared_by_project(config, name) or config.pluginmanager.has_plugin("middleware.testing"):
        return False
    modules = [one for one in config.pluginmanager.get_plugins() if isinstance(one, ModuleType)]
    files = [getattr(one, "__file__", None) for one in modules if one.__package__ != __package__]
    return any(_mentions(file, name) for file in files if file)


def _is_declared_by_project(config: pytest.Config, name: str) -> bool:
    return any(re.match(rf"{name}\b", line) for line in config.getini("markers") if line not in DECLARATIONS)


@cache
def _mentions(file: str, name: str) -> bool:
    return Path(file).is_file() and name.encode() in Path(file).read_bytes()


def _read(item: pytest.Item, name: str, parse: Callable[[str, pytest.Mark], Value]) -> Value | None:
    marker = item.get_closest_marker(name)
    if marker is None or belongs_to_project(item.config, name):
        return None
    try:
        return parse(f"{item.nodeid}: {name}", marker)
    except pytest.UsageError:
        if _is_declared_by_project(item.config, name):  # with arguments that mean something else
            return None
        raise


def _counts(source: str, marker: pytest.Mark) -> list[int]:
    if marker.kwargs or not marker.args or any(type(n) is not int or n < 1 for n in marker.args):
        given = [*map(repr, marker.args), *(f"{name}={value!r}" for name, value in marker.kwargs.items())]
        raise pytest.UsageError(
            f"{source}({', '.join(given)}) must list positive integers, as in mpi_ranks(1, 2, 4)"
        )
    return sorted(set(marker.args))


def _seconds(source: str, marker: pytest.Mark) -> float:
    return as_seconds(source, marker.args[0] if len(marker.args) == 1 else marker.args)
