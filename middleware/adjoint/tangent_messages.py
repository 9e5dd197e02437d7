"""How a tangent travels with a message: in it, or in a shadow message of its own."""

from collections.abc import Callable, Generator
from functools import partial
from typing import Any

import numpy as np
from mpi4py import MPI

from ..context.context import Context, duplicate
from ..context.unread import discard_message
from ..p2p.envelope import require_fit
from ..requests.composite import Awaited
from ..requests.errors import Error
from ..requests.native import NativeOperation
from .buffers import PairedBuffer
from .envelopes import BOTH, RECEIVES, SENDS, Envelope, fingerprint, require_pairing
from .operations import Steps
from .patterns import Packed

# A tangent is followed by a mark, the sender's call and its `paired_with`, as numbers that float32 holds.
_MARK = -11259375 * 2.0**-90
_TRAILER = 3
_NAMES = (None, *SENDS, *RECEIVES, *BOTH)


def _with_trailer(envelope: Envelope, *parts: Packed) -> Packed:
    trailer = [_MARK, _NAMES.index(envelope.call), _NAMES.index(envelope.paired_with)]
    return np.concatenate([*parts, np.array(trailer, parts[0].dtype)])


def _has_trailer(data: Packed) -> bool:
    return len(data) >= _TRAILER and bool(data[-_TRAILER] == _MARK)


def _check_trailer(data: Packed, envelope: Envelope, status: MPI.Status, rank: int) -> None:
    call, paired_with = (_NAMES[int(number.real)] for number in data[1 - _TRAILER :])
    sender = Envelope(str(call), rank, status.tag, paired_with)
    require_pairing(sender, envelope._replace(peer=status.source, tag=status.tag))


def _received(data: Packed, status: MPI.Status) -> Packed:
    return data[: status.Get_elements(MPI.BYTE) // data.itemsize]


def _matching(
    receive: MPI.Request, nbytes: int
) -> Generator[Awaited, MPI.Status, tuple[MPI.Status, MPI.Exception | None]]:
    """The status of a receive, and its error if it has taken a message that was too long."""
    status = None
    try:
        status = yield receive
        require_fit(status, nbytes)
    except MPI.Exception as error:
        if error.Get_error_class() != MPI.ERR_TRUNCATE:
            raise
        return status or error._status, error  # type: ignore[attr-defined]
    return status, None


class Bundles:
    """One message holds the values and then their tangents."""

    def send(self, comm: MPI.Comm, cells: PairedBuffer, envelope: Envelope) -> Steps:
        data = _with_trailer(envelope, cells.read(cells.value), cells.read(cells.derivative))
        return (yield getattr(comm, envelope.nonblocking_call)(data, envelope.peer, envelope.tag))

    def receive(self, comm: MPI.Comm, cells: PairedBuffer, envelope: Envelope) -> Steps:
        room, rank = np.empty(2 * cells.size + _TRAILER, cells.value.dtype), comm.rank
        status = yield comm.Irecv(room, envelope.peer, envelope.tag)
        if status.Is_cancelled():
            return status
        data = _received(room, status)
        bundled = _has_trailer(data)  # else the sender's data was passive
        count = (len(data) - _TRAILER) // 2 if bundled else len(data)
        if count > cells.size:
            raise Error(
                MPI.ERR_TRUNCATE, f"rank {status.source} sent {count} cells to a buffer of {cells.size}"
            )
        cells = cells.part(0, count)
        cells.write(cells.value, data)
        cells.write(cells.derivative, data[count:] if bundled else np.zeros_like(data))
        status.Set_elements(MPI.Datatype.fromcode(data.dtype.char), count)
        if bundled:
            _check_trailer(data, envelope, status, rank)
        return status


class Shadows:
    """The value goes as it is, and the tangent with the same envelope on a private communicator.

    Between the tangent and its trailer stands the fingerprint of the value.
    A service of the context, as all its tangents share the order of matching. Collective.
    """

    def __init__(self, context: Context) -> None:
        # A communicator of its own, since a tangent may have any tag that the user's message has.
        self._comm = context.own(duplicate(context.channel.comm))
        self._unposted: dict[object, Envelope] = {}
        self._refused: dict[tuple[int, int], list[int]] = {}
        """By source and tag, for each value that was too long: the bytes of the longest tangent that fits."""

    def send(self, comm: MPI.Comm, cells: PairedBuffer, envelope: Envelope) -> Steps:
        call, peer, tag, _ = envelope
        value = cells.read(cells.value)
        value = value.copy() if call == "Sendrecv_replace" else value
        request = getattr(comm, envelope.nonblocking_call)(value, peer, tag)
        # Nobody waits for this copy: a receiver with wildcards can ask for it only once it has the value.
        data = _with_trailer(
            envelope, cells.read(cells.derivative), np.array([fingerprint(value)], value.dtype)
        )
        shadow = self._comm.Isend(data, peer, tag)
        if not shadow.Test():
            NativeOperation(shadow, f"tangent of {call} with tag {tag} waiting for rank {peer}").Free()
        status = yield request
        if status.Is_cancelled() and shadow:
            shadow.Cancel()
        return status

    def receive(self, comm: MPI.Comm, cells: PairedBuffer, envelope: Envelope) -> Steps:
        value, ticket, rank = cells.read(cells.value), object(), comm.rank
        request = comm.Irecv(value, envelope.peer, envelope.tag)
        self._unposted[ticket] = envelope
        try:
            status, refusal = yield from _matching(request, value.nbytes)
            if status.Is_cancelled():
                return status
            self._unposted[ticket] = envelope._replace(peer=status.source, tag=status.tag)
            yield partial(self._is_next, ticket)
            lane = status.source, status.tag
            room = np.empty(cells.size + 1 + _TRAILER, value.dtype)
            if refusal:
                self._refused.setdefault(lane, []).append(room.nbytes)
                raise refusal
            for most in self._refused.pop(lane, ()):
                yield partial(self._comm.Iprobe, *lane, oldest := MPI.Status())
                if oldest.Get_elements(MPI.BYTE) > most:  # else that value was passive
                    discard_message(self._comm, *lane)
            shadow = self._comm.Irecv(room, *lane)
        finally:
            del self._unposted[ticket]
        arrival = MPI.Status()
        test: Callable[[], Any] = partial(shadow.Test, arrival)  # not the request: it is too late to cancel
        yield test
        data, cells = _received(room, arrival), cells.part(0, len(_received(value, status)))
        fits = len(data) == cells.size + 1 + _TRAILER and _has_trailer(data)
        if not fits or data[cells.size] != fingerprint(value[: cells.size]):
            raise TypeError(
                f"the message from rank {status.source} with tag {status.tag} is followed by another's "
                "tangent; in shadow mode make both ends of a message active, with the same dtype"
            )
        if not cells.is_read_in_place:
            cells.write(cells.value, value)
        cells.write(cells.derivative, data)
        _check_trailer(data, envelope, status, rank)
        return status

    def _is_next(self, ticket: object) -> bool:
        """An earlier receive that could have taken this message took an earlier one, so it goes first."""
        _, source, tag, _ = self._unposted[ticket]
        rivals = (
            other
            for other, (_, their_source, their_tag, _) in self._unposted.items()
            if their_source in (source, MPI.ANY_SOURCE) and their_tag in (tag, MPI.ANY_TAG)
        )
        return next(rivals) is ticket
