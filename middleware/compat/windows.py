"""`Win.Create`, without the faults of single MPI libraries."""

import os
import sys
import tempfile
from collections.abc import Iterator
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


class _WithoutRequests(MPI.Win):
    """Completes each access as it starts, and returns a null request.

    Intel MPI recycles requests without clearing them. A test or wait of a one-sided one then jumps to an
    address that a persistent collective left there.
    """

    def Rget(self, origin: Any, target_rank: int, target: Any = None) -> MPI.Request:
        self.Get(origin, target_rank, target)
        return self._completed(target_rank)

    def Rput(self, origin: Any, target_rank: int, target: Any = None) -> MPI.Request:
        self.Put(origin, target_rank, target)
        return self._completed(target_rank)

    def Rget_accumulate(
        self, origin: Any, result: Any, target_rank: int, target: Any = None, op: MPI.Op = MPI.SUM
    ) -> MPI.Request:
        self.Get_accumulate(origin, result, target_rank, target, op)
        return self._completed(target_rank)

    def _completed(self, target_rank: int) -> MPI.Request:
        self.Flush(target_rank)
        return MPI.Request()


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
