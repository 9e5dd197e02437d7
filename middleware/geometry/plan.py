"""Plans: which sections of which local arrays go to which rank."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import prod
from operator import attrgetter
from typing import NamedTuple, Self

from .row_lists import RowList

_LENGTH = attrgetter("length")


class Loop(NamedTuple):
    """`length` indices along `axis`, `step` apart. A step of 0 repeats one index."""

    axis: int
    step: int
    length: int


class Section(NamedTuple):
    """The cells that nested loops, slowest first, reach from `origin` in local array number `slot`.

    Two loops on one axis give runs with a period. A loop with step 0 may name any axis.
    If it is `listed`, turn k of the first loop is `listed.rows[k]` steps from the origin.
    """

    slot: int
    origin: tuple[int, ...]
    loops: tuple[Loop, ...]
    listed: RowList | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(_LENGTH, self.loops))

    @property
    def size(self) -> int:
        return prod(self.shape)


class Term(NamedTuple):
    """Turns each cell x into `factor * value + sign * x`.

    The value is an operand: a number, or else a profile, of which `cells` are read.
    """

    operand: int
    factor: int
    sign: int
    cells: Section


class Move(NamedTuple):
    """Cells of `source` go to cells of `target`, which has the same shape.

    One end is on rank `peer`, in that rank's local indices, and the other on the plan's own rank.
    The `terms` then change the target, in turn. When a plan is run with addition, only their signs count.
    """

    peer: int
    source: Section
    target: Section
    terms: tuple[Term, ...] = ()

    def transposed(self) -> "Move":
        return Move(self.peer, self.target, self.source, self.terms)

    def in_slot(self, slot: int) -> "Move":
        return Move(self.peer, self.source._replace(slot=slot), self.target._replace(slot=slot))


class Fill(NamedTuple):
    """Every cell of `target` is set to one of the operands that come with each start."""

    target: Section
    operand: int
    terms: tuple[Term, ...] = ()


class Drain(Fill):
    """A fill with zero of cells that at most one move reads, so one pass may do both."""


@dataclass(frozen=True)
class Plan:
    """One rank's part of an exchange. No move is empty.

    Two ranks list the moves between them in the same order: that, and the order of each move's
    loops, is the order of the cells in their one message. `copies` stay on this rank.
    """

    sends: tuple[Move, ...] = ()
    receives: tuple[Move, ...] = ()
    copies: tuple[Move, ...] = ()
    fills: tuple[Fill, ...] = ()

    def __add__(self, other: "Plan") -> "Plan":
        return Plan(
            self.sends + other.sends,
            self.receives + other.receives,
            self.copies + other.copies,
            self.fills + other.fills,
        )

    @property
    def listed_bytes(self) -> int:
        ends = (end for move in (*self.sends, *self.receives, *self.copies) for end in move[1:3])
        return sum(end.listed.nbytes for end in ends if end.listed)

    def transposed(self) -> Self:
        """The same moves, backwards. Run with addition, it is the adjoint; constants have none."""
        return type(self)(
            sends=tuple(move.transposed() for move in self.receives),
            receives=tuple(move.transposed() for move in self.sends),
            copies=tuple(move.transposed() for move in self.copies),
        )

    @classmethod
    def join(cls, plans: Iterable["Plan"]) -> Self:
        """One plan for several that each use slot 0 alone, and have no terms. The k-th gets slot k."""
        numbered = list(enumerate(plans))
        return cls(
            sends=tuple(move.in_slot(k) for k, plan in numbered for move in plan.sends),
            receives=tuple(move.in_slot(k) for k, plan in numbered for move in plan.receives),
            copies=tuple(move.in_slot(k) for k, plan in numbered for move in plan.copies),
            fills=tuple(
                Fill(fill.target._replace(slot=k), fill.operand)
                for k, plan in numbered
                for fill in plan.fills
            ),
        )
