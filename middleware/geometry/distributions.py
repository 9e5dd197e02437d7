"""How the indices of one template axis are dealt to the coordinates of one node axis."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import accumulate
from math import gcd

from .arguments import integer


@dataclass(frozen=True)
class Block:
    """Each node of an axis owns the next `size` indices; the last ones may own fewer or none. Local.

    Parameters
    ----------
    size : int
        The length of a block: at least 1, and enough for the blocks to cover the axis.

    Examples
    --------
    >>> mw.Template(10, [mw.Block(10)]).owner(9)
    0
    """

    size: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", integer("the size of a Block", self.size, 1))

    def __repr__(self) -> str:
        return f"Block({self.size})"


@dataclass(frozen=True)
class Cyclic:
    """Runs of `size` indices are dealt to the nodes of an axis in turn. Local.

    Parameters
    ----------
    size : int
        The length of a run: at least 1.

    Examples
    --------
    >>> template = mw.Template(10, [mw.Cyclic(2)])
    >>> template.owner(5) == 2 % template.nodes.size
    True
    """

    size: int = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", integer("the size of a Cyclic", self.size, 1))

    def __repr__(self) -> str:
        return f"Cyclic({self.size})"


@dataclass(frozen=True, init=False)
class GBlock:
    """Node k of an axis owns the next `sizes[k]` indices, which may be none. Local.

    Parameters
    ----------
    sizes : iterable of int
        A size for each node along the axis. They must sum to its extent.

    Examples
    --------
    >>> nodes = mw.Nodes()
    >>> sizes = range(1, nodes.size + 1)
    >>> mw.Template(sum(sizes), [mw.GBlock(sizes)]).local_shape == (nodes.rank + 1,)
    True
    """

    sizes: tuple[int, ...]

    def __init__(self, sizes: Iterable[int]) -> None:
        if not isinstance(sizes, Iterable):
            raise TypeError(f"GBlock takes a size for each node along the axis, not {sizes!r}")
        object.__setattr__(self, "sizes", tuple(integer("each size of a GBlock", size, 0) for size in sizes))

    def __repr__(self) -> str:
        return f"GBlock({self.sizes})"


Distribution = str | Block | Cyclic | GBlock


@dataclass(frozen=True)
class Split(ABC):
    """A distribution applied to `size` indices and `parts` node coordinates."""

    size: int
    parts: int

    @property
    @abstractmethod
    def distribution(self) -> Distribution: ...

    @abstractmethod
    def owner(self, index: int) -> int: ...

    @abstractmethod
    def below(self, part: int, index: int) -> int:
        """How many of the indices below `index` the part owns."""

    @abstractmethod
    def nth(self, part: int, n: int) -> int:
        """The part's n-th index."""

    @abstractmethod
    def owners(self, indices: range) -> list[int]:
        """The parts that own any of some ascending indices, ascending."""


class Blocks(Split):
    """Each part owns one run, and the runs follow each other."""

    @abstractmethod
    def start(self, part: int) -> int:
        """Where the part's run begins; `size` for the part after the last."""

    def below(self, part: int, index: int) -> int:
        return max(min(index, self.start(part + 1)) - self.start(part), 0)

    def nth(self, part: int, n: int) -> int:
        return self.start(part) + n

    def owners(self, indices: range) -> list[int]:
        found = []
        while indices:
            found.append(self.owner(indices[0]))
            indices = indices[len(range(indices[0], self.start(found[-1] + 1), indices.step)) :]
        return found


@dataclass(frozen=True)
class BalancedBlocks(Blocks):
    @property
    def distribution(self) -> Distribution:
        return "balanced"

    def start(self, part: int) -> int:
        short, longer = divmod(self.size, self.parts)
        return part * short + min(part, longer)

    def owner(self, index: int) -> int:
        short, longer = divmod(self.size, self.parts)
        return index // (short + 1) if index < longer * (short + 1) else (index - longer) // short


@dataclass(frozen=True)
class EqualBlocks(Blocks):
    length: int

    @property
    def distribution(self) -> Distribution:
        return Block(self.length)

    def start(self, part: int) -> int:
        return min(part * self.length, self.size)

    def owner(self, index: int) -> int:
        return index // self.length


@dataclass(frozen=True)
class ListedBlocks(Blocks):
    listed: GBlock
    starts: tuple[int, ...] = field(repr=False, compare=False)

    @property
    def distribution(self) -> Distribution:
        return self.listed

    def start(self, part: int) -> int:
        return self.starts[part]

    def owner(self, index: int) -> int:
        return bisect_right(self.starts, index) - 1


@dataclass(frozen=True)
class StaggeredBlocks(Blocks):
    """Point i lies with index `offset + i` of `cells`, and the last point with the one before it."""

    cells: Blocks
    offset: int

    @property
    def distribution(self) -> Distribution:
        return GBlock(self.start(part + 1) - self.start(part) for part in range(self.parts))

    def start(self, part: int) -> int:
        first = max(self.cells.start(part) - self.offset, 0)
        return first if first < self.size - 1 else self.size

    def owner(self, index: int) -> int:
        return self.cells.owner(self.offset + min(index, self.size - 2))


@dataclass(frozen=True)
class Cycles(Split):
    length: int

    @property
    def distribution(self) -> Distribution:
        return Cyclic(self.length)

    @property
    def period(self) -> int:
        return self.length * self.parts

    def owner(self, index: int) -> int:
        return index // self.length % self.parts

    def below(self, part: int, index: int) -> int:
        rounds, rest = divmod(index, self.period)
        return rounds * self.length + min(max(rest - part * self.length, 0), self.length)

    def nth(self, part: int, n: int) -> int:
        rounds, rest = divmod(n, self.length)
        return rounds * self.period + part * self.length + rest

    def owners(self, indices: range) -> list[int]:
        if indices and indices.step <= self.length:
            runs = range(indices[0] // self.length, indices[-1] // self.length + 1)
            return sorted(run % self.parts for run in runs[: self.parts])
        found = set()
        for index in indices[: self.period // gcd(self.period, indices.step)]:
            found.add(self.owner(index))
            if len(found) == self.parts:
                break
        return sorted(found)


def split(distribution: object, size: int, parts: int) -> Split:
    """Apply a distribution, as the user spells it, to one axis."""
    match distribution:
        case Cyclic(length):
            return Cycles(size, parts, length)
        case Block(length):
            if length * parts < size:
                raise ValueError(
                    f"dist: {distribution} on {parts} nodes holds only {length * parts} of {size} indices; "
                    f"use Block({-(-size // parts)}) or larger"
                )
            return EqualBlocks(size, parts, length)
        case GBlock(sizes):
            if len(sizes) != parts or sum(sizes) != size:
                raise ValueError(
                    f"dist: {distribution} must have {parts} sizes, one per node, that sum to {size}"
                )
            return ListedBlocks(size, parts, distribution, (0, *accumulate(sizes)))
        case str("balanced" | "*"):
            return BalancedBlocks(size, parts)
        case str("block"):
            return EqualBlocks(size, parts, max(-(-size // parts), 1))
        case str("cyclic"):
            return Cycles(size, parts, 1)
    kind = ValueError if isinstance(distribution, str) else TypeError
    raise kind(
        f"dist: {distribution!r} is no distribution; use 'balanced', 'block', 'cyclic', '*', "
        "Block(n), Cyclic(n) or GBlock(sizes), and pass nodes as onto="
    )
