"""The start and the end of an intercommunicator, whose other group need not use this library."""

import time
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

from mpi4py import MPI

from ..binding import _core
from ..compat.world import world
from ..context.channel import Channel
from ..context.context import existing_context
from ..context.peer import Kind
from ..context.reclaiming import reclaim
from ..requests.engine import engine

SECONDS_FOR_OTHER_GROUP = 2.0
"""How long we wait for a sign of it, after a call that both groups have just ended."""

_offer_serials = count()


def create_intercomm(
    comm: Any, local_leader: int, peer_comm: MPI.Intracomm, remote_leader: int, tag: int = 0
) -> tuple[MPI.Intercomm, bool]:
    """The intercommunicator, and whether both groups will wrap it together. Collective over them.

    The leaders settle that on the channel of `peer_comm`, so a group that does not use us sees nothing of it.
    One offers, the other accepts, and the first has the last word, so they agree even if one gives up.
    """
    made = MPI.Intracomm.Create_intercomm(comm, local_leader, peer_comm, remote_leader, tag)
    if not getattr(comm, "_is_joined", False):
        return made, False
    agreed = bytearray(1)
    if comm.rank == local_leader and (context := existing_context(peer_comm)):
        other = context.peers[remote_leader]
        agreed[0] = (_offer if context.rank < other else _accept)(context.channel, other)
    MPI.Comm.Bcast(comm, agreed, local_leader)
    return made, bool(agreed[0])


def _offer(channel: Channel, rank: int) -> bool:
    serial, is_accepted = next(_offer_serials), False
    channel.send(rank, Kind.OFFER, serial)
    try:
        is_accepted = _poll(partial(channel.take, Kind.ACCEPTANCE, (rank,), serial))
    finally:
        channel.send(rank, Kind.LAST_WORD, is_accepted)
    return is_accepted


def _accept(channel: Channel, rank: int) -> bool:
    """An offer may be left over from a call that this rank made with plain mpi4py. Its last word is no."""

    def holds() -> bool:
        if not (offer := channel.take(Kind.OFFER, (rank,), None)):
            return False
        channel.send(rank, Kind.ACCEPTANCE, offer.words[0])
        subject = "Create_intercomm waiting for the remote leader"
        return bool(channel.wait_for(Kind.LAST_WORD, (rank,), None, subject).words[0])

    return _poll(holds)


def part_from_other_jobs() -> None:
    """After a `Disconnect`, each job may end without the other, so their private communicators go now.

    If the other job takes no part in that, they meet at exit instead.
    """

    def have_parted() -> bool:
        reclaim()
        return all(world.holds(channel.comm) for channel in list(engine.retiring_channels))

    _poll(have_parted)


def _poll(condition: Callable[[], object]) -> bool:
    deadline = time.monotonic() + SECONDS_FOR_OTHER_GROUP
    while time.monotonic() < deadline:
        if condition():
            return True
        _core.give_way()
    return bool(condition())
