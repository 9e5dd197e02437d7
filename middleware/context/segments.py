"""Memory that all ranks of a communicator map, where they share a host."""

import errno
import mmap
import os
import secrets
import shutil
import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple, TypeVar

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from ..binding import _core
from ..requests.composite import Steps
from ..requests.settings import settings
from .agreement import gathering
from .interrupts import run_step

T = TypeVar("T")

FOLDER = "/dev/shm"


class Shortage(NamedTuple):
    """What shared memory ran out of, and how to get more."""

    what: str
    remedy: str


PAGES = Shortage(FOLDER, f"Enlarge {FOLDER}")
ADDRESSES = Shortage("the quarter of `ulimit -v` that shared memory may take", "Raise `ulimit -v`")


def shares_memory() -> bool:
    return settings().shared_memory and sys.platform == "linux"


def free_pages() -> int:
    """In bytes. Half of what is free stays free, since MPI's own pages are not reserved."""
    return shutil.disk_usage(FOLDER).free // 2


def shortage_of(error: OSError) -> Shortage:
    return ADDRESSES if error.errno == errno.ENOMEM else PAGES


def sharing(comm: MPI.Intracomm, nbytes: int, use: Callable[[int, _core.Segment], T]) -> Steps[T | OSError]:
    """`use(file, segment)` for one new segment; or an error on every rank, if any had one. Collective.

    The file has a name only until all have opened it, so even a killed job leaves nothing behind.
    """
    path = f"{FOLDER}/middleware-{secrets.token_hex(12)}"
    with ExitStack() as stack:
        problem = None
        try:
            if comm.rank == 0:
                os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
                stack.callback(os.unlink, path)
                os.truncate(path, nbytes)
        except OSError as error:
            problem = error
        path, problem = (yield from gathering(comm, (path, problem)))[0]
        try:
            if problem is None:
                with open(path, "r+b", buffering=0) as file:
                    made = use(file.fileno(), _core.Segment(file.fileno(), nbytes))
        except OSError as error:
            problem = error
        problems: list[OSError | None] = yield from gathering(comm, problem)
    return next(filter(None, problems), None) or made


def map_blocks(comm: MPI.Intracomm, nbytes: int, operation: str) -> NDArray[np.uint8] | None:
    """Zeros, a row for each rank; or None on all ranks if any cannot map them. Collective over `comm`.

    The mapping lasts as long as its views, which `Win.Allocate_shared` cannot offer.
    """
    step, room = (nbytes // mmap.PAGESIZE + 1) * mmap.PAGESIZE, None
    with suppress(OSError):
        room = free_pages() if shares_memory() else None

    def reserve(file: int, segment: Any) -> NDArray[np.uint8]:
        if comm.size * step > (room or 0):
            raise OSError(errno.ENOSPC, FOLDER)
        os.posix_fallocate(file, comm.rank * step, step)  # so that a full folder means no SIGBUS later
        return np.frombuffer(segment, np.uint8).reshape(comm.size, step)[:, :nbytes]

    def steps() -> Steps[NDArray[np.uint8] | OSError | None]:
        hosts = yield from gathering(comm, room is not None and MPI.Get_processor_name())
        if len(set(hosts)) > 1 or hosts[0] is False:
            return None
        return (yield from sharing(comm, comm.size * step, reserve))

    blocks: NDArray[np.uint8] | OSError | None = run_step(
        comm, "mapping", steps(), f"{operation} waiting for all of its ranks"
    )
    if not isinstance(blocks, OSError):
        return blocks
    if blocks.errno != errno.ENOENT:  # or they share a name, but no folder
        what, remedy = shortage_of(blocks)
        message = f"{what} cannot hold a coarray; using an MPI window instead, which is slower. {remedy}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    return None
