"""mpi4py's nonblocking calls, each returning a tracked request."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from mpi4py import MPI

from ..compat.handles import holding
from ..kernels._core import is_closed
from ..runtime.lifetime import require_mpi
from ..runtime.tracked import Tracked, TrackedPersistent
from .envelope import describe_collective, describe_message

Start = Callable[..., Any]

_COLLECTIVES = (
    *("Barrier", "Bcast", "Gather", "Gatherv", "Scatter", "Scatterv", "Allgather", "Allgatherv"),
    *("Alltoall", "Alltoallv", "Alltoallw", "Reduce", "Allreduce", "Reduce_scatter", "Reduce_scatter_block"),
    *("Scan", "Exscan"),
)
_NEIGHBOURHOODS = ("allgather", "allgatherv", "alltoall", "alltoallv", "alltoallw")


def _tracked_send(name: str, start: Start) -> Start:
    def send(self: Any, buf: Any, dest: int, tag: int = 0) -> Tracked:
        if is_closed():
            require_mpi(name)
        request = Tracked(start(self, buf, dest, tag))
        request._call = describe_message, name, dest, tag, self._place
        return request

    def send_object(self: Any, obj: Any, dest: int, tag: int = 0) -> Tracked:
        return send(self, obj, dest, tag)

    return send_object if name.islower() else send


def _tracked_receive(name: str, start: Start) -> Start:
    def receive(self: Any, buf: Any = None, source: int = MPI.ANY_SOURCE, tag: int = MPI.ANY_TAG) -> Tracked:
        if is_closed():
            require_mpi(name)
        request = Tracked(start(self, buf, source, tag))
        request._call = describe_message, name, source, tag, self._place
        return request

    return receive


def _tracked_other(name: str, start: Start) -> Start:
    kind = TrackedPersistent if name.endswith("_init") else Tracked

    def call(self: Any, *args: Any, **kwargs: Any) -> Tracked:
        if is_closed():
            require_mpi(name)
        request = kind(holding(start(self, *args, **kwargs), (args, kwargs)))
        request._call = describe_collective, name, self._place
        return request

    return call


class Matched(MPI.Message):
    """The result of a matched probe. Its nonblocking receives may be dropped in flight."""

    def Irecv(self, buf: Any) -> MPI.Request:
        """As mpi4py's. Local."""
        require_mpi("Irecv")
        return _tracked_matched_receive(super().Irecv(buf))

    def irecv(self) -> MPI.Request:
        """As mpi4py's. Local."""
        require_mpi("irecv")
        return _tracked_matched_receive(super().irecv())


def _tracked_matched_receive(native: MPI.Request) -> Tracked:
    request = Tracked(native)
    request._call = str, "the receive of a probed message waiting for its sender"
    return request


def _tracked_probe(name: str, probe: Start) -> Start:
    def call(self: Any, *args: Any, **kwargs: Any) -> Matched | None:
        require_mpi(name)
        message = probe(self, *args, **kwargs)
        return None if message is None else Matched(message)

    return call


def _replace(cls: type, track: Callable[[str, Start], Start], *names: str) -> None:
    for name in names:
        start = getattr(cls, name)
        method = wraps(start)(track(name, start))
        how = (
            "Collective over the communicator" if track is _tracked_other and "send" not in name else "Local"
        )
        method.__doc__ = f"As mpi4py's `{name}`; the request may be dropped in flight. {how}."
        setattr(cls, name, method)


def track_requests(cls: type) -> None:
    """Give `cls` these calls. Type checkers still see mpi4py's signatures, which hold."""
    _replace(cls, _tracked_send, "Isend", "Issend", "Irsend", "isend", "issend")
    _replace(cls, _tracked_receive, "Irecv", "irecv")
    _replace(cls, _tracked_other, "Isendrecv", "Isendrecv_replace", "Iagree")
    _replace(cls, _tracked_probe, "Mprobe", "Improbe", "mprobe", "improbe")
    for name in _COLLECTIVES:
        _replace(cls, _tracked_other, f"I{name.lower()}", f"{name}_init")


def track_neighbourhoods(cls: type) -> None:
    for name in _NEIGHBOURHOODS:
        _replace(cls, _tracked_other, f"Ineighbor_{name}", f"Neighbor_{name}_init")
