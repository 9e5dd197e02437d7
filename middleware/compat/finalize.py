"""Private switches for how a job ends."""

import ctypes
from collections.abc import Callable
from contextlib import suppress

from mpi4py import MPI
from mpi4py.run import set_abort_status as set_abort_status


def on_abort_request(callback: Callable[[], object]) -> None:
    """`python -m mpi4py` asks for an abort after `sys.exit(1)`, and offers no way to find that out."""

    def request_abort(status: int) -> None:
        original(status)
        if status:
            callback()

    original = vars(MPI).get("_set_abort_status", bool)
    vars(MPI)["_set_abort_status"] = request_abort


def skip_meeting_in_finalize() -> None:
    """Open MPI's `Finalize` meets all ranks at its launcher, and may wait there for ever for failed ones."""
    with suppress(ValueError):  # another MPI
        ctypes.c_bool.in_dll(ctypes.CDLL(MPI.__file__), "ompi_async_mpi_finalize").value = True
