"""MPI's collectives as linear maps of packed cells, each beside its transpose."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple, TypeVar

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from ..binding import _core
from ..context.interrupts import Turns, turns_of
from ..context.journal import breaks_off, exchange, once
from ..context.tags import PRODUCT_TAG
from ..requests.native import NativeOperation
from .buffers import even_counts
from .folds import Fold, Operator, Table, accumulated, folded, is_same
from .votes import largest_vote

T = TypeVar("T")

Packed = NDArray[Any]
"""Contiguous cells along the first axis. A second axis holds what is bundled with each."""

OPERATORS = {"sum": MPI.SUM, "prod": MPI.PROD, "max": MPI.MAX, "min": MPI.MIN}


class LinearCollective(NamedTuple):
    forward: Callable[[Packed], Packed]
    backward: Callable[[Packed], Packed]

    def transposed(self) -> "LinearCollective":
        return LinearCollective(self.backward, self.forward)

    def weighted(self, partials: Packed) -> "LinearCollective":
        """This one, of the cells times `partials`."""
        return LinearCollective(
            lambda cells: self.forward(partials * cells), lambda cells: self.backward(cells) * partials.conj()
        )


class Patterns:
    """The collectives of one private communicator. A rank with nothing to give passes no cells.

    They are stages of a call that a `Journal` runs. `kept` is what keeps the communicator from being freed.
    """

    def __init__(self, comm: MPI.Intracomm, operation: str, kept: object = None) -> None:
        self.comm, self.operation, self._kept = comm, operation, kept
        self.rank, self.size, self.turns = comm.rank, comm.size, turns_of(comm)
        self._description = f"{operation} with derivatives waiting for the other ranks"

    def broadcasting(self, count: int, root: int) -> LinearCollective:
        return LinearCollective(partial(self._bcast, count, root), partial(self.reduce, MPI.SUM, root))

    def summing(self, count: int) -> LinearCollective:
        return LinearCollective(*[partial(self.reduce, MPI.SUM, None)] * 2)

    def gathering(self, counts: Sequence[int], mine: int, root: int) -> LinearCollective:
        return LinearCollective(
            partial(self._gather, counts, root), partial(self._scatter, counts, mine, root)
        )

    def allgathering(self, counts: Sequence[int]) -> LinearCollective:
        return LinearCollective(partial(self._allgather, counts), partial(self._reduce_scatter, counts))

    def exchanging(self, sent: Sequence[int], received: Sequence[int]) -> LinearCollective:
        return LinearCollective(
            partial(self._alltoall, sent, received), partial(self._alltoall, received, sent)
        )

    def scanning(self, count: int, lag: int) -> LinearCollective:
        """Each rank gets the sum up to the rank that is `lag` before it."""
        columns = _Columns(self, count, lag)
        sums = partial(accumulated, np.add)
        return columns.around(sums, lambda table: sums(table[::-1])[::-1])

    def scan(self, op: MPI.Op | Operator, lag: int, cells: Packed) -> tuple[Packed, LinearCollective]:
        """As `scanning`, for any other `op`: the result and its derivative."""
        columns = _Columns(self, len(cells), lag)
        results, fold = self._folded(op, columns.table_of(cells))
        return columns.cells_of(results), columns.around(fold.forward, fold.backward)

    def reduce(self, op: MPI.Op, root: int | None, cells: Packed) -> Packed:
        result = _like(cells, len(cells) * (root in (None, self.comm.rank)))
        if root is None:
            return self._await(lambda: self.comm.Iallreduce(cells, result, op), cells, result)
        return self._await(lambda: self.comm.Ireduce(cells, result, op, root), cells, result)

    def partials(self, op: MPI.Op | Operator, cells: Packed) -> tuple[Packed, Packed]:
        """The reduction over all ranks, and its derivative by this rank's cells."""
        if isinstance(op, Operator):
            return self._in_rank_order(op, cells)
        result = self.reduce(op, None, cells)
        if op == MPI.PROD:  # no division, which fails at zeros and loses what underflows
            return result, self._product_beyond(cells, 1) * self._product_beyond(cells, -1)
        return result, self._shared(is_same(cells, result).astype(cells.dtype))

    def _shared(self, wins: Packed) -> Packed:
        """Equally, among the ranks that tie."""
        shares: Packed = wins / np.maximum(self.reduce(MPI.SUM, None, wins), 1)
        return shares

    def _in_rank_order(self, op: MPI.Op | Operator, cells: Packed) -> tuple[Packed, Packed]:
        columns = _Columns(self, len(cells), 0)
        results, fold = self._folded(op, columns.table_of(cells))
        return self._allgather(columns.widths, results[-1]), columns.cells_of(fold.partials(self.size))

    def _folded(self, op: MPI.Op | Operator, table: Table) -> tuple[Table, Fold]:
        """Only some ranks have the cells at which the user's function fails."""
        if not isinstance(op, Operator):
            return folded(op, table)
        result = self.together(folded, op, table)
        once(largest_vote, self.turns, self.operation, {})
        return result

    def together(self, local_work: Callable[..., T], *args: Any) -> T:
        """If it raises, so does the agreement that the other ranks make next."""
        try:
            return local_work(*args)
        except Exception as error:
            if not breaks_off(error):
                once(largest_vote, self.turns, self.operation, {}, error)
            raise

    def sendrecv(self, cells: Packed, dest: int, into: Packed, source: int, tag: int) -> Packed:
        def start() -> tuple[list[NativeOperation], Packed]:
            requests = self.comm.Irecv(into, source, tag), self.comm.Isend(cells, dest, tag)
            return [NativeOperation(request, self._description) for request in requests], into

        operations, received = once(start)
        for operation in operations:
            operation.Wait()
        return received

    def _product_beyond(self, cells: Packed, side: int) -> Packed:
        """The product over the ranks on one side of this, in a logarithmic number of steps."""
        product, distance, ranks = np.ones_like(cells), 1, range(self.comm.size)
        while distance < self.comm.size:
            peers = self.comm.rank - side * distance, self.comm.rank + side * distance
            dest, source = (peer if peer in ranks else MPI.PROC_NULL for peer in peers)
            product = product * self.sendrecv(product * cells, dest, np.ones_like(cells), source, PRODUCT_TAG)
            distance *= 2
        return product

    def _bcast(self, count: int, root: int, cells: Packed) -> Packed:
        result = cells.copy() if self.comm.rank == root else _like(cells, count)
        return self._await(lambda: self.comm.Ibcast(result, root), cells, result)

    def _gather(self, counts: Sequence[int], root: int, cells: Packed) -> Packed:
        result = _like(cells, sum(counts))
        return self._await(lambda: self.comm.Igatherv(cells, _pieces(result, counts), root), cells, result)

    def _scatter(self, counts: Sequence[int], mine: int, root: int, cells: Packed) -> Packed:
        result = _like(cells, mine)
        return self._await(lambda: self.comm.Iscatterv(_pieces(cells, counts), result, root), cells, result)

    def _allgather(self, counts: Sequence[int], cells: Packed) -> Packed:
        result = _like(cells, sum(counts))
        return self._await(lambda: self.comm.Iallgatherv(cells, _pieces(result, counts)), cells, result)

    def _reduce_scatter(self, counts: Sequence[int], cells: Packed) -> Packed:
        result = _like(cells, counts[self.comm.rank])
        return self._await(
            lambda: self.comm.Ireduce_scatter(cells, result, _scaled(cells, counts)), cells, result
        )

    def _alltoall(self, sent: Sequence[int], received: Sequence[int], cells: Packed) -> Packed:
        result = _like(cells, sum(received))
        return self._await(
            lambda: self.comm.Ialltoallv(_pieces(cells, sent), _pieces(result, received)), cells, result
        )

    def _await(self, start: Callable[[], MPI.Request], cells: Packed, result: Packed) -> Packed:
        return collective(self.turns, start, self._description, result, cells)


class _Columns:
    """Deals the cells out, so that each rank has some of them from all ranks, as a table that it can fold.

    The last `lag` ranks give no row, and the first `lag` ranks get none.
    """

    def __init__(self, patterns: Patterns, count: int, lag: int) -> None:
        self.widths, rank, size = even_counts(count, patterns.size), patterns.rank, patterns.size
        self._count, self._shape = count, (size - lag, self.widths[rank])
        self._giving, self._getting = (
            patterns.exchanging(
                self.widths if rank in ranks else [0] * size,
                [self.widths[rank] * (other in ranks) for other in range(size)],
            )
            for ranks in (range(size - lag), range(lag, size))
        )

    def table_of(self, cells: Packed) -> Table:
        return self._giving.forward(cells).reshape(*self._shape, *cells.shape[1:])

    def cells_of(self, table: Table) -> Packed:
        return self._getting.backward(_in_a_row(table))

    def around(
        self, forward: Callable[[Table], Table], backward: Callable[[Table], Table]
    ) -> LinearCollective:
        def reverse(adjoint: Packed) -> Packed:
            table = backward(self._getting.forward(adjoint).reshape(self._shape))
            cells = self._giving.backward(_in_a_row(table))
            return cells if len(cells) else np.zeros(self._count, cells.dtype)

        return LinearCollective(lambda cells: self.cells_of(forward(self.table_of(cells))), reverse)


def collective(
    turns: Turns, start: Callable[[], MPI.Request], description: str, result: T, given: object = None
) -> T:
    """`journal.exchange`, for a collective call on the private communicator of some `turns`."""
    if not turns.has_no_duplicate_under_way():
        _core.wait_until(turns.has_no_duplicate_under_way, description)
    return exchange(start, description, result, given)


def operator_name(op: object, dtype: np.dtype[Any]) -> str:
    name = next((name for name, known in OPERATORS.items() if isinstance(op, MPI.Op) and op == known), None)
    if name is None:
        raise ValueError(f"op={op!r} has no derivative here; pass MPI.SUM, MPI.PROD, MPI.MAX or MPI.MIN")
    if dtype.kind == "c" and name in ("max", "min"):
        raise TypeError(f"op=MPI.{name.upper()} needs an order, which {dtype} lacks; pass real data")
    return name


def _in_a_row(table: Table) -> Packed:
    return np.ascontiguousarray(table).reshape(table.shape[0] * table.shape[1], *table.shape[2:])


def _like(cells: Packed, count: int) -> Packed:
    return np.empty((count, *cells.shape[1:]), cells.dtype)


def _scaled(cells: Packed, counts: Sequence[int]) -> list[int]:
    return [count * prod(cells.shape[1:]) for count in counts]


def _pieces(cells: Packed, counts: Sequence[int]) -> Any:
    return [cells, _scaled(cells, counts)] if counts else None
