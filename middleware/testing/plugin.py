"""The pytest plugin."""

import os
from collections.abc import Generator

import pytest


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "mpi_ranks(*counts): run this test on each of these numbers of ranks")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    for item in list(items):
        if marker := item.get_closest_marker("mpi_ranks"):
            item.add_marker("mpi")
            if config.getoption("with_mpi", False):
                from mpi4py import MPI

                if MPI.COMM_WORLD.size not in marker.args:
                    items.remove(item)
                    config.hook.pytest_deselected(items=[item])


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.failed and item.config.getoption("with_mpi", False):
        from mpi4py import MPI

        if MPI.COMM_WORLD.size > 1:
            os.write(
                2, f"\nFAILED on rank {MPI.COMM_WORLD.rank}: {item.nodeid}\n{report.longrepr}\n".encode()
            )
            MPI.COMM_WORLD.Abort(1)
    return report
