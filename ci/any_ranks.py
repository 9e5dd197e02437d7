"""A plugin for `mpiexec -n 16 pytest --with-mpi -p ci.any_ranks`: tests for 1 to 4 ranks run on all."""

import pytest
from mpi4py import MPI


def pytest_itemcollected(item):
    marker = item.get_closest_marker("mpi_ranks")
    if marker and {1, 4} <= set(marker.args):
        item.add_marker(pytest.mark.mpi_ranks(MPI.COMM_WORLD.size), append=False)
