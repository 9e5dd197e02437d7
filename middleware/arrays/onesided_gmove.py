"""gmove's "in" and "out" modes, where owners outside the executing nodes make no call."""

from collections import deque
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from ..binding import _core
from ..context.agreement import agree, digest
from ..context.context import Context
from ..context.signals import Signals
from ..context.window import Window
from ..context.window_pool import sync_windows
from ..geometry.grid import Grid
from ..geometry.plan import Move
from ..gpu.devices import assign, on_device, require_host, to_host, view_of
from ..requests.composite import Composite, Steps
from ..requests.lifetime import require_mpi
from ..requests.request import Prequest, Request
from ..transfer.holding import exchange_in
from .assignment import Assignment, Operand
from .nodes import Nodes
from .sections import Subscriptable
from .staging import Copy, bind_staged
from .tasks import executing, require_members

if TYPE_CHECKING:
    from .array import Array


def expose(array: "Array") -> None:
    require_mpi("expose")
    require_members("expose", array.nodes)
    nodes, subject = executing(array.nodes), array._halo.subject
    window = array._window
    known = window is not None and window.ranks == nodes._grid.ranks
    refusal = None
    try:
        require_host("expose", array.padded)
    except TypeError as error:
        refusal = error
    if agree(nodes._private_comm(), "expose", {"array": subject}, refusal, vote=not known):
        array._window = Window(nodes._context, nodes._grid.ranks, f"exposed {subject}").expose(array.padded)


def one_sided_parties(mode: str, target: object, source: object) -> Nodes:
    """The executing nodes, on the communicator of the side that may lie outside them."""
    if mode not in ("in", "out"):
        raise ValueError(f"mode={mode!r}: pass 'in', 'out' or None")
    arrays = [each._as_section()._array for each in (target, source) if isinstance(each, Subscriptable)]
    nodes = executing(arrays[-1 if mode == "in" else 0].nodes) if arrays else Nodes()
    require_members("gmove", nodes)
    return nodes


def _window_for(mode: str, assignment: Assignment, outside: object) -> Window | None:
    """The window of the side that may lie outside the executing nodes, if it does."""
    nodes, getting = assignment.nodes, mode == "in"
    near, far = (assignment.target, assignment.source) if getting else (assignment.source, assignment.target)
    if not nodes._grid.covers(_owners(near)):
        raise ValueError(
            f"gmove with mode={mode!r} needs the owners of its {'target' if getting else 'source'}, {near}, "
            f"but only {nodes} are executing; use a task that has them all, or the other mode"
        )
    window = None
    if isinstance(outside, Subscriptable) and not nodes._grid.covers(_owners(far)):
        window = outside._as_section()._array._window
        if window is None or not Grid((len(window.ranks),), window.ranks).covers(nodes._grid):
            raise ValueError(
                f"gmove with mode={mode!r} reaches {far} outside {nodes}, where it is not exposed to them; "
                "call its expose() before the task, on its own nodes and on these"
            )
    return window


def _owners(operand: Operand) -> Grid:
    return operand.side.layout.owners(operand.side.selection.indices)


def _queues(context: Context) -> WeakValueDictionary[int, deque[object]]:
    """A service of the context: for each barrier's tag, the moves in flight, in the order of their starts."""
    return WeakValueDictionary()


class OneSidedMove(Prequest):
    """The executor moves what stays among the executing nodes, and a window the rest. A barrier ends it."""

    def __init__(self, assignment: Assignment, mode: str, *sides: object) -> None:
        plan, nodes = assignment.plan, assignment.nodes
        self._assignment, self._window = assignment, _window_for(mode, assignment, sides[mode == "in"])
        self._gets = [move for move in plan.receives if move.peer not in nodes._grid.ranks]
        self._puts = [move for move in plan.sends if move.peer not in nodes._grid.ranks]

        def inside(moves: tuple[Move, ...]) -> tuple[Move, ...]:
            return tuple(move for move in moves if move.peer in nodes._grid.ranks)

        near = replace(plan, sends=inside(plan.sends), receives=inside(plan.receives))
        source, target = assignment.source.memory, assignment.target.memory
        self._exchange = bind_staged(near, nodes._context, source, target, assignment.label, blocking=True)
        self._pending: list[Request] = []
        self._uploads: list[Copy] = []
        self._open(persistent=True, driven=True)

    def _begin(self) -> None:
        # Every source cell here is read before any target cell is written, as overlapping sides need.
        nodes, window = self._assignment.nodes, self._window
        source, target = self._assignment.source.memory, self._assignment.target.memory
        sync_windows()
        self._is_left_behind = False  # the program waits for something else
        self._pending, self._uploads, puts = [self._exchange], [], []
        if window is not None:
            for move in self._puts:
                puts.append(window.put(move.peer, move.target, to_host(view_of(source, move.source))))
            for move in self._gets:
                self._pending.append(
                    window.get(move.peer, move.source, self._landing(view_of(target, move.target)))
                )
        self._exchange.Start()
        tag = digest((nodes._grid.ranks, self._assignment.label.stream))
        self._round = Composite(self._steps(puts, tag), "one-sided gmove").begin()

    def _landing(self, cells: NDArray[Any]) -> NDArray[Any]:
        """Host memory for a get to fill."""
        if not on_device(cells):
            return cells
        self._uploads.append((cells, np.empty(cells.shape, cells.dtype)))
        return self._uploads[-1][1]

    def _write(self) -> None:
        is_wanted = not exchange_in(self._exchange)._is_discarded
        while self._pending:
            if (request := self._pending.pop(0)) is self._exchange or is_wanted:
                request.Wait()

    def _finish(self) -> None:
        self._write()
        while self._uploads and not exchange_in(self._exchange)._is_discarded:
            assign(*self._uploads.pop())

    def _check_stall(self, seconds: float) -> None:
        self._is_left_behind = seconds > 0 and exchange_in(self._exchange)._is_held

    def _steps(self, puts: list[Request], tag: int) -> Steps[None]:
        nodes, ticket, exchange = self._assignment.nodes, object(), exchange_in(self._exchange)
        queue = nodes._context.service(_queues).setdefault(tag, deque())
        queue.append(ticket)
        try:
            yield from puts
            yield lambda: all(request._advance() for request in self._pending)
            # The barrier says that the target is written, so a held round stays out while it may be resumed.
            yield lambda: not exchange._is_held or self._is_left_behind
            if not exchange._is_held:
                self._write()
            sync_windows()
            # Moves of the same arrays share a tag, so they must enter the barrier in one order on all ranks.
            yield lambda: queue[0] is ticket
            yield from nodes._context.service(Signals).barrier(nodes._grid.ranks, tag)
        finally:
            queue.remove(ticket)

    def _poll(self) -> bool:
        if over := self._round._settle():
            self._round._consume(None)
        return over

    def _release(self) -> None:
        if self._exchange:
            self._exchange.Free()

    def _parts(self) -> Iterable[Request]:
        return self, *self._exchange._parts()

    def _describe(self) -> str:
        label = self._assignment.label
        meeting = (
            f"{label.operation} of {label.subject} waiting for all of {self._assignment.nodes} to finish"
        )
        moving = _core.in_flight()
        return str(next((each for each in self._pending if each in moving), meeting))
