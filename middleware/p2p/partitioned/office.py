"""A communicator's partitioned traffic: its private duplicate, its links, and their orderly end."""

import time
from contextlib import suppress
from functools import cache, partial

from mpi4py import MPI

from ...kernels import _core
from ...runtime.context import Context, duplicate
from ...runtime.failures import revoke
from ...runtime.lifetime import before_shutdown, on_drop
from ..envelope import describe_place
from . import sweeper
from .link import Link
from .wire import NOTE_TAG

# Some MPIs warn about unread messages at exit, so a rank stays this long for its peers' last notes.
GRACE_SECONDS = 0.05


class Office:
    """Lives as long as its context or any of its requests. Collective over the context's ranks."""

    def __init__(self, context: Context) -> None:
        _register_farewell()
        _retire_unused()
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

    def to(self, peer: int) -> Link:
        return self.by_peer.get(peer) or self.by_peer.setdefault(peer, Link(self.comm, peer, self.tag_ub))

    def part(self) -> list[Link]:
        """Say goodbye, without waiting. Returns the links on which notes are still to come or go."""
        with suppress(MPI.Exception):  # a rank has failed
            if self.comm.Iprobe(MPI.ANY_SOURCE, NOTE_TAG, status := MPI.Status()):
                self.to(status.source)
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
        if links.part():
            _unused.append(links)
        elif not any(link.spoiled for link in links.by_peer.values()):
            _live.remove(links)
            links.comm.free()


@cache
def _register_farewell() -> None:
    before_shutdown(_farewell)


def _farewell() -> None:
    """A completed send may have left copies that its receiver has yet to fetch: stay for those."""
    sweeper.stop()
    deadline = time.monotonic() + GRACE_SECONDS

    def may_leave() -> bool:
        unfinished = [link for links in _live for link in links.part()]
        owed = any(link.wire.leaving and not link.heard_bye for link in unfinished)
        return not owed and (not unfinished or time.monotonic() > deadline)

    try:
        _core.wait_until(may_leave, "exit waiting for other ranks to receive partitioned data")
    finally:
        for links in _live:
            for link in links.by_peer.values():
                link.wire.abandon()
            links.comm.free()
