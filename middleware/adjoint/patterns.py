"""MPI's collectives as linear maps of packed cells, each beside its transpose."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from ..binding import _core
from ..context.interrupts import turns_of
from ..context.journal import exchange, once
from ..context.tags import PRODUCT_TAG
from ..requests.native import NativeOperation

Packed = NDArray[Any]
"""Contiguous cells along the first axis. A second axis holds what is bundled with each."""

OPERATORS = {"sum": MPI.SUM, "prod": MPI.PROD, "max": MPI.MAX, "min": MPI.MIN}


class Pattern(NamedTuple):
    forward: Callable[[Packed], Packed]
    backward: Callable[[Packed], Packed]

    def transposed(self) -> "Pattern":
        return Pattern(self.backward, self.forward)


class Patterns:
    """The collectives of one private communicator. A rank with nothing to give passes no cells.

    They are stages of a call that a `Journal` runs.
    """

    def __init__(self, comm: MPI.Intracomm, operation: str) -> None:
        self.comm = comm
        self._description = f"{operation} with derivatives waiting for the other ranks"

    def broadcasting(self, count: int, root: int) -> Pattern:
        return Pattern(partial(self._bcast, count, root), partial(self.reduce, MPI.SUM, root))

    def summing(self) -> Pattern:
        return Pattern(*[partial(self.reduce, MPI.SUM, None)] * 2)

    def gathering(self, counts: Sequence[int], mine: int, root: int) -> Pattern:
        return Pattern(partial(self._gather, counts, root), partial(self._scatter, counts, mine, root))

    def allgathering(self, counts: Sequence[int]) -> Pattern:
        return Pattern(partial(self._allgather, counts), partial(self._reduce_scatter, counts))

    def exchanging(self, sent: Sequence[int], received: Sequence[int]) -> Pattern:
        return Pattern(partial(self._alltoall, sent, received), partial(self._alltoall, received, sent))

    def reduce(self, op: MPI.Op, root: int | None, cells: Packed) -> Packed:
        result = _like(cells, len(cells) * (root in (None, self.comm.rank)))
        if root is None:
            return self._await(lambda: self.comm.Iallreduce(cells, result, op), cells, result)
        return self._await(lambda: self.comm.Ireduce(cells, result, op, root), cells, result)

    def partials(self, op: MPI.Op, cells: Packed) -> tuple[Packed, Packed]:
        """The reduction over all ranks, and its derivative by this rank's cells."""
        result = self.reduce(op, None, cells)
        if op == MPI.PROD:  # no division, which fails at zeros and loses what underflows
            return result, self._product_beyond(cells, 1) * self._product_beyond(cells, -1)
        wins = ((cells == result) | (np.isnan(cells) & np.isnan(result))).astype(cells.dtype)
        return result, wins / np.maximum(self.reduce(MPI.SUM, None, wins), 1)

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
        _core.wait_until(turns_of(self.comm).has_no_duplicate_under_way, self._description)
        return exchange(start, self._description, result, cells)


def operator_name(op: object, dtype: np.dtype[Any]) -> str:
    name = next((name for name, known in OPERATORS.items() if isinstance(op, MPI.Op) and op == known), None)
    if name is None:
        raise ValueError(f"op={op!r} has no derivative here; pass MPI.SUM, MPI.PROD, MPI.MAX or MPI.MIN")
    if dtype.kind == "c" and name in ("max", "min"):
        raise TypeError(f"op=MPI.{name.upper()} needs an order, which {dtype} lacks; pass real data")
    return name


def _like(cells: Packed, count: int) -> Packed:
    return np.empty((count, *cells.shape[1:]), cells.dtype)


def _scaled(cells: Packed, counts: Sequence[int]) -> list[int]:
    return [count * prod(cells.shape[1:]) for count in counts]


def _pieces(cells: Packed, counts: Sequence[int]) -> Any:
    return [cells, _scaled(cells, counts)] if counts else None
