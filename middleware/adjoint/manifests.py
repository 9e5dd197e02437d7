"""How the two ends of a recorded message find each other.

Messages between two ranks with one tag match in the order in which their calls were started, wildcards
or not. So both ends can number them alike afterwards, and the forward messages need no header.
"""

import pickle
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI

from ..context.channel import Channel
from ..context.interrupts import turns_of
from ..context.journal import once
from ..context.peer import Kind
from .envelopes import Envelope, require_pairing
from .patterns import collective

Route = tuple[int, int]
"""A tag, and 0 or the number of a pair of partitioned requests."""

_ADVICE = "make both ends of each message active, on the same tape"


class Entry(NamedTuple):
    """What the other end learns of a message."""

    envelope: Envelope
    dtype: str
    cuts: list[int]
    fingerprint: int


class Manifest(NamedTuple):
    """One rank's active messages with one peer."""

    sends: dict[Route, list[Entry]]
    receives: dict[Route, list[Entry]]
    first_number: int
    """Of the adjoints that this rank awaits."""
    first_untagged: int
    """From this number on, they come with a label."""


def census(comm: MPI.Intracomm, peers: Sequence[int]) -> list[int]:
    """`peers`, and the ranks that have an active end of a message whose end here was passive. Collective."""
    flags = np.zeros((2, comm.size), np.uint8)
    flags[0, peers] = 1
    description = f"reverse waiting for all of its {comm.size} ranks to call it"
    flags = collective(turns_of(comm), partial(comm.Ialltoall, flags[0], flags[1]), description, flags)
    return [int(peer) for peer in np.flatnonzero(flags.any(axis=0))]


def swap(channel: Channel, manifests: dict[int, Manifest]) -> dict[int, Manifest]:
    for peer, manifest in manifests.items():
        once(channel.send, peer, Kind.MANIFEST, 0, pickle.dumps(manifest))
    description = "reverse waiting for rank {} to reverse a tape with active messages to this rank"
    return {
        peer: once(fetch, channel, Kind.MANIFEST, peer, 0, description.format(peer)) for peer in manifests
    }


def fetch(channel: Channel, kind: Kind, peer: int, label: int, description: str) -> Any:
    """The next pickled object from `peer`."""
    return pickle.loads(channel.wait_for(kind, (peer,), label, description).payload)


def pairs(sender: Manifest, receiver: Manifest) -> Iterator[tuple[Route, int, list[int]]]:
    """The route, position and joint cuts of each message with two active ends, in one order for both.

    Where one end of a route has no active message, the other's data is constant, or is not followed.
    """
    for route in sorted(sender.sends.keys() & receiver.receives.keys()):
        sent, received = sender.sends[route], receiver.receives[route]
        if len(sent) != len(received):
            raise ValueError(
                f"reverse: rank {received[0].envelope.peer} sent {len(sent)} active messages with tag "
                f"{sent[0].envelope.tag} to rank {sent[0].envelope.peer}, which received {len(received)} "
                f"into active buffers; {_ADVICE}, and clear it at the same point on every rank"
            )
        for position, (one, other) in enumerate(zip(sent, received, strict=True)):
            _require_alike(one, other)
            yield route, position, sorted({*one.cuts, *other.cuts})


def _require_alike(sent: Entry, received: Entry) -> None:
    require_pairing(sent.envelope, received.envelope)
    sender, receiver, tag = received.envelope.peer, sent.envelope.peer, sent.envelope.tag
    if (sent.dtype, sent.cuts[-1]) != (received.dtype, received.cuts[-1]):
        raise TypeError(
            f"reverse: rank {sender} sent {sent.cuts[-1]} of {sent.dtype} with tag {tag}, but rank "
            f"{receiver} received {received.cuts[-1]} of {received.dtype}; "
            "give both ends of a message the same dtype, and make both active"
        )
    if sent.fingerprint != received.fingerprint:
        raise ValueError(
            f"reverse: an active buffer of rank {receiver} received other values with tag {tag} than rank "
            f"{sender} sent from its active one; {_ADVICE}, and change no buffer while it is in flight"
        )
