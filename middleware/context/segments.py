"""Memory that the ranks of a host map together."""

import errno
import mmap
import os
import secrets
import shutil
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from ..binding import _core
from ..requests.composite import Steps
from ..requests.settings import settings
from .agreement import digest, gathering
from .interrupts import run_step

T = TypeVar("T")

FOLDER = "/dev/shm"


class Shortage(NamedTuple):
    """What shared memory ran out of, and how to get more."""

    what: str
    remedy: str


PAGES = Shortage(FOLDER, f"Enlarge {FOLDER}")
ADDRESSES = Shortage("the quarter of `ulimit -v` that shared memory may take", "Raise `ulimit -v`")


def host_id() -> int:
    """The same for ranks that can share memory; 0 if this one will not. Raises `OSError` if it cannot."""
    if not settings().shared_memory or sys.platform != "linux":
        return 0
    boot = Path("/proc/sys/kernel/random/boot_id")  # machines may have the same name
    return digest((MPI.Get_processor_name(), boot.exists() and boot.read_text(), os.stat(FOLDER).st_dev)) | 1


def hosts_of(comm: MPI.Intracomm, host: int) -> Steps[list[int]]:
    """Each rank's `host_id`, or a number of its own where that is 0. Collective."""
    hosts = np.full(comm.size, host or -1 - comm.rank, np.int64)
    yield comm.Iallgather(MPI.IN_PLACE, hosts)
    return list(hosts.tolist())


def free_pages() -> int:
    """In bytes. Half of what is free stays free, since MPI's own pages are not reserved."""
    return shutil.disk_usage(FOLDER).free // 2


def shortage_of(error: OSError) -> Shortage:
    return ADDRESSES if error.errno == errno.ENOMEM else PAGES


def sharing(
    comm: MPI.Intracomm, ranks: Sequence[int], nbytes: int, use: Callable[[int, _core.Segment], T]
) -> Steps[T | OSError | None]:
    """`use(file, segment)` for a new segment of `ranks`; or an error on all of them, if any had one.

    Collective over `comm`, whose other hosts make theirs. A host that wants no bytes gets None.
    The file has a name only until all have opened it, so even a killed job leaves nothing behind.
    """
    path = f"{FOLDER}/middleware-{secrets.token_hex(12)}"
    with ExitStack() as stack:
        problem, made = None, None
        try:
            if nbytes and comm.rank == ranks[0]:
                os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
                stack.callback(os.unlink, path)
                os.truncate(path, nbytes)
        except OSError as error:
            problem = error
        path, problem = (yield from gathering(comm, (path, problem), ranks[:1]))[0]
        try:
            if nbytes and problem is None:
                with open(path, "r+b", buffering=0) as file:
                    made = use(file.fileno(), _core.Segment(file.fileno(), nbytes))
        except OSError as error:
            problem = error
        problems: list[OSError | None] = yield from gathering(comm, problem, ranks)
    return next(filter(None, problems), None) or made


def map_blocks(comm: MPI.Intracomm, nbytes: int, operation: str) -> NDArray[np.uint8] | None:
    """Zeros, a row for each rank; or None on all ranks if any cannot map them. Collective over `comm`.

    The mapping lasts as long as its views, which `Win.Allocate_shared` cannot offer.
    """
    step, host, room = (nbytes // mmap.PAGESIZE + 1) * mmap.PAGESIZE, 0, 0
    with suppress(OSError):
        host, room = host_id(), free_pages()

    def reserve(file: int, segment: Any) -> NDArray[np.uint8]:
        if comm.size * step > room:
            raise OSError(errno.ENOSPC, FOLDER)
        os.posix_fallocate(file, comm.rank * step, step)  # so that a full folder means no SIGBUS later
        return np.frombuffer(segment, np.uint8).reshape(comm.size, step)[:, :nbytes]

    def steps() -> Steps[NDArray[np.uint8] | OSError | None]:
        if len(set((yield from hosts_of(comm, host)))) > 1 or not host:
            return None
        return (yield from sharing(comm, range(comm.size), comm.size * step, reserve))

    blocks: NDArray[np.uint8] | OSError | None = run_step(
        comm, "mapping", steps(), f"{operation} waiting for all of its ranks"
    )
    if not isinstance(blocks, OSError):
        return blocks
    what, remedy = shortage_of(blocks)
    message = f"{what} cannot hold a coarray; using an MPI window instead, which is slower. {remedy}"
    warnings.warn(message, RuntimeWarning, stacklevel=1)
    return None
