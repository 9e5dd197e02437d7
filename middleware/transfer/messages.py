"""The persistent MPI requests of an exchange, and the choice between packing and datatypes."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from ..binding.programs import Cells
from ..compat.vendor import IS_OPEN_MPI
from ..context.broadcast import MOST_PER_CALL
from .datatypes import bytes_of, bytes_type, cells_type

SIGNATURE_BYTES = 8
_FEWEST_BYTES_FOR_DATATYPE = 4096
_SHORTEST_MEAN_RUN_FOR_DATATYPE = 64


class Message(NamedTuple):
    """An MPI request as the executor takes it."""

    request: MPI.Request
    handle: int
    buffer: NDArray[Any]
    """The packed cells, unless a datatype finds them in place, and then the signature."""

    @classmethod
    def of(cls, request: MPI.Request, buffer: NDArray[Any]) -> "Message":
        return cls(request, MPI._addressof(request), buffer)


def prefers_datatype(pieces: Sequence[Cells]) -> bool:
    """Open MPI streams long runs faster than we pack and it then copies. Elsewhere packing wins."""
    if not IS_OPEN_MPI:
        return False
    nbytes = sum(cells.nbytes for cells in pieces)
    runs = sum(cells.nbytes // bytes_of(cells).run for cells in pieces)
    return nbytes >= max(_FEWEST_BYTES_FOR_DATATYPE, runs * _SHORTEST_MEAN_RUN_FOR_DATATYPE)


def buffer_bytes(nbytes: int, receive: bool) -> int:
    # Given too long a message, Open MPI writes past a contiguous buffer, but not past one with a gap.
    gap = SIGNATURE_BYTES if receive and IS_OPEN_MPI else 0
    return nbytes + gap + SIGNATURE_BYTES


class Messages:
    """Makes the messages of one exchange, and frees them."""

    def __init__(self, comm: MPI.Intracomm, tag: int) -> None:
        self._comm, self._tag = comm, tag
        self._sends: list[Message] = []
        self._receives: list[Message] = []

    def packed(self, peer: int, nbytes: int, receive: bool, buffer: NDArray[Any] | None = None) -> Message:
        """A message in a new buffer, or in the caller's, which has `buffer_bytes`."""
        if buffer is None:
            buffer = np.empty(buffer_bytes(nbytes, receive), np.uint8)
        gap = buffer.size - nbytes - SIGNATURE_BYTES
        with bytes_type(nbytes + SIGNATURE_BYTES, (nbytes, gap)) as (count, datatype):
            return self._add(peer, (buffer, count, datatype), buffer, receive)

    def at_address(
        self, peer: int, address: int, nbytes: int, signature: NDArray[Any], receive: bool
    ) -> Message:
        """A message that only MPI can reach. It has no gap, which would take it off MPI's fast GPU paths."""
        with bytes_type(nbytes) as (count, datatype):
            return self._add(
                peer, (MPI.buffer.fromaddress(address, nbytes), count, datatype), signature, receive
            )

    def in_place(self, peer: int, pieces: Sequence[Cells], receive: bool) -> Message | None:
        """A message that needs no packing, if that is the faster."""
        if sum(cells.nbytes for cells in pieces) >= MOST_PER_CALL or not prefers_datatype(pieces):
            return None
        signature = np.empty(SIGNATURE_BYTES, np.uint8)
        datatype = cells_type(pieces, signature)
        message = self._add(peer, (MPI.BOTTOM, 1, datatype), signature, receive)
        datatype.Free()
        return message

    def _add(self, peer: int, specification: Any, buffer: NDArray[Any], receive: bool) -> Message:
        init = self._comm.Recv_init if receive else self._comm.Send_init
        message = Message.of(init(specification, peer, self._tag), buffer)
        (self._receives if receive else self._sends).append(message)
        return message

    def free(self) -> None:
        # Only at exit can one be active. A receive that nothing will match would upset Finalize.
        for request, _, _ in self._receives:
            with suppress(MPI.Exception):  # its peer has failed
                if request and not request.Get_status():
                    request.Cancel()
                    request.Test()
        for request, _, _ in self._receives + self._sends:
            request.free()
