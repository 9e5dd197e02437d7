"""The MPI requests of an exchange. Each carries a packed buffer that ends with a signature."""

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from ..compat.handles import address_of
from ..compat.vendor import IS_OPEN_MPI
from ..compat.world import free
from ..context.counts import bytes_type

SIGNATURE_BYTES = 8


class Message(NamedTuple):
    """An MPI request as the executor takes it."""

    request: MPI.Request
    handle: int
    buffer: NDArray[Any]

    @classmethod
    def of(cls, request: MPI.Request, buffer: NDArray[Any]) -> "Message":
        return cls(request, address_of(request), buffer)


def buffer_bytes(nbytes: int, is_send: bool) -> int:
    # Given too long a message, Open MPI writes past a contiguous buffer, but not past one with a gap.
    return nbytes + SIGNATURE_BYTES * (2 if IS_OPEN_MPI and not is_send else 1)


class Messages:
    """Makes the persistent messages of one exchange, and frees them."""

    def __init__(self, comm: MPI.Intracomm, tag: int) -> None:
        self._comm, self._tag = comm, tag
        self._made: list[tuple[MPI.Prequest, bool]] = []

    def add(
        self, peer: int, nbytes: int, is_send: bool, buffer: NDArray[Any] | None = None, memory: Any = None
    ) -> Message:
        """A message in a new buffer, or in the caller's, which has `buffer_bytes`.

        If MPI is to use other `memory`, the buffer holds only a copy of the signature.
        """
        buffer = np.empty(buffer_bytes(nbytes, is_send), np.uint8) if buffer is None else buffer
        memory = buffer if memory is None else memory
        gap = len(memory) - nbytes - SIGNATURE_BYTES
        with bytes_type(nbytes + SIGNATURE_BYTES, (nbytes, gap)) as (count, datatype):
            init = self._comm.Send_init if is_send else self._comm.Recv_init
            self._made.append((request := init((memory, count, datatype), peer, self._tag), is_send))
        return Message.of(request, buffer)

    def free(self) -> None:
        while self._made:
            request, is_send = self._made.pop()
            # Only at exit can one be active. A receive that nothing will match would upset Finalize.
            with suppress(MPI.Exception):  # its peer has failed
                if request and not is_send and not request.Get_status():
                    request.Cancel()
                    request.Test()
            free(request)
