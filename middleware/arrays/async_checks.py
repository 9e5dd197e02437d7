"""What MIDDLEWARE_CHECK=1 adds to an exchange, whether it is blocking, async or persistent."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from ..binding import _core
from ..binding.programs import Cells, Step, build_program
from ..context.comparisons import Call, Comparison
from ..context.signals import Signals
from ..geometry.plan import Plan
from ..gpu.devices import to_host
from ..requests.request import Prequest, Request
from ..transfer.exchange import Arrays
from ..transfer.holding import Label, Work, end_quietly, hold, run
from .nodes import Nodes


class ArgumentCheck:
    """Compares a call among `nodes` with the next one that each of the others makes on the same arrays."""

    def __init__(self, nodes: Nodes, label: Label, arguments: Mapping[str, object]) -> None:
        self.nodes, self.arguments = nodes, arguments
        self._comparer = nodes._context.service(Signals).comparer
        ranks = nodes._grid.ranks if nodes.is_member else ()
        name = f"{label.operation} of {label.subject}"
        self._call = Call(ranks, label.stream, label.operation, name, dict(arguments))

    def start(self) -> Comparison:
        return Comparison(self._comparer, self._call)


@contextmanager
def sharing_errors(nodes: Nodes, operation: str, stream: Hashable, blocking: bool) -> Iterator[None]:
    """If this rank's arguments are bad, make the other nodes raise too, in the call that it cannot make."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if nodes.is_member:
            call = Call(nodes._grid.ranks, stream, operation, operation, {}, error)
            comparison = Comparison(nodes._context.service(Signals).comparer, call)
            (comparison.Wait if blocking else comparison.Free)()
        raise


class SourceWatch:
    """Notices if a cell that `plan` reads changes."""

    def __init__(self, plan: Plan, sources: Arrays) -> None:
        self._sources, self._sections = sources, [move.source for move in (*plan.sends, *plan.copies)]

    def snapshot(self) -> NDArray[np.uint8]:
        arrays = [to_host(source) for source in self._sources]
        read = [Cells(arrays[section.slot], section) for section in self._sections]
        packed = np.empty(sum(cells.nbytes for cells in read), np.uint8)
        build_program([Step(None, cells) for cells in read])(packed)
        return packed


class Checked(Prequest):
    """`request`, with checks that begin at each start and raise at the wait.

    A persistent one owns `request`; any other is started here, and leaves `request` for further use.
    """

    def __init__(
        self,
        request: Prequest,
        checks: Sequence[Callable[[], Request]],
        watches: Sequence[SourceWatch] = (),
        persistent: bool = True,
    ) -> None:
        self._exchange, self._checks, self._watches = request, checks, watches
        self._comparisons: list[Request] = []
        self._owns = persistent
        self._open(persistent=persistent, driven=False)
        if not persistent:
            self._start()

    def _begin(self) -> None:
        self._before = [watch.snapshot() for watch in self._watches]
        self._exchange.Start()
        self._comparisons = [check() for check in self._checks]

    def _poll(self) -> bool:
        if not all(comparison._settle() for comparison in self._comparisons):
            return False
        return any(comparison._error for comparison in self._comparisons) or self._exchange._advance()

    def _finish(self) -> None:
        try:
            for comparison in self._comparisons:
                comparison.Wait()
        except Exception:
            self._exchange._listen(end_quietly)  # it fails too, or never ends
            raise
        self._exchange.Wait()
        for watch, before in zip(self._watches, self._before, strict=True):
            if not np.array_equal(before, watch.snapshot()):
                raise RuntimeError(
                    f"{self}: rank {MPI.COMM_WORLD.rank} wrote to a source cell before the wait; "
                    "until then, write only to cells that fill no shadow, or to another array"
                )

    def _release(self) -> None:
        self._watches, self._before = (), []
        if self._owns:
            self._exchange.free()

    def _parts(self) -> Iterable[Request]:
        return [self, *(part for each in (*self._comparisons, self._exchange) for part in each._parts())]

    def _describe(self) -> str:
        moving = _core.in_flight()
        return str(next((each for each in self._comparisons if each in moving), self._exchange))


def run_after(check: Request, request: Prequest, work: Work) -> None:
    """A blocking call that sends nothing unless its `check`, which is under way, passes.

    An interrupt cannot wait for that: the values to send are the program's again as soon as it is raised.
    """
    try:
        check.Wait()
    except BaseException as error:
        if check._is_active and not isinstance(error, MPI.Exception):
            hold(Checked(request, [lambda: check], persistent=False), work, error)
        raise
    run(request, work)
