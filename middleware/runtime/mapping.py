"""One block of memory per rank, mapped by all of them where they share a host."""

import errno
import mmap
import os
import secrets
import shutil
import sys
import warnings
from contextlib import ExitStack, suppress

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from .agreement import agree
from .broadcast import broadcast_object
from .settings import settings

FOLDER = "/dev/shm"


def map_blocks(comm: MPI.Intracomm, nbytes: int, operation: str) -> NDArray[np.uint8] | None:
    """Zeros, a row for each rank; or None on all ranks if any cannot map them. Collective over `comm`.

    The mapping lasts as long as its views, which `Win.Allocate_shared` cannot offer. The file has a name only
    until all have opened it, and its pages are reserved, so a full folder means no SIGBUS later.
    """
    step = (nbytes // mmap.PAGESIZE + 1) * mmap.PAGESIZE
    wanted = settings().shared_memory and sys.platform == "linux"
    with ExitStack() as stack:
        path, file, memory = f"{FOLDER}/middleware-{secrets.token_hex(12)}", None, None
        if wanted and comm.rank == 0:
            with suppress(OSError):
                os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
                stack.callback(os.unlink, path)
        path = broadcast_object(comm, path, 0, f"{operation} waiting for its first node")
        with suppress(OSError):
            file = stack.enter_context(open(path, "r+b", buffering=0)) if wanted else None
        # Half of what is free stays free, since MPI's own pages are not reserved.
        roomy = file is not None and comm.size * step <= shutil.disk_usage(FOLDER).free // 2
        if agree(comm, operation, {}, vote=file is None) or file is None:
            return None
        try:
            if not roomy:
                raise OSError(errno.ENOSPC, FOLDER)
            os.ftruncate(file.fileno(), comm.size * step)
            os.posix_fallocate(file.fileno(), comm.rank * step, step)
            memory = mmap.mmap(file.fileno(), comm.size * step)
        except OSError:
            memory = None
        if not agree(comm, operation, {}, vote=memory is None) and memory is not None:
            return np.frombuffer(memory, np.uint8).reshape(comm.size, step)[:, :nbytes]
    message = (
        f"{FOLDER} cannot hold a coarray; using an MPI window instead, which is slower. Enlarge {FOLDER}"
    )
    warnings.warn(message, RuntimeWarning, stacklevel=1)
    return None
