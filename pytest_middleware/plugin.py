"""The pytest plugin's start-up, and the choice between running in a job and launching jobs."""

import faulthandler
import warnings
from collections.abc import Generator
from pathlib import Path
from types import ModuleType
from typing import Any

import pytest

from . import coverage_data, markers, settings
from .launcher import was_launched
from .launching import Launching
from .orders import Orders
from .pairing import remember_id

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
}
_SECONDS_TO_START_MPI = 120


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("middleware", "MPI tests")
    group.addoption("--middleware-orders", type=Path, metavar="FOLDER", help="internal: set in launched jobs")


def _is_mpi_run(config: pytest.Config) -> bool:
    """Whether pytest-mpi's options ask for MPI. A project's own --with-mpi is none of our business."""
    options = config.known_args_namespace
    asked = getattr(options, "with_mpi", False) or getattr(options, "only_mpi", False)
    return bool(_orders_folder(config) or (asked and config.pluginmanager.has_plugin("pytest_mpi")))


def _orders_folder(config: pytest.Config) -> Path | None:
    return getattr(config.known_args_namespace, "middleware_orders", None)


def _hands_out_tests(config: pytest.Config) -> bool:
    """Whether this is pytest-xdist's controller, which runs no test. In a job, the ranks are the workers."""
    wants_workers = config.getoption("numprocesses", None) or config.getoption("tx", None)
    is_in_job = was_launched() or _orders_folder(config)
    return bool(wants_workers and not is_in_job and not hasattr(config, "workerinput"))


def _start_mpi() -> ModuleType:
    """MPI_Init waits for all ranks, including one that has died before it got this far."""
    faulthandler.dump_traceback_later(_SECONDS_TO_START_MPI, exit=True, file=2)
    try:
        from mpi4py import MPI
    finally:
        faulthandler.cancel_dump_traceback_later()
    return MPI


@pytest.hookimpl(hookwrapper=True)
def pytest_load_initial_conftests(early_config: pytest.Config, args: list[str]) -> Generator[None, Any, None]:
    if _orders_folder(early_config):
        coverage_data.keep_earlier_data(early_config)
    settings.drop_values_from_paths(early_config, args)
    error = (yield).excinfo
    # Options that are not in use wait until collection has loaded every conftest.py, which may define them.
    settings.define(early_config, None if early_config.known_args_namespace.help else args)
    if error and isinstance(error[1], Exception) and _is_mpi_run(early_config) and was_launched():
        from mpi4py.run import set_abort_status

        _start_mpi()  # the other ranks may have loaded their conftest.py
        set_abort_status(int(pytest.ExitCode.USAGE_ERROR))


@pytest.hookimpl(hookwrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, Any, None]:
    """Choose before any plugin is configured, since ranks other than 0 must not open the report files."""
    settings.check_options(config)
    if not _is_mpi_run(config) or _hands_out_tests(config):
        config.pluginmanager.register(Launching(), "middleware-launching")
    elif _start_mpi().Is_initialized():
        _join_job(config)
    else:
        warnings.warn("mpi4py.rc.initialize is off, so each rank runs and reports on its own", stacklevel=1)
        config.pluginmanager.register(_OnItsOwn(), "middleware-on-its-own")
    yield


class _OnItsOwn:
    """The number of ranks is not known until the project's fixtures have started MPI."""

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self, item: pytest.Item) -> None:
        from mpi4py import MPI

        counts = markers.rank_counts(item)
        if counts and MPI.Is_initialized() and not MPI.Is_finalized() and MPI.COMM_WORLD.size not in counts:
            pytest.skip(f"mpi_ranks names {counts}, and this job has {MPI.COMM_WORLD.size}")


def _join_job(config: pytest.Config) -> None:
    from mpi4py import MPI

    from .in_job import InJob

    orders = None
    if folder := _orders_folder(config):
        orders = Orders(folder)
        if orders.ranks != MPI.COMM_WORLD.size:
            raise pytest.UsageError(
                f"{orders.ranks} ranks were launched, but MPI sees {MPI.COMM_WORLD.size}: the launcher "
                "belongs to another MPI than mpi4py's. Set MIDDLEWARE_MPIEXEC to the right one."
            )
        config.args[:] = orders.files
        vars(config.option).update(_OPTIONS_IN_LAUNCHED_JOB)
    if config.pluginmanager.has_plugin("xdist"):
        config.option.numprocesses = 0  # its workers would not be ranks of this job
    config.pluginmanager.register(InJob(config, orders), "middleware-in-job")


def pytest_configure(config: pytest.Config) -> None:
    for declaration in markers.DECLARATIONS:
        config.addinivalue_line("markers", declaration)


def pytest_report_collectionfinish(config: pytest.Config) -> list[str]:
    if markers.belongs_to_project(config, "mpi_ranks"):
        return ["mpi_ranks is this project's own marker; add -p middleware.testing to have it launch ranks"]
    return []


@pytest.hookimpl(tryfirst=True)
def pytest_itemcollected(item: pytest.Item) -> None:
    remember_id(item)
    # Let `-m mpi` and pytest-mpi's --only-mpi find our tests too.
    if markers.rank_counts(item) and item.config.pluginmanager.has_plugin("pytest_mpi"):
        item.add_marker("mpi")


@pytest.hookimpl(hookwrapper=True)
def pytest_collection_modifyitems(config: pytest.Config) -> Generator[None, Any, None]:
    settings.define(config)
    yield
