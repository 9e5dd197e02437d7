"""From the arguments of a collective with active data to the cells that it reads, writes, and how."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI

from ..geometry.arguments import integer
from .active import require_differentiable
from .buffers import PairedBuffer, parse, parse_vector, per_rank
from .folds import Operator
from .patterns import OPERATORS, LinearCollective, Packed, Patterns, operator_name
from .spreads import Spreads

_OTHER_OPERATORS = "LAND", "LOR", "LXOR", "BAND", "BOR", "BXOR"


class CollectiveTransfer(NamedTuple):
    """With MPI.SUM, `pattern` takes `source` to `target`. In place, the source is some of the target."""

    source: PairedBuffer
    target: PairedBuffer
    pattern: Any
    """A `LinearCollective`, or for a nonblocking call a `Spread`."""
    agreed: dict[str, Hashable]
    """What must be the same on every rank."""
    counts: tuple[Sequence[int], Sequence[int]] | None = None
    """What this rank sends to each and expects from each, where `agreed` does not settle that."""
    op: Any = MPI.SUM
    first: int = 0
    """The first cell of a reduction that this rank gets."""
    lag: int | None = None
    """Of a scan: 1 if a rank's own cells are left out of its result, and else 0."""

    def linearized(self, patterns: Patterns) -> tuple[Packed, LinearCollective]:
        """The target's values, and their derivative by the source's. Collective."""
        cells = self.source.read(self.source.value)
        if self.op == MPI.SUM:
            return self.pattern.forward(cells), self.pattern
        if self.lag is not None:
            return patterns.scan(self.op, self.lag, cells)
        result, partials = patterns.partials(self.op, cells)
        return result[self.first :], self.pattern.weighted(partials)


class Planner:
    """Each method checks this rank's arguments of one collective, and is local.

    With no `owner`, this rank has nothing active, so its data and its operator need no derivative.
    """

    def __init__(self, owner: object, patterns: Patterns | Spreads) -> None:
        self._owner, self._patterns = owner, patterns
        self._rank, self._size = patterns.rank, patterns.size

    def barrier(self) -> CollectiveTransfer:
        nothing = PairedBuffer(np.zeros(0), None, ())
        return CollectiveTransfer(nothing, nothing, self._patterns.summing(0), {})

    def bcast(self, buf: Any, root: int, name: str = "buf") -> CollectiveTransfer:
        is_root = self._is_root(root)
        cells = parse(self._owner, name, buf, writable=not is_root)
        pattern = self._patterns.broadcasting(cells.size, root)
        # A root that is only read may be read-only, but its adjoint is summed with the others'.
        target = cells.adjoint_only() if is_root else cells
        return CollectiveTransfer(
            cells if is_root else cells.nothing(), target, pattern, _rooted(cells.size, root)
        )

    def reduce(
        self, sendbuf: Any, recvbuf: Any, op: Any, root: int | None = None, name: str = "recvbuf"
    ) -> CollectiveTransfer:
        if root is None or self._is_root(root):
            target = parse(self._owner, name, recvbuf, writable=True)
            source = self._other("sendbuf", sendbuf, target)
        else:
            source = parse(self._owner, "sendbuf", sendbuf, writable=False)
            target = source.nothing()
        count, patterns = source.size, self._patterns
        pattern = patterns.summing(count) if root is None else patterns.broadcasting(count, root).transposed()
        agreed = _rooted(count, root) | self._operator(op, source)
        return CollectiveTransfer(source, target, pattern, agreed, op=op)

    def scan(self, sendbuf: Any, recvbuf: Any, op: Any, lag: int) -> CollectiveTransfer:
        if self._rank < lag and sendbuf is not MPI.IN_PLACE:
            source = target = parse(self._owner, "sendbuf", sendbuf, writable=False)
        else:
            target = parse(self._owner, "recvbuf", recvbuf, writable=True)
            source = self._other("sendbuf", sendbuf, target)
        pattern = self._patterns.scanning(source.size, lag)
        agreed = {"count": source.size} | self._operator(op, source)
        return CollectiveTransfer(
            source, target.nothing() if self._rank < lag else target, pattern, agreed, op=op, lag=lag
        )

    def reduce_scatter_block(self, sendbuf: Any, recvbuf: Any, op: Any) -> CollectiveTransfer:
        name, whole = ("recvbuf", recvbuf) if sendbuf is MPI.IN_PLACE else ("sendbuf", sendbuf)
        source = self._blocks(name, whole, vector=False)
        return self._reduce_scatter(source, source.counts, sendbuf, recvbuf, op)

    def reduce_scatter(self, sendbuf: Any, recvbuf: Any, recvcounts: Any, op: Any) -> CollectiveTransfer:
        name, whole = ("recvbuf", recvbuf) if sendbuf is MPI.IN_PLACE else ("sendbuf", sendbuf)
        source = parse(self._owner, name, whole, writable=name == "recvbuf")
        even = [source.size // self._size] * self._size
        counts = even if recvcounts is None else per_rank("recvcounts", recvcounts, self._size)
        if sum(counts) != source.size:
            raise ValueError(
                f"recvcounts={recvcounts!r}: pass counts that sum to the {source.size} of {name}"
            )
        return self._reduce_scatter(source, counts, sendbuf, recvbuf, op)

    def _reduce_scatter(
        self, source: PairedBuffer, counts: list[int], sendbuf: Any, recvbuf: Any, op: Any
    ) -> CollectiveTransfer:
        target = source.part(0, counts[self._rank])
        if sendbuf is not MPI.IN_PLACE:
            target = self._like("recvbuf", recvbuf, target)
        pattern = self._patterns.allgathering(counts).transposed()
        agreed = {"counts": tuple(counts)} | self._operator(op, source)
        return CollectiveTransfer(source, target, pattern, agreed, op=op, first=sum(counts[: self._rank]))

    def gather(self, sendbuf: Any, recvbuf: Any, root: int, vector: bool) -> CollectiveTransfer:
        return self._rooted_pieces(("sendbuf", sendbuf), ("recvbuf", recvbuf), root, vector)

    def scatter(self, sendbuf: Any, recvbuf: Any, root: int, vector: bool) -> CollectiveTransfer:
        piece, whole, pattern, agreed, counts, *_ = self._rooted_pieces(
            ("recvbuf", recvbuf), ("sendbuf", sendbuf), root, vector
        )
        if recvbuf is MPI.IN_PLACE:
            piece = piece.adjoint_only()
        return CollectiveTransfer(
            whole, piece, pattern.transposed(), agreed, counts and (counts[1], counts[0])
        )

    def allgather(self, sendbuf: Any, recvbuf: Any, vector: bool) -> CollectiveTransfer:
        target = self._blocks("recvbuf", recvbuf, vector)
        source = self._other("sendbuf", sendbuf, target.piece(self._rank))
        counts = tuple(target.counts)
        return CollectiveTransfer(source, target, self._patterns.allgathering(counts), {"counts": counts})

    def alltoall(self, sendbuf: Any, recvbuf: Any, vector: bool) -> CollectiveTransfer:
        target = self._blocks("recvbuf", recvbuf, vector)
        source = target if sendbuf is MPI.IN_PLACE else self._blocks("sendbuf", sendbuf, vector)
        _require_same_dtype(source, target)
        counts = source.counts, target.counts
        pattern = self._patterns.exchanging(*counts)
        if vector:
            return CollectiveTransfer(source, target, pattern, {}, counts)
        _require_same_size(source, target)
        return CollectiveTransfer(source, target, pattern, {"count": source.size})

    def _rooted_pieces(
        self, piece: tuple[str, Any], whole: tuple[str, Any], root: int, vector: bool
    ) -> CollectiveTransfer:
        """As a gather of `piece` into `whole`."""
        if self._is_root(root):
            pieces = self._blocks(*whole, vector)
            mine = self._other(*piece, pieces.piece(root))
        else:
            mine = parse(self._owner, *piece, writable=piece[0] == "recvbuf")
            pieces = mine.nothing()
        pattern = self._patterns.gathering(pieces.counts, mine.size, root)
        if not vector:
            return CollectiveTransfer(mine, pieces, pattern, _rooted(mine.size, root))
        sent = [mine.size * (rank == root) for rank in range(self._size)]
        return CollectiveTransfer(
            mine, pieces, pattern, {"root": int(root)}, (sent, pieces.counts or [0] * self._size)
        )

    def _blocks(self, name: str, spec: Any, vector: bool) -> PairedBuffer:
        parser: Callable[..., PairedBuffer] = parse_vector if vector else parse
        return parser(self._owner, name, spec, name == "recvbuf", self._size)

    def _other(self, name: str, spec: Any, like: PairedBuffer) -> PairedBuffer:
        return like if spec is MPI.IN_PLACE else self._like(name, spec, like)

    def _like(self, name: str, spec: Any, like: PairedBuffer) -> PairedBuffer:
        cells = parse(self._owner, name, spec, writable=name == "recvbuf")
        _require_same_dtype(cells, like)
        _require_same_size(cells, like)
        return cells

    def _operator(self, op: object, cells: PairedBuffer) -> dict[str, Hashable]:
        dtype = cells.value.dtype
        if isinstance(op, Operator):
            require_differentiable("the data of an mw.Operator", dtype)
            return {"op": "an mw.Operator"}
        if self._owner is None and isinstance(op, MPI.Op) and op and op not in OPERATORS.values():
            return {"op": next((name for name in _OTHER_OPERATORS if op == getattr(MPI, name)), "another")}
        try:
            return {"op": operator_name(op, dtype)}
        except ValueError as error:
            raise ValueError(f"{error}, or an mw.Operator") from None

    def _is_root(self, root: int) -> bool:
        if not 0 <= integer("root", root) < self._size:
            raise ValueError(f"root={root}: pass a rank from 0 to {self._size - 1}")
        return root == self._rank


PLANS: dict[str, Callable[..., CollectiveTransfer]] = {
    "Bcast": Planner.bcast,
    "Reduce": Planner.reduce,
    "Allreduce": Planner.reduce,
    "Scan": partial(Planner.scan, lag=0),
    "Exscan": partial(Planner.scan, lag=1),
    "Reduce_scatter": Planner.reduce_scatter,
    "Reduce_scatter_block": Planner.reduce_scatter_block,
    **{
        f"{plan.__name__.capitalize()}{'v' * vector}": partial(plan, vector=vector)
        for plan in (Planner.gather, Planner.scatter, Planner.allgather, Planner.alltoall)
        for vector in (False, True)
    },
}
"""By the name of the blocking call. Each takes a planner and that call's arguments."""


def _rooted(count: int, root: int | None) -> dict[str, Hashable]:
    return {"count": count, "root": root and int(root)}


def _require_same_dtype(one: PairedBuffer, other: PairedBuffer) -> None:
    if one.value.dtype != other.value.dtype:
        raise TypeError(f"the buffers hold {one.value.dtype} and {other.value.dtype}; give both one dtype")


def _require_same_size(one: PairedBuffer, other: PairedBuffer) -> None:
    if one.size != other.size:
        raise ValueError(f"one buffer has {one.size} cells where the other has {other.size}; make them agree")
