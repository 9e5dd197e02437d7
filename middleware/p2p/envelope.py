"""A message's peer and tag: their checks, and their words in a diagnosis."""

from typing import Any, NoReturn

from mpi4py import MPI

from ..compat.world import world
from ..geometry.arguments import integer
from ..requests.errors import ArgumentError, Error
from ..requests.lifetime import require_mpi
from .buffers import Buffer, parse_buffer


def require_comm(comm: MPI.Comm) -> None:
    require_mpi("use of a communicator")
    if not comm:
        raise ArgumentError(MPI.ERR_COMM, "the communicator is null: it is freed, or this rank is not in it")


def checked_message(
    comm: Any, buf: Any, peer: int, tag: int, receive: bool, parts: int = 1
) -> tuple[Buffer, int, int]:
    """The arguments of a send or a receive on a wrapped communicator. Local."""
    require_comm(comm)
    name, upper_bound = "source" if receive else "dest", world.tag_ub
    peer, tag = integer(name, peer), integer("tag", tag)
    size, kind = (comm.remote_size, "remote rank") if isinstance(comm, MPI.Intercomm) else (comm.size, "rank")
    if not (0 <= peer < size or peer == MPI.PROC_NULL or (receive and peer == MPI.ANY_SOURCE)):
        others = "MPI.ANY_SOURCE or MPI.PROC_NULL" if receive else "or MPI.PROC_NULL"
        raise ArgumentError(MPI.ERR_RANK, f"{name}={peer}: pass a {kind} from 0 to {size - 1}, {others}")
    if not (0 <= tag <= upper_bound or (receive and tag == MPI.ANY_TAG)):
        raise ArgumentError(MPI.ERR_TAG, f"tag={tag}: pass 0 to {upper_bound}{', or MPI.ANY_TAG' * receive}")
    if peer == MPI.PROC_NULL:  # as in mpi4py, the buffer is ignored
        buf = None, 0, MPI.BYTE
    return parse_buffer(buf, writable=receive, parts=parts), peer, tag


def refuse_to_cancel_send(request: object) -> NoReturn:
    message = f"Cancel of a send ({request}): no MPI does that reliably; have the peer receive it"
    raise Error(MPI.ERR_UNSUPPORTED_OPERATION, message)


def describe_message(operation: str, peer: int, tag: int, place: str) -> str:
    whom = (
        "any rank" if peer == MPI.ANY_SOURCE else "MPI.PROC_NULL" if peer == MPI.PROC_NULL else f"rank {peer}"
    )
    return f"{operation} with {'any tag' if tag == MPI.ANY_TAG else f'tag {tag}'} waiting for {whom}{place}"


def describe_collective(operation: str, place: str) -> str:
    return f"{operation} waiting for the other ranks{place}"


def describe_place(comm: MPI.Comm) -> str:
    """What to add to a rank of `comm`, so that nobody takes it for one of COMM_WORLD. Local."""
    if comm.Is_inter():
        return f" of an intercommunicator in whose other group this is rank {comm.rank} of {comm.size}"
    group = comm.Get_group()
    is_world = group.Compare(world.group) == MPI.IDENT
    group.Free()
    return "" if is_world else f" of a communicator in which this is rank {comm.rank} of {comm.size}"


def require_fit(status: MPI.Status, nbytes: int) -> None:
    """For a receive into `nbytes` that has ended well, as far as MPI says."""
    if not status.Is_cancelled() and status.Get_elements(MPI.BYTE) > nbytes:
        message = f"rank {status.source} sent more than the {nbytes} bytes of the buffer"
        raise Error(MPI.ERR_TRUNCATE, f"message truncated: {message}")
