"""sendrecv of a tensor. Its other end may be plain MPI, so only a rank that has greeted gets signatures."""

import logging
from collections import defaultdict
from functools import cache, partial
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from ..binding import _core
from ..compat.handles import address_of
from ..compat.world import free
from ..context.attributes import attached
from ..context.context import existing_context
from ..context.counts import bytes_type
from ..context.journal import Journal, breaks_off
from ..context.peer import Kind
from ..geometry.arguments import integer
from ..gpu.devices import assign, to_host
from ..p2p.envelope import describe_message
from ..requests.native import wait_native
from ..requests.request import Prequest
from ..requests.shutdown import on_drop
from ..transfer.messages import SIGNATURE_BYTES
from .deadlocks import Lookout, warn_if_stuck
from .likeness import contents
from .maps import Arrays, Communication, Form, Map, Runner, checked_comm, only_thread

_RUNS_BEFORE_GOING_UNSIGNED = 3
_journal = Journal()


class Sendrecv(Communication):
    name, in_place = "sendrecv", 0
    is_private = False
    """Whether both ends are surely this class."""

    def __init__(
        self, form: Form, dest: int, source: int, tag: int, comm: MPI.Comm | None, shape: Any
    ) -> None:
        self.comm, self.tag = checked_comm(comm), integer("tag", tag, 0)
        self.peers = integer("dest", dest), integer("source", source)
        for name, rank in zip(("dest", "source"), self.peers, strict=True):
            if rank != MPI.PROC_NULL and not 0 <= rank < self.comm.size:
                raise ValueError(
                    f"{name}={rank}: pass a rank from 0 to {self.comm.size - 1}, or MPI.PROC_NULL"
                )
        self.inputs = [form]
        self.outputs = [form if shape is None else Form(np.broadcast_shapes(shape), form.dtype)]
        self.nbytes = form.nbytes + self.outputs[0].nbytes

    def carrier(self) -> MPI.Intracomm:
        """The communicator of its messages. Only a run may ask."""
        return checked_comm(self.comm)

    def runner(self, map: Map) -> Runner:
        return _Runner(map, self)


class _Partner:
    def __init__(self) -> None:
        fields = "sent", "received", "has_greeted", "has_signed"
        self.shared = np.zeros((), [(name, np.uint32) for name in fields])
        """A `Partner` of messenger.h."""
        self.is_greeted = False


@cache
def _say_unchecked() -> None:
    logging.getLogger("middleware").warning(
        "sendrecv cannot tell whether its other end skips a derivative, which would give wrong values. "
        "To have that checked, first wrap the communicator on all ranks: mw.Comm(comm)"
    )


def _partners(_comm: object) -> defaultdict[tuple[int, int], _Partner]:
    return defaultdict(_Partner)


class _Runner(Runner):
    def __init__(self, map: Map, call: Sendrecv) -> None:
        super().__init__(map)
        self._call, self._is_reverse = call, map.is_reverse
        self._messenger: _Messenger | None = None
        self._runs = 0

    def _run(self, buffers: Arrays, number: int) -> int:
        data, result = to_host(buffers[0]), to_host(buffers[1])
        kept = _journal.take(self.name, partial(self._identity, data, number))
        messenger = self._messenger = kept or self._messenger or _Messenger(self)
        is_settled = self._meet_partners()
        try:
            found = messenger._run(data.ctypes.data, result.ctypes.data, number)
        except BaseException as error:
            self._hold([data, result], number, None, error)
            raise
        if result is not buffers[1]:
            assign(buffers[1], result)
        if is_settled:
            self._learn_messenger(messenger, only_thread())
        return found

    def _meet_partners(self) -> bool:
        """Greet them, and hear their greetings. Says whether later runs need not."""
        call, self._runs = self._call, self._runs + 1
        context, partners = existing_context(checked_comm(call.comm)), attached(call.carrier(), _partners)
        ours = {rank: partners[rank, call.tag] for rank in call.peers if rank != MPI.PROC_NULL}
        if context:
            context.service(Lookout)
            for rank, partner in ours.items():
                if call.is_private:
                    partner.shared["has_greeted"] = True
                elif not partner.is_greeted:
                    partner.is_greeted = True
                    context.channel.send(rank, Kind.GREETING, call.tag)
            while not call.is_private and (greeting := context.channel.take(Kind.GREETING, None, None)):
                partners[greeting.sender, greeting.words[0]].shared["has_greeted"] = True
        elif self.is_derivative:
            _say_unchecked()
        have_greeted = all(partner.shared["has_greeted"] for partner in ours.values())
        return have_greeted or not self.is_derivative or self._runs >= _RUNS_BEFORE_GOING_UNSIGNED

    def _identity(self, data: NDArray[Any], number: int) -> object:
        call = self._call
        return call.comm, call.peers, call.tag, self._forms[1], number, contents(data)

    def _hold(self, buffers: Arrays, number: int, exchange: Any, error: BaseException) -> None:
        """A call that has failed may leave its send under way, so its messenger serves no other."""
        messenger, self._messenger = self._messenger, None
        self._learn_messenger(None, 0)
        if breaks_off(error):
            _journal.keep(self.name, self._identity(buffers[0], number), messenger, error)


class _Messenger(_core.Messenger):
    """`binding/messenger.c` does the work."""

    def __init__(self, runner: _Runner) -> None:
        name, call, (takes, gives) = runner.name, runner._call, runner._forms
        comm, tag, status = call.carrier(), call.tag, MPI.Status()
        dest, source = call.peers[:: -1 if runner._is_reverse else 1]
        self._name, self._comm, self._gives, self._status = name, comm, gives, status
        outgoing, incoming = (np.empty(form.nbytes + SIGNATURE_BYTES, np.uint8) for form in (takes, gives))
        partners = [attached(comm, _partners)[rank, tag].shared for rank in (dest, source)]
        self._memory = outgoing, incoming, *partners

        def message(init: Any, buffer: NDArray[np.uint8], peer: int) -> _Message | None:
            return None if peer == MPI.PROC_NULL else _Message(name, call, partial(init, comm), buffer, peer)

        plain = message(MPI.Comm.Send_init, outgoing[:-SIGNATURE_BYTES], dest)
        self._bind(
            call.comm,
            _journal.pending,
            (plain, message(MPI.Comm.Send_init, outgoing, dest) if runner.is_derivative else None),
            (
                message(MPI.Comm.Recv_init, incoming, source),
                partial(MPI.Comm.Iprobe, comm, source, tag, status),
                partial(status.Get_elements, MPI.BYTE),
            ),
            tuple(each.ctypes.data for each in self._memory),
            (takes.nbytes, gives.nbytes),
            runner.is_derivative,
            runner._is_reverse,
        )

    def _explain(self, is_received: int, _cause: None) -> ValueError:
        source, tag, nbytes = self._status.source, self._status.tag, self._status.Get_elements(MPI.BYTE)
        if is_received:
            return ValueError(
                f"{self._name}: rank {source} sent the message of another call with tag {tag}. If plain MPI "
                "has met a sendrecv of these two ranks, give that another tag"
            )
        with bytes_type(nbytes) as (count, datatype):  # its sender must not wait in vain
            unwanted = MPI.Comm.Irecv(self._comm, (np.empty(nbytes, np.uint8), count, datatype), source, tag)
        wait_native(unwanted, describe_message(self._name, source, tag, ""))
        return ValueError(
            f"{self._name}: rank {source} sent {nbytes} bytes, but shape={self._gives.shape} of "
            f"{self._gives.dtype} needs {self._gives.nbytes}; pass the shape of the sender's tensor, and "
            "use its dtype"
        )

    def __str__(self) -> str:
        return f"{self._name} waiting for the same call on another thread"


class _Message(_core.Native, Prequest):
    def __init__(self, name: str, call: Sendrecv, init: Any, buffer: NDArray[np.uint8], peer: int) -> None:
        with bytes_type(len(buffer)) as (count, datatype):
            native = init((buffer, count, datatype), peer, call.tag)
        on_drop(self, partial(free, native))
        self._description, self._comm, self._peer = (
            describe_message(name, peer, call.tag, ""),
            call.comm,
            peer,
        )
        self._attach(native.Start, native.Test, None, (address_of(native), 0))
        self._open(persistent=True, driven=False)

    def _check_peers(self) -> None:
        context = existing_context(self._comm) if self._comm else None
        if context:
            context.channel.require_present([self._peer], self)
        else:
            warn_if_stuck(self)

    def _abandon(self) -> None:
        self._advance()  # MPICH complains of a finished request that nobody has tested

    def _describe(self) -> str:
        return self._description
