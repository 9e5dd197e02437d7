"""Binds a plan to arrays, which gives a persistent request. The compiled executor runs it."""

import gc
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from mpi4py import MPI
from numpy.typing import NDArray

from ..binding import _core
from ..binding.programs import Cells, Program, Step, build_program
from ..context.agreement import digest
from ..context.context import Context
from ..context.signals import Signals
from ..geometry.plan import Plan, Section
from ..gpu.devices import may_share_memory, on_device
from ..requests.diagnosis import name_ranks
from ..requests.errors import Error
from ..requests.failures import revoke
from ..requests.lifetime import on_drop, require_mpi
from ..requests.request import Prequest
from .device_staging import DeviceStaging, common_device
from .drains import Drains
from .holding import Label as Label
from .holding import Work, go_on, hold
from .hosts import Host
from .local_work import device_work, fill_step, host_work
from .messages import Message, Messages
from .tags import tag_of

Arrays = Sequence[NDArray[Any]]

_SECONDS_TO_RUN_ON_AFTER_A_FAULT = 1.0


class Leg(NamedTuple):
    """One message, as the executor takes it: through the mailbox, or else by an MPI request."""

    peer: int
    nbytes: int
    program: Program | None
    neighbour: int
    message: Message | None
    relay: Program | None = None
    """Takes the signature to a message on a GPU before it is sent, or from it once it has landed."""


def bind(
    plan: Plan,
    context: Context,
    sources: Arrays,
    targets: Arrays,
    label: Label,
    add: bool = False,
    disjoint: bool = False,
    blocking: bool = False,
) -> "Exchange":
    """An inactive request that copies, or adds, as `plan` says. Local.

    Sources are read before any target is written; `disjoint` promises that no cell is both, which
    saves a copy; otherwise nothing is written before the wait. Sums are made at the wait, in a fixed order.
    Fills come last. Any array may be on this rank's GPU. A `blocking` call may be interrupted, and the
    program then owns its arrays again, so MPI is never given their addresses.
    """
    require_mpi(label.operation)
    disjoint = disjoint or not any(may_share_memory(a, b) for a in sources for b in targets)
    host = context.existing_service(Host)
    messages = Messages(context.comm, _tag(label, context))
    exchange = Exchange(context, label, messages, [*sources, *targets])
    device = common_device(label.operation, [*sources, *targets])
    gpu = None if device is None else DeviceStaging(device, add)
    drains = Drains(plan if add and disjoint and not gpu else Plan(), sources, targets)

    def leg(peer: int, pieces: list[Cells], receive: bool) -> Leg:
        nbytes = sum(cells.nbytes for cells in pieces)
        neighbour = host.neighbour(peer, nbytes) if host else None
        if gpu and any(on_device(cells.array) for cells in pieces):
            if neighbour is not None:
                return Leg(peer, nbytes, gpu.through_mailbox(pieces, receive), neighbour, None)
            return Leg(peer, nbytes, None, -1, *gpu.by_message(messages, peer, pieces, receive))
        steps = [Step(cells, None) if receive else Step(None, cells) for cells in pieces]
        program = build_program(steps, add and receive)
        if neighbour is not None:
            return Leg(peer, nbytes, (not receive and drains.packing(pieces)) or program, neighbour, None)
        may_stay = disjoint and not blocking and not (add and receive)
        if may_stay and (message := messages.in_place(peer, pieces, receive)):
            return Leg(peer, nbytes, None, -1, message)
        return Leg(peer, nbytes, program, -1, messages.packed(peer, nbytes, receive))

    sent = _by_peer((move.peer, _cells(sources, move.source)) for move in plan.sends)
    received = _by_peer((move.peer, _cells(targets, move.target)) for move in plan.receives)
    legs = [leg(*each, receive=False) for each in sent] + [leg(*each, receive=True) for each in received]
    plan, draining = drains.split_off(plan)
    copies = [Step(_cells(targets, move.target), _cells(sources, move.source)) for move in plan.copies]
    fills = [fill_step(_cells(targets, fill.target), fill.value) for fill in plan.fills]
    work = device_work(gpu, copies, fills, disjoint) if gpu else host_work(copies, fills, add, disjoint)
    exchange._bind(
        tuple(legs),
        len(sent),
        host.mailbox if host else None,
        digest(label.stream),
        digest((label.stream, label.operation, label.arguments)),
        add or not disjoint,
        *work._replace(at_end=draining + work.at_end),
    )
    exchange._open(persistent=True, driven=True)
    return exchange


def _tag(label: Label, context: Context) -> int:
    return tag_of(label.stream, context.tag_ub) if label.tag is None else label.tag


def _cells(arrays: Arrays, section: Section) -> Cells:
    return Cells(arrays[section.slot], section)


def _by_peer(pieces: Iterable[tuple[int, Cells]]) -> list[tuple[int, list[Cells]]]:
    grouped: dict[int, list[Cells]] = {}
    for peer, cells in pieces:
        grouped.setdefault(peer, []).append(cells)
    return [(peer, grouped[peer]) for peer in sorted(grouped)]


class Exchange(_core.Exchange, Prequest):
    """The executor's questions to Python, none of which it asks in an ordinary round."""

    work: Work
    """Only if the compiled replay runs it."""

    def __init__(self, context: Context, label: Label, messages: Messages, arrays: Arrays) -> None:
        self._context, self._label = context, label
        self._arrays = arrays  # a datatype holds only their addresses
        self._free_messages = on_drop(self, messages.free)

    def _release(self) -> None:
        self._unbind()
        self._free_messages()
        self._arrays = ()

    def _describe(self) -> str:
        name = f"{self._label.operation} of {self._label.subject}"
        awaited = self._awaited()
        return f"{name} waiting for {name_ranks(awaited)}" if awaited else name

    def _check_stall(self, seconds: float) -> None:
        if not self._end_if_broken() and self._fault and seconds > _SECONDS_TO_RUN_ON_AFTER_A_FAULT:
            raise self._fault

    def _check_peers(self) -> None:
        if signals := self._context.existing_service(Signals):
            signals.require_present(self._awaited(), self)

    def _announce_start(self) -> None:
        go_on(self._context, self._label.stream)

    def _interrupted(self, error: BaseException) -> None:
        hold(self, self.work, error)

    def _end_if_broken(self) -> Error | None:
        """After a rank has failed, its neighbours leave, and theirs would wait for ever: end them all."""
        if breakdown := self._context.breakdown():
            revoke([self._context.comm])
            if host := self._context.existing_service(Host):
                host.revoke()
        return breakdown

    def _explain(self, peer: int, cause: BaseException | None) -> BaseException:
        operation, subject, _, arguments, _ = self._label
        if breakdown := self._end_if_broken():
            return Error(breakdown.Get_error_class(), f"{operation} of {subject}: {breakdown}")
        error_class = cause.Get_error_class() if isinstance(cause, MPI.Exception) else None
        if cause is None or error_class == MPI.ERR_TRUNCATE:
            if rival := self._rival():
                return Error(
                    MPI.ERR_TAG,
                    f"{operation} of {subject} shares its tag with {rival.operation} of {rival.subject}, "
                    f"as this MPI has only {self._context.tag_ub + 1}; start both in one order on all ranks",
                )
            return ValueError(
                f"{operation} of {subject}: rank {peer} made another call than this one, {arguments}. "
                "Every rank must make the same calls on an array, in the same order; "
                "MIDDLEWARE_CHECK=1 names the argument that differs"
            )
        return (
            cause
            if error_class is None
            else Error(error_class, f"{operation} of {subject} with rank {peer}: {cause}")
        )

    def _rival(self) -> Label | None:
        """A live exchange of another stream that has this one's tag."""
        context, ours = self._context, self._label
        for other in _core.every_request(gc.get_objects):
            if isinstance(other, Exchange) and other._context is context:
                label = other._label
                if label.stream != ours.stream and _tag(label, context) == _tag(ours, context):
                    return label
        return None

    def _spill(self, neighbour: int, nbytes: int, pack: Program) -> int:
        return self._context.service(Host).spill(neighbour, nbytes, pack)

    def _fetch(self, neighbour: int, nbytes: int, tag: int) -> Message:
        return self._context.service(Host).fetch(neighbour, nbytes, tag)
