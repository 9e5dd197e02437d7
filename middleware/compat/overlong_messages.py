"""Open MPI writes an overlong message past a contiguous buffer, or cuts off one to itself in silence.

MPICH 5 cuts off a short one that has arrived before a receive from `ANY_SOURCE`. The status tells.
"""

from typing import Any

from mpi4py import MPI

from ..binding import _core

LARGEST_SILENT_CUT = 1024  # Open MPI's eager limit from a rank to itself

_spare = bytearray(4)  # nobody reads it
_core.keep_forever(_spare)  # `Finalize` may still receive


def guarded_recv_init(comm: MPI.Comm, spec: Any, source: int, tag: int) -> MPI.Prequest:
    """Neither happens to a receive with room for two more bytes, elsewhere in memory. It is slower.

    The caller keeps the memory of `spec` alive, and compares the size of each message with it.
    """
    memory, count, datatype = spec
    places = [MPI.Get_address(memory), MPI.Get_address(_spare) + 1, MPI.Get_address(_spare) + 3]
    gapped = MPI.Datatype.Create_struct([count, 1, 1], places, [datatype, MPI.BYTE, MPI.BYTE]).Commit()
    try:
        return MPI.Comm.Recv_init(comm, (MPI.BOTTOM, 1, gapped), source, tag)
    finally:
        gapped.Free()
