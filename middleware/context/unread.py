"""Messages that nobody will take, such as those of a call that failed.

MPI would hand one to the next communicator that gets the same number, even one of other ranks.
"""

from contextlib import suppress

import numpy as np
from mpi4py import MPI

from ..binding import _core
from ..compat.world import free
from ..requests.native import NativeOperation
from .counts import bytes_type


def discard_message(comm: MPI.Comm, source: int = MPI.ANY_SOURCE, tag: int = MPI.ANY_TAG) -> bool:
    """Throw away the oldest that matches, and say whether one had come. Local."""
    if (message := comm.Improbe(source, tag, status := MPI.Status())) is None:
        return False
    data = np.empty(status.Get_elements(MPI.BYTE), np.uint8)
    with bytes_type(len(data)) as (count, datatype):
        NativeOperation(message.Irecv((data, count, datatype)), "an unread message").Free()
    return True


def drain_and_free(comm: MPI.Comm) -> None:
    """It may be null. Once the engine has closed, nobody could see a receive to its end, so it only frees."""
    with suppress(MPI.Exception):
        while comm and not _core.engine.closed and discard_message(comm):
            pass
    free(comm)
