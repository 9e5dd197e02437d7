"""Objects that last as long as a communicator, and are the same for all of its Python names."""

from collections.abc import Callable
from functools import cache
from typing import TypeVar

from mpi4py import MPI

T = TypeVar("T")


def attached(comm: MPI.Comm, make: Callable[[MPI.Comm], T]) -> T:
    """`make(comm)`, made once. A duplicate gets its own. Local."""
    if (made := comm.Get_attr(_keyval(make))) is None:
        comm.Set_attr(_keyval(make), made := make(MPI.Comm(comm)))
    return made  # type: ignore[return-value]


@cache
def _keyval(make: object) -> int:
    return MPI.Comm.Create_keyval()
