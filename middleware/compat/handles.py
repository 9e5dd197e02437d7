"""Reaches into mpi4py's objects, for what it has no call for: their handles, and what they keep alive."""

import gc

from mpi4py import MPI

from .world import world

address_of = MPI._addressof
"""Where the C handle, or the C status, lies inside one of mpi4py's objects."""


def overwrite_handle(target: MPI.Request | MPI.Comm, source: MPI.Request | MPI.Comm) -> None:
    """Make `target` stand for the same MPI object as `source`. What it stood for is not freed."""
    target_memory, source_memory = (
        MPI.buffer.fromaddress(address_of(each), MPI._sizeof(each)) for each in (target, source)
    )
    target_memory[:] = source_memory


def request_at(address: int) -> MPI.Request:
    """The request whose C handle lies there."""
    request, size = MPI.Request(), MPI._sizeof(MPI.Request)
    MPI.buffer.fromaddress(address_of(request), size)[:] = MPI.buffer.fromaddress(address, size)
    return request


def held_by(request: MPI.Request) -> list[object]:
    return [each for each in gc.get_referents(request) if each is not None and not isinstance(each, type)]


class _Holder(bytearray):
    held: object


def holding(request: MPI.Request, arguments: object) -> MPI.Request:
    """`request`, made to keep `arguments` alive until it is complete. mpi4py's reductions keep nothing.

    Its place for that can be filled only by a send or a receive, which then hands over its handle.
    """
    if held_by(request):
        return request
    holder = _Holder()
    holder.held = arguments
    carrier = world.alone.Send_init(holder, 0)
    carrier.Free()
    overwrite_handle(carrier, request)
    return carrier
