"""An exchange: a persistent request that runs a binding on one stream. `core/exchange.c` does the work."""

import gc
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
from mpi4py import MPI

from ..binding import _core
from ..binding.programs import Program
from ..context.context import Context
from ..requests.diagnosis import name_ranks
from ..requests.errors import Error
from ..requests.failures import revoke
from ..requests.request import Prequest
from ..requests.shutdown import on_drop
from .binding import Binding, Leg
from .device_staging import DeviceStaging
from .hosts import Host
from .messages import Message, Messages
from .stream_tags import tag_of

_SECONDS_TO_RUN_ON_AFTER_A_FAULT = 1.0


class Label(NamedTuple):
    """What an exchange is. `stream` and `arguments` must have the same `repr` on all its ranks."""

    operation: str
    subject: str
    """Names the arrays in messages."""
    stream: Hashable
    """Exchanges of one stream match in the order of their starts; different streams never mix."""
    arguments: object
    """Matched exchanges that differ in this, or in `operation`, raise."""
    tag: int | None = None
    """One that the ranks have reserved. By default it follows from the stream."""

    def __str__(self) -> str:
        return f"{self.operation} of {self.subject}"


class Exchange(_core.Exchange, Prequest):
    """It has the buffers and MPI requests; the arrays come with each `_claim`. Local.

    Its other methods answer the executor's questions, none of which it asks in an ordinary round.
    """

    _context: Context
    _messages: Messages | None = None

    def __init__(self, binding: Binding, context: Context, label: Label, gpu: DeviceStaging | None) -> None:
        self._context, self._label, self.nbytes = context, label, binding.nbytes + binding.buffer_bytes
        self._host = context.existing_service(Host)
        legs = tuple([self._route(leg, gpu) for leg in binding.legs])
        before, (at_start, before_unpacking, at_end) = None, binding.programs
        if gpu:
            (before, at_end), at_start, before_unpacking = gpu.programs(binding), None, None
        self._bind(
            legs=legs,
            mailbox=self._host.mailbox if self._host else None,
            waits_to_write=binding.waits_to_write,
            before=before,
            at_start=at_start,
            before_unpacking=before_unpacking,
            at_end=at_end,
            staging=np.empty(0 if gpu else binding.staging_bytes, np.uint8),
        )
        self._open(persistent=True, driven=True)

    def _route(self, leg: Leg, gpu: DeviceStaging | None) -> tuple[object, ...]:
        """The leg as the executor takes it: (peer, bytes, is a send, program, neighbour, message, relay)."""
        peer, nbytes, is_send, steps, program = leg
        neighbour = self._host.neighbour(peer, nbytes) if self._host else None
        gpu = gpu if gpu and any(map(gpu.is_on_device, steps)) else None
        if neighbour is not None:
            return peer, nbytes, is_send, gpu.through_mailbox(leg) if gpu else program, neighbour, None, None
        if self._messages is None:
            self._messages = Messages(self._context.comm, self._tag())
            on_drop(self, self._messages.free)
        if gpu:
            return peer, nbytes, is_send, None, -1, *gpu.by_message(leg, self._messages)
        return peer, nbytes, is_send, program, -1, self._messages.add(peer, nbytes, is_send), None

    def _tag(self) -> int:
        label = self._label
        return tag_of(label.stream, self._context.tag_ub) if label.tag is None else label.tag

    def _release(self) -> None:
        self._unbind()
        if self._messages:
            self._messages.free()

    def _describe(self) -> str:
        awaited, label = self._awaited(), getattr(self._work, "label", self._label)
        return f"{label} waiting for {name_ranks(awaited)}" if awaited else str(label)

    def _check_stall(self, seconds: float) -> None:
        if not self._end_if_broken() and self._fault and seconds > _SECONDS_TO_RUN_ON_AFTER_A_FAULT:
            raise self._fault

    def _check_peers(self) -> None:
        self._context.channel.require_present(self._awaited(), self)

    def _end_if_broken(self) -> Error | None:
        """After a rank has failed, its neighbours leave, and theirs would wait for ever: end them all."""
        if breakdown := self._context.breakdown():
            revoke([self._context.comm])
            if self._host:
                self._host.revoke()
        return breakdown

    def _explain(self, peer: int, cause: BaseException | None) -> BaseException:
        label = self._work.label
        if breakdown := self._end_if_broken():
            return Error(breakdown.Get_error_class(), f"{label}: {breakdown}")
        error_class = cause.Get_error_class() if isinstance(cause, MPI.Exception) else None
        if error_class is not None:
            self._work.drop_exchanges()  # Open MPI 4 frees a persistent request that fails
        if cause is not None and error_class != MPI.ERR_TRUNCATE:
            return cause if error_class is None else Error(error_class, f"{label} with rank {peer}: {cause}")
        for other in _core.every_request(gc.get_objects) if self._messages else ():  # only those have tags
            is_a_rival = isinstance(other, Exchange) and other._context is self._context and other._messages
            if is_a_rival and other._label.stream != label.stream and other._tag() == self._tag():
                return Error(
                    MPI.ERR_TAG,
                    f"{label} shares its tag with {other._label}, "
                    f"as this MPI has only {self._context.tag_ub + 1}; start both in one order on all ranks",
                )
        ours = label.arguments
        if isinstance(ours, dict):
            ours = ", ".join(f"{name}={value}" for name, value in ours.items())
        return ValueError(
            f"{label}: rank {peer} made another call than this one, {ours}. "
            "Every rank must make the same calls on an array, in the same order; "
            "MIDDLEWARE_CHECK=1 names the argument that differs"
        )

    def _spill(self, neighbour: int, nbytes: int, pack: Program) -> int:
        return self._context.service(Host).spill(neighbour, nbytes, lambda buffer: pack(buffer, self._work))

    def _fetch(self, neighbour: int, nbytes: int, tag: int) -> Message:
        return self._context.service(Host).fetch(neighbour, nbytes, tag)
