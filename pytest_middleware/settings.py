"""The plugin's options and configuration keys. Each gives way to a project's own of the same name."""

import math
import os
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import pytest

_LIMITS = {
    "mpi_timeout": (300, "seconds an MPI test may take before the job is ended with every rank's stack"),
    "mpi_grace": (10, "seconds the other ranks get after a test failed on one, or may block after a skip"),
}
_HELP = {name: f"{text} (default {default}; 0 for no limit)" for name, (default, text) in _LIMITS.items()}
_OUR_OPTIONS = pytest.StashKey[set[str]]()


def _counts(text: str) -> list[int]:
    return [int(count) for count in text.split(",")]


_OPTIONS: dict[str, dict[str, Any]] = {
    "--mpi-timeout": {"dest": "mpi_timeout", "metavar": "SECONDS", "help": _HELP["mpi_timeout"]},
    "--mpi-grace": {"dest": "mpi_grace", "metavar": "SECONDS", "help": _HELP["mpi_grace"]},
    "--mpi-ranks": {"dest": "mpi_ranks", "metavar": "N,N", "help": "rank counts to run", "type": _counts},
}


def drop_values_from_paths(config: pytest.Config, arguments: Sequence[str]) -> None:
    """Until `--mpi-timeout 5` is defined, pytest takes 5 for a path, and so overlooks `testpaths`."""
    paths = config.known_args_namespace.file_or_dir
    for flag, value in pairwise(arguments):
        if flag in _OPTIONS and value in paths and not os.path.exists(value):
            paths.remove(value)


def define(config: pytest.Config, arguments: Sequence[str] | None = None) -> None:
    """Define the keys and options whose names are free; of the options, only those in any `arguments`."""
    parser = config._parser
    for name, (default, _) in _LIMITS.items():
        if name not in parser._inidict:
            parser.addini(name, _HELP[name], default=str(default))
    options = [option for group in (*parser._groups, parser._anonymous) for option in group.options]
    taken = {name for option in options for name in (*option.names(), option.dest)}
    given = _OPTIONS if arguments is None else {str(argument).partition("=")[0] for argument in arguments}
    has_file = any(argument.startswith("@") for argument in given)  # which may hold any of them
    for flag, attributes in _OPTIONS.items():
        if (flag in given or has_file) and taken.isdisjoint({flag, attributes["dest"]}):
            parser.getgroup("middleware", "MPI tests").addoption(flag, default=None, **attributes)
            config.stash.setdefault(_OUR_OPTIONS, set()).add(attributes["dest"])


def option(config: pytest.Config, name: str) -> Any:
    """The value on the command line, or None if there is none or the option is the project's."""
    return config.getoption(name) if name in config.stash.get(_OUR_OPTIONS, ()) else None


def check_options(config: pytest.Config) -> None:
    for name in _LIMITS:
        if option(config, name) is not None:
            configured_seconds(config, name)


def configured_seconds(config: pytest.Config, name: str) -> float:
    """A limit from the command line, or else from the configuration file."""
    if (value := option(config, name)) is not None:
        return as_seconds("--" + name.replace("_", "-"), value)
    is_our_key = config._parser._inidict[name][0] == _HELP[name]
    return as_seconds(name, config.getini(name) if is_our_key else _LIMITS[name][0])


def as_seconds(source: str, value: object) -> float:
    try:
        seconds = float(str(value))
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise pytest.UsageError(f"{source} is {value!r}; give a number of seconds, or 0 for no limit")
    return seconds or math.inf
