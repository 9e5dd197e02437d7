"""A communicator's partitioned traffic: its private duplicate, its links, and their orderly end."""

from contextlib import suppress
from functools import cache, partial

from mpi4py import MPI

from ...context.context import Context, duplicate
from ...context.reclaiming import retirements
from ...requests.failures import revoke
from ...requests.lifetime import Stage, at_shutdown, on_drop, stay_until
from ..envelope import describe_place
from . import background
from .link import Link
from .wire import NOTE_TAG


class Office:
    """Lives as long as its context or any of its requests. Collective over the context's ranks."""

    def __init__(self, context: Context) -> None:
        _register_farewell()
        self.place = describe_place(context.comm)
        self._links = Links(duplicate(context.comm), context.tag_ub)
        context.lifeline.tie(partial(revoke, [self._links.comm]))
        _live.add(self._links)
        on_drop(self, partial(_unused.append, self._links))

    def link(self, peer: int) -> Link:
        return self._links.to(peer)


class Links:
    """What remains of an office until its last notes are read."""

    def __init__(self, comm: MPI.Intracomm, tag_ub: int) -> None:
        self.comm, self.tag_ub = comm, tag_ub
        self.by_peer: dict[int, Link] = {}
        self._meeting: MPI.Request | None = None

    def to(self, peer: int) -> Link:
        return self.by_peer.get(peer) or self.by_peer.setdefault(peer, Link(self.comm, peer, self.tag_ub))

    def part(self) -> bool:
        """Take a step towards leaving, without waiting. True once all ranks have read all notes.

        A rank joins the meeting when its goodbyes are answered, and answers others until the meeting ends.
        """
        try:
            if self.comm.Iprobe(MPI.ANY_SOURCE, NOTE_TAG, status := MPI.Status()):
                self.to(status.source)
            if self._unfinished():
                return False
            if self._meeting is None:
                self._meeting = self.comm.Ibarrier()
            return self._meeting.Test()
        except MPI.Exception:  # a rank has failed, so there is no meeting, but others may await our pieces
            return not any(link.wire.leaving and not link.heard_bye for link in self._unfinished())

    def _unfinished(self) -> list[Link]:
        """Say goodbye on every link. Returns those on which notes are still to come or go."""
        unfinished = []
        for link in list(self.by_peer.values()):
            link.say_bye()
            with suppress(MPI.Exception):
                link.poll()
                if link.wire.error is None and (link.wire.leaving or not link.heard_bye):
                    unfinished.append(link)
        return unfinished


_live: set[Links] = set()
_unused: list[Links] = []


def _retire_unused() -> None:
    """Free communicators only once they are drained: a later one could inherit their unread messages."""
    for _ in range(len(_unused)):
        links = _unused.pop(0)
        if not links.part():
            _unused.append(links)
        elif not any(link.spoiled for link in links.by_peer.values()):
            _live.remove(links)
            links.comm.free()


@cache
def _register_farewell() -> None:
    retirements.append(_retire_unused)
    at_shutdown(Stage.MEET, _farewell)


def _farewell() -> None:
    """Stay until all ranks leave, as `Finalize` would, but keep data moving, which MPICH's does not.

    Pieces, buffered sends and freed sends may all be waiting for a receiver that is still at work.
    """
    background.stop()
    staying = set(_live)

    def may_leave() -> bool:
        staying.difference_update([links for links in staying if links.part()])
        return not staying

    try:
        stay_until(may_leave, "exit waiting for the other ranks of a communicator")
    finally:
        for links in _live:
            for link in links.by_peer.values():
                link.wire.abandon()
            links.comm.free()
