"""The persistent MPI requests of an exchange."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from ..kernels.programs import Cells
from .datatypes import LARGEST_COUNT, bytes_type, cells_type

SIGNATURE_BYTES = 8
IS_OPEN_MPI = MPI.get_vendor()[0] == "Open MPI"


class Message(NamedTuple):
    request: MPI.Prequest
    buffer: NDArray[Any]
    """The packed cells, unless `datatype` finds them in place; then the signature."""
    datatype: MPI.Datatype | None
    is_receive: bool


def prefers_datatype(pieces: Sequence[Cells], receive: bool) -> bool:
    return os.environ.get("DT", "")[receive : receive + 1] == "1"


class Messages:
    """Makes the messages of one exchange, and frees them."""

    def __init__(self, comm: MPI.Intracomm, tag: int) -> None:
        self._comm, self._tag = comm, tag
        self._made: list[Message] = []

    def add(self, peer: int, pieces: Sequence[Cells], receive: bool, may_skip_packing: bool) -> Message:
        init = self._comm.Recv_init if receive else self._comm.Send_init
        nbytes = sum(cells.nbytes for cells in pieces)
        if may_skip_packing and nbytes < LARGEST_COUNT and prefers_datatype(pieces, receive):
            buffer = np.empty(SIGNATURE_BYTES, np.uint8)
            datatype = cells_type(pieces, buffer)
            message = Message(init((MPI.BOTTOM, 1, datatype), peer, self._tag), buffer, datatype, receive)
        else:
            # Given too long a message, Open MPI writes past a contiguous buffer, but not past one with a gap.
            gap = SIGNATURE_BYTES if receive and IS_OPEN_MPI else 0
            buffer = np.empty(nbytes + gap + SIGNATURE_BYTES, np.uint8)
            with bytes_type(nbytes + SIGNATURE_BYTES, (nbytes, gap)) as (count, whole):
                message = Message(init((buffer, count, whole), peer, self._tag), buffer, None, receive)
        self._made.append(message)
        return message

    def free(self) -> None:
        while self._made:
            request, _, datatype, is_receive = self._made.pop()
            # Only at exit can one be active. A receive that nothing will match would upset Finalize.
            if request and is_receive and not request.Get_status():
                request.Cancel()
                request.Test()
            request.free()
            if datatype:
                datatype.Free()
