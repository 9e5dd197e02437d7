"""mpi4py's nonblocking calls, each returning a tracked request."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from mpi4py import MPI

from ..binding._core import is_running
from ..compat.handles import holding
from ..requests.lifetime import require_mpi
from ..requests.polling import is_over
from ..requests.tracked import Tracked, TrackedPersistent
from .envelope import describe_collective, describe_message, refuse_to_cancel_send

Start = Callable[..., Any]

_COLLECTIVES = (
    *("Barrier", "Bcast", "Gather", "Gatherv", "Scatter", "Scatterv", "Allgather", "Allgatherv"),
    *("Alltoall", "Alltoallv", "Alltoallw", "Reduce", "Allreduce", "Reduce_scatter", "Reduce_scatter_block"),
)
_NEIGHBOURHOODS = ("allgather", "allgatherv", "alltoall", "alltoallv", "alltoallw")


def _cancel_receive(request: MPI.Request, *_: object) -> None:
    MPI.Request.Cancel(request)


def _cancel_send(request: MPI.Request, name: str, comm: Any, dest: int = MPI.PROC_NULL, tag: int = 0) -> None:
    if comm and dest == comm.rank and comm.Is_intra():
        MPI.Request.Cancel(request)  # MPICH does cancel a send to oneself
    if not is_over(request):
        refuse_to_cancel_send(request)


def _describe(name: str, comm: Any, *peer_and_tag: Any) -> str:
    place = getattr(comm, "_place", "")  # an unbound call may bring a plain communicator
    if not peer_and_tag:
        return describe_collective(name, place)
    return describe_message(name, peer_and_tag[0], peer_and_tag[1], place)


def _tracked_send(name: str, start: Start) -> Start:
    def send(self: Any, buf: Any, dest: int, tag: int = 0) -> Tracked:
        if not is_running():
            require_mpi(name)
        request = Tracked(start(self, buf, dest, tag))
        request._call = _cancel_send, _describe, name, self, dest, tag
        return request

    def send_object(self: Any, obj: Any, dest: int, tag: int = 0) -> Tracked:
        return send(self, obj, dest, tag)

    return send_object if name.islower() else send


def _tracked_receive(name: str, start: Start) -> Start:
    def receive(self: Any, buf: Any = None, source: int = MPI.ANY_SOURCE, tag: int = MPI.ANY_TAG) -> Tracked:
        if not is_running():
            require_mpi(name)
        request = Tracked(start(self, buf, source, tag))
        request._call = _cancel_receive, _describe, name, self, source, tag
        return request

    return receive


def _tracked_other(name: str, start: Start) -> Start:
    kind = TrackedPersistent if name.endswith("_init") else Tracked
    cancel = _cancel_send if "send" in name else None

    def call(self: Any, *args: Any, **kwargs: Any) -> Tracked:
        if not is_running():
            require_mpi(name)
        request = kind(holding(start(self, *args, **kwargs), (args, kwargs)))
        request._call = cancel, _describe, name, self
        return request

    return call


class Matched(MPI.Message):
    """The result of a matched probe. Its nonblocking receives may be dropped in flight."""


def _tracked_matched_receive(name: str, start: Start) -> Start:
    def receive(self: Any, *args: Any, **kwargs: Any) -> Tracked:
        require_mpi(name)
        request = Tracked(start(self, *args, **kwargs))
        request._call = _cancel_receive, str, "the receive of a probed message waiting for its sender"
        return request

    return receive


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
    track_collectives(cls, *_COLLECTIVES)


def track_collectives(cls: type, *names: str) -> None:
    for name in names:
        _replace(cls, _tracked_other, f"I{name.lower()}", f"{name}_init")


def track_neighbourhoods(cls: type) -> None:
    for name in _NEIGHBOURHOODS:
        _replace(cls, _tracked_other, f"Ineighbor_{name}", f"Neighbor_{name}_init")


_replace(Matched, _tracked_matched_receive, "Irecv", "irecv")
