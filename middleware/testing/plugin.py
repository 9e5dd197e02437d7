"""The pytest plugin's options and markers, and the choice between running in a job and launching jobs."""

import faulthandler
import warnings
from collections.abc import Generator
from pathlib import Path
from types import ModuleType

import pytest

from .launcher import was_launched
from .launching import Launching
from .markers import configured_seconds
from .orders import Orders

_LIMITS = {
    "mpi_timeout": (300, "seconds an MPI test may take before the job is ended with every rank's stack"),
    "mpi_grace": (10, "seconds the other ranks get to finish a test after it failed or skipped on one"),
}
# The launching run has applied these, or they make no sense in a job that nobody watches.
_OPTIONS_IN_LAUNCHED_JOB = {
    "with_mpi": True,
    "continue_on_collection_errors": True,
    "keyword": "",
    "markexpr": "",
    "deselect": None,
    "lf": False,
    "pyargs": False,
    "usepdb": False,
    "trace": False,
    "numprocesses": 0,
}
_SECONDS_TO_START_MPI = 120


def _counts(text: str) -> list[int]:
    return [int(count) for count in text.split(",")]


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("middleware", "MPI tests")
    for name, (default, meaning) in _LIMITS.items():
        text = f"{meaning} (default {default}; 0 for no limit)"
        group.addoption("--" + name.replace("_", "-"), metavar="SECONDS", help=text)
        parser.addini(name, text, default=str(default))
    group.addoption("--mpi-ranks", type=_counts, metavar="N,N", help="launch only these rank counts")
    group.addoption("--mpi-orders", type=Path, metavar="FOLDER", help="internal: set in launched jobs")


def _is_mpi_run(config: pytest.Config) -> bool:
    """Whether pytest-mpi's options ask for MPI. A project's own --with-mpi is none of our business."""
    options = config.known_args_namespace
    asked = getattr(options, "with_mpi", False) or getattr(options, "only_mpi", False)
    return bool(
        getattr(options, "mpi_orders", None) or (asked and config.pluginmanager.has_plugin("pytest_mpi"))
    )


def _start_mpi() -> ModuleType:
    """MPI_Init waits for all ranks, including one that has died before it got this far."""
    faulthandler.dump_traceback_later(_SECONDS_TO_START_MPI, exit=True, file=2)
    try:
        from mpi4py import MPI
    finally:
        faulthandler.cancel_dump_traceback_later()
    return MPI


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None, None, None]:
    try:
        yield
    except Exception:
        if _is_mpi_run(early_config) and was_launched():  # the other ranks may have loaded theirs
            from mpi4py.run import set_abort_status

            _start_mpi()
            set_abort_status(int(pytest.ExitCode.USAGE_ERROR))
        raise


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, int, int]:
    """Choose before any plugin is configured, since ranks other than 0 must not open the report files."""
    for name in _LIMITS:
        configured_seconds(config, name)
    if not _is_mpi_run(config):
        config.pluginmanager.register(Launching(), "middleware-launching")
    elif _start_mpi().Is_initialized():
        _join_job(config)
    else:
        warnings.warn("mpi4py.rc.initialize is off, so each rank runs and reports on its own", stacklevel=1)
    return (yield)


def _join_job(config: pytest.Config) -> None:
    from mpi4py import MPI

    from .in_job import InJob

    orders = None
    if config.option.mpi_orders:
        orders = Orders(config.option.mpi_orders)
        if orders.ranks != MPI.COMM_WORLD.size:
            raise pytest.UsageError(
                f"{orders.ranks} ranks were launched, but MPI sees {MPI.COMM_WORLD.size}: the launcher "
                "belongs to another MPI than mpi4py's. Set MIDDLEWARE_MPIEXEC to the right one."
            )
        config.args[:] = orders.files
        vars(config.option).update(_OPTIONS_IN_LAUNCHED_JOB)
    config.pluginmanager.register(InJob(config, orders), "middleware-in-job")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "mpi_ranks(*counts): run this test on each of these numbers of ranks")
    config.addinivalue_line("markers", "mpi_timeout(seconds): this MPI test's own time limit; 0 for none")


def pytest_itemcollected(item: pytest.Item) -> None:
    """Let `-m mpi` and pytest-mpi's --only-mpi find our tests too."""
    if item.get_closest_marker("mpi_ranks") and item.config.pluginmanager.has_plugin("pytest_mpi"):
        item.add_marker("mpi")
