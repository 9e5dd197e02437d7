"""What MIDDLEWARE_CHECK=1 adds to an async operation. Neither check waits at the start."""

from collections.abc import Mapping

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from ..geometry.plan import Loop, Move, Plan, Section
from ..kernels.devices import to_host
from ..kernels.programs import Cells, Step, build_program
from ..runtime.agreement import difference
from ..runtime.request import Prequest, Request
from ..transfer.exchange import Arrays, Label, bind
from .nodes import Nodes

_TEXT = np.dtype("S500")
_MOST_ARGUMENTS = 8


class Watched(Request):
    """Starts a persistent request, and calls `_verify` once that has been waited for."""

    def __init__(self, request: Prequest) -> None:
        self._request = request
        self._open(persistent=False, driven=False)
        self._start()

    def _begin(self) -> None:
        self._request.Start()

    def _poll(self) -> bool:
        return self._request._advance()

    def _finish(self) -> None:
        self._request.Wait()
        self._verify()

    def _verify(self) -> None:
        raise NotImplementedError

    def _describe(self) -> str:
        return str(self._request)


class ArgumentCheck(Watched):
    """Every node tells every other its arguments.

    An MPI collective will not do: ranks may start operations on different arrays in different orders.
    """

    def __init__(self, nodes: Nodes, label: Label, arguments: Mapping[str, object]) -> None:
        shown = {"operation": label.operation} | {name: repr(value) for name, value in arguments.items()}
        self._names = list(shown)
        ranks, me = nodes._grid.ranks if nodes.is_member else (), nodes.rank or 0
        self._texts = np.zeros((len(ranks), _MOST_ARGUMENTS + 1), _TEXT)
        self._texts[:, : len(shown) + 1] = [
            text.encode() for text in (str(MPI.COMM_WORLD.rank), *shown.values())
        ]
        rows = [Section(0, (k, 0), (Loop(1, 1, _MOST_ARGUMENTS + 1),)) for k in range(len(ranks))]
        others = [(k, rank) for k, rank in enumerate(ranks) if k != me]
        plan = Plan(
            sends=tuple(Move(rank, rows[me], rows[me]) for _, rank in others),
            receives=tuple(Move(rank, rows[k], rows[k]) for k, rank in others),
        )
        own = Label("check", f"{label.operation} of {label.subject}", ("check", label.stream), None)
        super().__init__(bind(plan, nodes._context, [self._texts], [self._texts], own, disjoint=True))

    def _verify(self) -> None:
        rows = np.strings.decode(self._texts, errors="replace").tolist()
        if any(row[1:] != rows[0][1:] for row in rows):
            calls = [(int(row[0]), dict(zip(self._names, row[1:], strict=False))) for row in rows]
            raise difference(rows[0][1], calls)


class SourceWatch(Watched):
    """Raises at the wait if a cell that `plan` reads has changed since the start."""

    def __init__(self, request: Prequest, plan: Plan, sources: Arrays) -> None:
        self._sources, self._sections = sources, [move.source for move in (*plan.sends, *plan.copies)]
        self._before = self._snapshot()
        super().__init__(request)

    def _snapshot(self) -> NDArray[np.uint8]:
        arrays = [to_host(source) for source in self._sources]
        read = [Cells(arrays[section.slot], section) for section in self._sections]
        packed = np.empty(sum(cells.nbytes for cells in read), np.uint8)
        build_program([Step(None, cells) for cells in read])(packed)
        return packed

    def _verify(self) -> None:
        if not np.array_equal(self._before, self._snapshot()):
            raise RuntimeError(
                f"{self}: rank {MPI.COMM_WORLD.rank} wrote to a source cell before the wait; "
                "until then, write only to cells that fill no shadow, or to another array"
            )
