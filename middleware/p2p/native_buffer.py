"""Buffered sends for a program that gave its buffer to MPI itself, with `MPI.Attach_buffer`."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from mpi4py import MPI

from ..compat.bsend_room import rehearse_bsend
from ..compat.vendor import IS_OPEN_MPI
from ..compat.world import world
from ..context.reclaiming import with_room
from ..requests.errors import Error
from ..requests.shutdown import Stage, at_shutdown
from .buffers import Buffer

HOW_TO_ATTACH = "attach a larger buffer, or call comm.Attach_buffer(MPI.BUFFER_AUTOMATIC)"

_private_self: list[MPI.Intracomm] = []
_lock = threading.RLock()


@contextmanager
def on_private_self() -> Iterator[MPI.Intracomm]:
    """A communicator of this rank alone. It is replaced after an error, which may have spoiled it."""
    with _lock:
        if not _private_self:
            _private_self.append(with_room(world.alone.Dup, None))
            _private_self[0].Set_errhandler(MPI.ERRORS_RETURN)
        try:
            yield _private_self[0]
        except MPI.Exception:
            _free_private_self()
            raise


def _free_private_self() -> None:
    while _private_self:
        _private_self.pop().Free()


def native_bsend(comm: MPI.Comm, buffer: Buffer, dest: int, tag: int) -> None:
    try:
        with buffer.portable() as spec:
            if IS_OPEN_MPI:
                scratch = Buffer(np.empty(buffer.nbytes, np.uint8), buffer.nbytes, MPI.PACKED)
                with on_private_self() as alone, scratch.portable() as target:
                    rehearse_bsend(alone, spec, buffer.nbytes, target)
            MPI.Comm.Bsend(comm, spec, dest, tag)
    except MPI.Exception as error:
        if error.Get_error_class() != MPI.ERR_BUFFER:
            raise
        needed = f"a buffered send needs {buffer.nbytes + MPI.BSEND_OVERHEAD} bytes, with MPI.BSEND_OVERHEAD"
        raise Error(MPI.ERR_BUFFER, f"{needed}, and no attached buffer has them: {HOW_TO_ATTACH}") from None


at_shutdown(Stage.MEET, _free_private_self)
