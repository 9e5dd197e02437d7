"""From the arguments of a collective with active data to the cells that it reads, writes, and how."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI

from ..geometry.arguments import integer
from .buffers import Buffer, parse, parse_vector
from .patterns import Pattern, Patterns, operator_name


class Transfer(NamedTuple):
    """`pattern` takes `source` to `target`. In place, the source is some of the target."""

    source: Buffer
    target: Buffer
    pattern: Pattern
    agreed: dict[str, object]
    """What must be the same on every rank."""
    counts: tuple[Sequence[int], Sequence[int]] | None = None
    """What this rank sends to each and expects from each, where `agreed` does not settle that."""
    op: MPI.Op = MPI.SUM


class Planner:
    """Each method checks this rank's arguments of one collective, and is local."""

    def __init__(self, owner: object, patterns: Patterns) -> None:
        self._owner, self._patterns = owner, patterns
        self._rank, self._size = patterns.comm.rank, patterns.comm.size

    def bcast(self, buf: Any, root: int) -> Transfer:
        is_root = self._is_root(root)
        cells = parse(self._owner, "buf", buf, writable=not is_root)
        pattern = self._patterns.broadcasting(cells.size, root)
        # A root that is only read may be read-only, but its adjoint is summed with the others'.
        target = cells._replace(value=np.empty_like(cells.value)) if is_root else cells
        return Transfer(cells if is_root else cells.nothing(), target, pattern, _rooted(cells.size, root))

    def reduce(self, sendbuf: Any, recvbuf: Any, op: MPI.Op, root: int | None) -> Transfer:
        if root is None or self._is_root(root):
            target = parse(self._owner, "recvbuf", recvbuf, writable=True)
            source = self._other("sendbuf", sendbuf, target)
        else:
            source = parse(self._owner, "sendbuf", sendbuf, writable=False)
            target = source.nothing()
        count, patterns = source.size, self._patterns
        pattern = patterns.summing() if root is None else patterns.broadcasting(count, root).transposed()
        agreed = _rooted(count, root) | {"op": operator_name(op, source.value.dtype)}
        return Transfer(source, target, pattern, agreed, op=op)

    def gather(self, sendbuf: Any, recvbuf: Any, root: int, vector: bool) -> Transfer:
        return self._rooted_pieces(("sendbuf", sendbuf), ("recvbuf", recvbuf), root, vector)

    def scatter(self, sendbuf: Any, recvbuf: Any, root: int, vector: bool) -> Transfer:
        piece, whole, pattern, agreed, counts, _ = self._rooted_pieces(
            ("recvbuf", recvbuf), ("sendbuf", sendbuf), root, vector
        )
        if recvbuf is MPI.IN_PLACE:
            piece = piece._replace(value=np.empty_like(piece.value))
        return Transfer(whole, piece, pattern.transposed(), agreed, counts and (counts[1], counts[0]))

    def allgather(self, sendbuf: Any, recvbuf: Any, vector: bool) -> Transfer:
        target = self._blocks("recvbuf", recvbuf, vector)
        source = self._other("sendbuf", sendbuf, target.piece(self._rank))
        return Transfer(source, target, self._patterns.allgathering(target.counts), {"counts": target.counts})

    def alltoall(self, sendbuf: Any, recvbuf: Any, vector: bool) -> Transfer:
        target = self._blocks("recvbuf", recvbuf, vector)
        source = target if sendbuf is MPI.IN_PLACE else self._blocks("sendbuf", sendbuf, vector)
        _require_same_dtype(source, target)
        counts = source.counts, target.counts
        pattern = self._patterns.exchanging(*counts)
        if vector:
            return Transfer(source, target, pattern, {}, counts)
        _require_same_size(source, target)
        return Transfer(source, target, pattern, {"count": source.size})

    def _rooted_pieces(
        self, piece: tuple[str, Any], whole: tuple[str, Any], root: int, vector: bool
    ) -> Transfer:
        """As a gather of `piece` into `whole`."""
        if self._is_root(root):
            pieces = self._blocks(*whole, vector)
            mine = self._other(*piece, pieces.piece(root))
        else:
            mine = parse(self._owner, *piece, writable=piece[0] == "recvbuf")
            pieces = mine.nothing()
        pattern = self._patterns.gathering(pieces.counts, mine.size, root)
        if not vector:
            return Transfer(mine, pieces, pattern, _rooted(mine.size, root))
        sent = [mine.size * (rank == root) for rank in range(self._size)]
        return Transfer(mine, pieces, pattern, {"root": int(root)}, (sent, pieces.counts or [0] * self._size))

    def _blocks(self, name: str, spec: Any, vector: bool) -> Buffer:
        parser: Callable[..., Buffer] = parse_vector if vector else parse
        return parser(self._owner, name, spec, name == "recvbuf", self._size)

    def _other(self, name: str, spec: Any, like: Buffer) -> Buffer:
        if spec is MPI.IN_PLACE:
            return like
        cells = parse(self._owner, name, spec, writable=name == "recvbuf")
        _require_same_dtype(cells, like)
        _require_same_size(cells, like)
        return cells

    def _is_root(self, root: int) -> bool:
        if not 0 <= integer("root", root) < self._size:
            raise ValueError(f"root={root}: pass a rank from 0 to {self._size - 1}")
        return root == self._rank


def _rooted(count: int, root: int | None) -> dict[str, object]:
    return {"count": count, "root": root and int(root)}


def _require_same_dtype(one: Buffer, other: Buffer) -> None:
    if one.value.dtype != other.value.dtype:
        raise TypeError(f"the buffers hold {one.value.dtype} and {other.value.dtype}; give both one dtype")


def _require_same_size(one: Buffer, other: Buffer) -> None:
    if one.size != other.size:
        raise ValueError(f"one buffer has {one.size} cells where the other has {other.size}; make them agree")
