"""Layouts: who holds each global index of an array, and where."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal
from weakref import ref

from .arguments import extents, integer, per_axis, per_side
from .axis import Axis
from .distributions import Blocks, StaggeredBlocks, split
from .grid import Grid
from .row_lists import GhostLists

Width = tuple[int, int] | Literal["full"]


def widths(name: str, value: object, ndim: int) -> tuple[Width, ...]:
    """A `shadow` or `width` argument, as a (lo, hi) pair or "full" for each axis."""
    return tuple(_width(name, entry) for entry in per_axis(name, value, ndim))


def _width(name: str, entry: Any) -> Width:
    if isinstance(entry, str):
        if entry != "full":
            raise ValueError(f"{name} has the entry {entry!r}; give an integer, a (lo, hi) pair or 'full'")
        return "full"
    if isinstance(entry, bool):
        raise TypeError(f"{name} must be an integer, not {entry}; to wrap, pass periodic= by its name")
    lo, hi = per_side(name, entry)
    return integer(name, lo, 0), integer(name, hi, 0)


def is_distributed(distribution: object) -> bool:
    return not (isinstance(distribution, str) and distribution == "*")


@dataclass(frozen=True)
class Layout:
    """An array's axes over a grid. The array is replicated along the grid axes that none of them uses.

    `coords` are a node's coordinates in the grid, from `grid.coords_of(rank)`.
    """

    grid: Grid
    axes: tuple[Axis, ...]

    @classmethod
    def distribute(cls, shape: object, dist: object, grid: Grid) -> "Layout":
        """The distributed axes take the grid's axes in order. With none, every node holds it all."""
        sizes, count = extents("shape", shape), len(grid.shape)
        if dist is None:
            dist = ["balanced" if k < count else "*" for k in range(len(sizes))]
        entries = per_axis("dist", dist, len(sizes))
        used = [k for k, entry in enumerate(entries) if is_distributed(entry)]
        if used and len(used) != count:
            raise ValueError(
                f"dist={entries!r} distributes {len(used)} axes of shape={sizes}, but the nodes have shape "
                f"{grid.shape}; give one node axis for each entry other than '*'"
            )
        axes = []
        for k, (size, entry) in enumerate(zip(sizes, entries, strict=True)):
            grid_axis = used.index(k) if k in used else None
            parts = 1 if grid_axis is None else grid.shape[grid_axis]
            axes.append(Axis(size, split(entry, size, parts), grid_axis))
        return cls(grid, tuple(axes))

    @classmethod
    def whole(cls, shape: Sequence[int], grid: Grid) -> "Layout":
        """Every node of the grid holds all of the array."""
        return cls(grid, tuple(_collapsed(size) for size in shape))

    def aligned(self, shape: object, axes: object = None, offset: object = 0) -> "Layout":
        """A layout without shadows whose index i of axis k goes with `i + offset[k]` of our `axes[k]`.

        None in `axes` collapses that axis. Our axes that are not named replicate.
        """
        return self.with_alignment(*self.checked_alignment(shape, axes, offset))

    def with_alignment(
        self, sizes: Sequence[int], targets: Sequence[int | None], offsets: Sequence[int]
    ) -> "Layout":
        """`aligned`, for what `checked_alignment` gives."""
        return Layout(self.grid, tuple(map(self._aligned_axis, sizes, targets, offsets)))

    def checked_alignment(
        self, shape: object, axes: object, offset: object
    ) -> tuple[tuple[int, ...], tuple[int | None, ...], tuple[int, ...]]:
        """Each with an entry per axis. A collapsed axis has no offset."""
        sizes = extents("shape", shape)
        if axes is None:
            axes = [k if k < self.ndim else None for k in range(len(sizes))]
        targets = [self._axis_number(entry) for entry in per_axis("axes", axes, len(sizes))]
        named = [target for target in targets if target is not None]
        if len(set(named)) < len(named):
            raise ValueError(f"axes={axes!r} names a template axis twice")
        offsets = [integer("offset", entry, 0) for entry in per_axis("offset", offset, len(sizes))]
        return (
            sizes,
            tuple(targets),
            tuple(n * (k is not None) for k, n in zip(targets, offsets, strict=True)),
        )

    def _axis_number(self, entry: object) -> int | None:
        if entry is None or not is_distributed(entry):
            return None
        number = integer("each entry of axes", entry)
        if not -self.ndim <= number < self.ndim:
            raise ValueError(f"axes names axis {number}, but the template has {self.ndim}")
        return number % self.ndim

    def _aligned_axis(self, size: int, target: int | None, offset: int) -> Axis:
        if target is None:
            return _collapsed(size)
        base = self.axes[target]
        if offset + size > base.size:
            raise ValueError(
                f"an extent of {size} at offset {offset} does not fit in axis {target} of the template, "
                f"which has {base.size}; use a larger template"
            )
        is_staggered = base.staggered and size == base.size
        return Axis(size, base.split, base.grid_axis, base.offset + offset, staggered=is_staggered)

    def staggered(self, numbers: Sequence[object]) -> "Layout":
        """With one more index along those axes."""
        axes = list(self.axes)
        for number in numbers:
            if not -self.ndim <= (k := integer("each axis of stagger(*axes)", number)) < self.ndim:
                raise ValueError(f"stagger names axis {k}, but the template has {self.ndim}")
            axis = axes[k]
            if axis.staggered or not axis.size:
                fault = "is staggered already; name it once" if axis.size else "has no cells; leave it out"
                raise ValueError(f"stagger: axis {number} {fault}")
            if not isinstance(axis.split, Blocks):
                raise ValueError(f"stagger: axis {number} is cyclic; distribute it in blocks")
            points = StaggeredBlocks(axis.size + 1, axis.parts, axis.split, axis.offset)
            axes[k] = Axis(axis.size + 1, points, axis.grid_axis, staggered=True)
        return Layout(self.grid, tuple(axes))

    def with_shadow(self, shadow: object, outer: tuple[bool, ...] | None = None) -> "Layout":
        axes = []
        for k, (axis, width) in enumerate(zip(self.axes, widths("shadow", shadow, self.ndim), strict=True)):
            lo, hi = (0, 0) if width == "full" else width
            if (lo or hi) and not axis.contiguous:
                raise ValueError(
                    f"shadow={shadow!r}: axis {k} is cyclic, so its shadow can only be 0 or 'full'"
                )
            axes.append(replace(axis, lo=lo, hi=hi, full=width == "full", outer=outer is None or outer[k]))
        return Layout(self.grid, tuple(axes))

    def with_ghosts(self, lists: GhostLists) -> "Layout":
        """Along the first axis. Unlike other layouts, it describes the padded array of this rank only."""
        hash(ghosts := ref(lists))  # a dead reference can be hashed only if it was while it lived
        return Layout(self.grid, (replace(self.axes[0], ghosts=ghosts), *self.axes[1:]))

    @cached_property
    def has_ghosts(self) -> bool:
        return any(axis.ghosts for axis in self.axes)

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.grid, self.axes))

    @cached_property
    def ndim(self) -> int:
        return len(self.axes)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes)

    @cached_property
    def shadow(self) -> tuple[Width, ...]:
        """Ghosts count as "full": a halo call fills all of them."""
        return tuple("full" if axis.full or axis.ghosts else (axis.lo, axis.hi) for axis in self.axes)

    @property
    def replicated(self) -> tuple[int, ...]:
        """The grid axes along which every node holds the same cells."""
        used = {axis.grid_axis for axis in self.axes}
        return tuple(k for k in range(len(self.grid.shape)) if k not in used)

    def local_shape(self, coords: tuple[int, ...] | None) -> tuple[int, ...]:
        """None stands for a rank outside the grid, which owns nothing."""
        return tuple(0 if coords is None else axis.count(axis.coord(coords)) for axis in self.axes)

    def padded_shape(self, coords: tuple[int, ...] | None) -> tuple[int, ...]:
        if coords is None:
            return tuple(axis.lo + axis.hi for axis in self.axes)
        return tuple(
            axis.extent(axis.coord(coords)) + (axis.ghost_lists.count if axis.ghosts else 0)
            for axis in self.axes
        )

    def rank_at(self, parts: Sequence[int], near: tuple[int, ...] | None = None) -> int:
        """The rank with a given coord along each array axis: of the replicas, the one in line with `near`."""
        coords = list(near or (0,) * len(self.grid.shape))
        for axis, part in zip(self.axes, parts, strict=True):
            if axis.grid_axis is not None:
                coords[axis.grid_axis] = part
        return self.grid.rank_at(coords)

    def owner(self, index: Sequence[int], near: tuple[int, ...] | None = None) -> int:
        return self.rank_at([axis.owner(i) for axis, i in zip(self.axes, index, strict=True)], near)

    def owners(self, section: Sequence[int | range], only: Mapping[int, int] | None = None) -> Grid:
        """The nodes that hold any cell of a section, replicas included. `only` fixes some axes' coords."""
        picks: list[Sequence[int]] = [range(extent) for extent in self.grid.shape]
        for k, (axis, entry) in enumerate(zip(self.axes, section, strict=True)):
            indices = range(entry, entry + 1) if isinstance(entry, int) else entry
            found = [only[k]] if only and k in only else axis.owners(indices)
            if not found:
                return Grid((0,), range(0))
            if axis.grid_axis is not None:
                picks[axis.grid_axis] = found
        return self.grid.subset(picks)


def _collapsed(size: int) -> Axis:
    return Axis(size, split("*", size, 1), None)
