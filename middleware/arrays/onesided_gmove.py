"""gmove's "in" and "out" modes, where owners outside the executing nodes make no call."""

import weakref
from collections import deque
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..binding import _core
from ..context.agreement import agree, digest
from ..context.context import Context
from ..context.window import Window
from ..context.window_pool import sync_windows
from ..geometry.assignment import plan_assignment
from ..geometry.grid import Grid, Ranks
from ..geometry.plan import Plan
from ..gpu.devices import assign, on_device, require_host, to_host
from ..requests.composite import OwnWait, PersistentComposite, Steps
from ..requests.request import Request
from ..transfer.work import view
from .assignment import Assignment, PlacedSide, shares_among
from .nodes import Nodes
from .share import Share
from .tasks import executing, require_members


def expose(array: Share) -> None:
    require_members("expose", array.nodes)
    nodes, subject = executing(array.nodes), array.subject
    window = array.window
    known = window is not None and window.ranks == nodes._grid.ranks
    refusal = None
    try:
        require_host("expose", array.padded)
    except TypeError as error:
        refusal = error
    if agree(nodes._private_comm(), "expose", {"array": subject}, refusal, vote=not known):
        array.window = Window(nodes._context, nodes._grid.ranks, f"exposed {subject}").expose(array.padded)


def one_sided_parties(mode: str, target: object, source: object) -> Nodes:
    """The executing nodes, on the communicator of the side that may lie outside them."""
    if mode not in ("in", "out"):
        raise ValueError(f"mode={mode!r}: pass 'in', 'out' or None")
    arrays = shares_among(target, source)
    nodes = executing(arrays[-1 if mode == "in" else 0].nodes) if arrays else Nodes()
    require_members("gmove", nodes)
    return nodes


def _window_for(mode: str, assignment: Assignment) -> Window | None:
    """The window of the side that may lie outside the executing nodes, if it does."""
    nodes, getting = assignment.nodes, mode == "in"
    near, far = (assignment.target, assignment.source) if getting else (assignment.source, assignment.target)
    if not nodes._grid.covers(_owners(near)):
        raise ValueError(
            f"gmove with mode={mode!r} needs the owners of its {'target' if getting else 'source'}, {near}, "
            f"but only {nodes} are executing; use a task that has them all, or the other mode"
        )
    window = None
    if far.share and not nodes._grid.covers(_owners(far)):
        window = far.share.window
        if window is None or not Grid((len(window.ranks),), window.ranks).covers(nodes._grid):
            raise ValueError(
                f"gmove with mode={mode!r} reaches {far} outside {nodes}, where it is not exposed to them; "
                "call its expose() before the task, on its own nodes and on these"
            )
    return window


def _owners(placed: PlacedSide) -> Grid:
    return placed.side.layout.owners(placed.side.selection.indices)


def _queues(context: Context) -> weakref.WeakValueDictionary[int, deque[object]]:
    """A service of the context: for each barrier's tag, the moves in flight, in the order of their starts."""
    return weakref.WeakValueDictionary()


def _plan_among(ranks: Ranks, *arguments: Any) -> Plan:
    plan = plan_assignment(*arguments)
    sends, receives = (
        tuple(move for move in moves if move.peer in ranks) for moves in (plan.sends, plan.receives)
    )
    return replace(plan, sends=sends, receives=receives)


class OneSidedMove(PersistentComposite):
    """An exchange moves what stays among the executing nodes, and a window the rest. A barrier ends it."""

    def __init__(self, assignment: Assignment, plan: Plan, mode: str) -> None:
        nodes, ranks = assignment.nodes, assignment.nodes._grid.ranks
        self._assignment, self._window = assignment, _window_for(mode, assignment)
        self._gets = [move for move in plan.receives if move.peer not in ranks]
        self._puts = [move for move in plan.sends if move.peer not in ranks]
        self._exchange = assignment.work((_plan_among, ranks, *assignment.planner[1:])).persistent()
        self._pending: list[Request] = []
        meeting = f"{assignment.label} waiting for all of {nodes} to finish"
        super().__init__(
            partial(OneSidedMove._round, weakref.proxy(self)), meeting, self._exchange.free, driven=True
        )

    def _round(self) -> Steps[None]:
        nodes, window, exchange = self._assignment.nodes, self._window, self._exchange
        source, target = [self._assignment.source.memory], [self._assignment.target.memory]
        sync_windows()
        self._is_left_behind = False  # the program waits for something else
        self._pending, uploads, puts = [exchange], [], []
        # Every source cell here is read before any target cell is written, as overlapping sides need.
        if window is not None:
            puts = [
                window.put(move.peer, move.target, to_host(view(source, move.source))) for move in self._puts
            ]
            for move in self._gets:
                if on_device(cells := view(target, move.target)):
                    uploads.append((cells, cells := np.empty(cells.shape, cells.dtype)))
                self._pending.append(window.get(move.peer, move.source, cells))
        exchange.Start()
        tag, ticket = digest((nodes._grid.ranks, self._assignment.label.stream)), object()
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
            yield from nodes._context.channel.barrier(nodes._grid.ranks, tag)
        finally:
            queue.remove(ticket)
        yield OwnWait()
        self._write()
        for upload in () if exchange._is_discarded else uploads:
            assign(*upload)

    def _write(self) -> None:
        while self._pending:
            if (request := self._pending.pop(0)) is self._exchange or not self._exchange._is_discarded:
                request.Wait()

    def _check_stall(self, seconds: float) -> None:
        self._is_left_behind = seconds > 0 and self._exchange._is_held

    def _parts(self) -> list[Request]:
        return [self, self._exchange]

    def _describe(self) -> str:
        moving = _core.in_flight()
        return str(next((each for each in self._pending if each in moving), self._subject))
