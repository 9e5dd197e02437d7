"""`Win.Create`, without the faults of single MPI libraries."""

import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from mpi4py import MPI

from .vendor import IS_INTEL_MPI, IS_OPEN_MPI

_FALSE_ALARM = b"OSC UCX component priority set inside component query failed"


def create_window(memory: MPI.buffer | bytearray, comm: MPI.Intracomm) -> MPI.Win:
    """A window whose displacements count bytes. Collective over `comm`."""
    with ExitStack() as stack:
        if IS_OPEN_MPI and sys.stderr is not None:
            with suppress(OSError):
                stack.enter_context(_without_false_alarm())
        win = MPI.Win.Create(memory, 1, comm=comm)
    return _WithoutRequests(win) if IS_INTEL_MPI else win


def _completing(access: Callable[..., None], rank_at: int) -> Any:
    def method(win: MPI.Win, *args: Any) -> MPI.Request:
        access(win, *args)
        win.Flush(args[rank_at])
        return MPI.Request()

    return method


class _WithoutRequests(MPI.Win):
    """Completes each access as it starts, and returns a null request.

    Intel MPI recycles requests without clearing them. A test or wait of a one-sided one then jumps to an
    address that a persistent collective left there.
    """

    Rget = _completing(MPI.Win.Get, 1)
    Rput = _completing(MPI.Win.Put, 1)
    Rget_accumulate = _completing(MPI.Win.Get_accumulate, 2)


@contextmanager
def _without_false_alarm() -> Iterator[None]:
    """Open MPI 5 prints an "Error" for each window that it makes without UCX. Pass on all other output."""
    with tempfile.TemporaryFile() as held, open(os.dup(2), "wb") as real:
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(real.fileno(), 2)
            held.seek(0)
            real.writelines(line for line in held if line.strip() and _FALSE_ALARM not in line)
