"""Loops over global indices, shared out by who owns each element."""

import heapq
from collections.abc import Iterator, Sequence
from itertools import product
from math import prod
from typing import Any

from .arguments import flags, integer, is_sequence, per_axis, per_side, position
from .iterations import Ranges, difference, expanded, owned_runs, positions
from .layout import Layout
from .selection import as_slice


class Box:
    """Iterations that one NumPy slice covers. `indices` has their global range along every axis. Local."""

    def __init__(self, loop: "Iterations", elements: Ranges) -> None:
        self._layout, self._coords, self._elements = loop._layout, loop._coords, elements
        self.indices = tuple(map(_moved, elements, (-offset for offset in loop._offsets)))

    def at(self, *shift: int) -> tuple[slice, ...]:
        """The box's slices of `padded`, moved by `shift` cells along the leading axes. Local.

        Parameters
        ----------
        *shift : int
            The distance along each of the leading axes; 0 along the rest.

        Returns
        -------
        tuple of slice
            A slice per axis.

        Examples
        --------
        >>> u, v = mw.zeros(8, shadow=1), mw.zeros(8, shadow=1)
        >>> for box in u.loop(slice(1, -1)).boxes:
        ...     v.padded[box.at()] = u.padded[box.at(1)] - u.padded[box.at(-1)]
        """
        axes = self._layout.axes
        if len(shift) > len(axes):
            raise ValueError(f"shift={shift!r} has more entries than the {len(axes)} axes")
        shifts = [integer("each shift", cells) for cells in shift] + [0] * (len(axes) - len(shift))
        slices = []
        for k, (axis, run, cells) in enumerate(zip(axes, self._elements, shifts, strict=True)):
            coord = axis.coord(self._coords)
            places = positions(axis, coord, run, cells)
            if not all(0 <= place < axis.extent(coord) for place in (places[0], places[-1])):
                raise IndexError(
                    f"{self} shifted by {cells} along axis {k} leaves this rank's padded array; "
                    "give the array a wider shadow"
                )
            slices.append(as_slice(places))
        return tuple(slices)

    def __repr__(self) -> str:
        return f"Box{self.indices!r}"


class Iterations:
    """This rank's part of a loop, from `loop` of a template or an array. Local.

    Iterating gives global indices in the serial loop's order: integers for one range, else tuples.
    `boxes` holds the same iterations for whole-array code.
    """

    def __init__(
        self,
        layout: Layout,
        coords: tuple[int, ...] | None,
        entries: Sequence[object],
        expand: object = 0,
        margin: object = None,
        unbound: Any = False,
        offset: object = 0,
    ) -> None:
        if len(entries) > layout.ndim:
            raise IndexError(f"loop got {len(entries)} ranges for {layout.ndim} axes; give one per axis")
        if margin is not None and (is_sequence(expand) or expand != 0):
            raise ValueError(f"loop got expand={expand!r} and margin={margin!r}; give only one of them")
        entries = [*entries, *[None if entries else slice(None)] * (layout.ndim - len(entries))]
        self._layout, self._coords = layout, coords or (0,) * len(layout.grid.shape)
        self._variables = [k for k, entry in enumerate(entries) if isinstance(entry, range | slice)]
        offsets = self._spread("offset", offset)
        self._offsets = [integer("offset", entry) for entry in offsets]
        ranges = [self._elements(k, entry) for k, entry in enumerate(entries)]
        self._signs = [1 if ranges[k].step > 0 else -1 for k in self._variables]
        plain = [
            [] if coords is None else owned_runs(axis, axis.coord(coords), indices)
            for axis, indices in zip(layout.axes, ranges, strict=True)
        ]
        name, widths = ("expand", expand) if margin is None else ("margin", margin)
        # As `expand` has an entry per range, and `periodic` one per axis, either count will do.
        if is_sequence(unbound) and len(unbound) == len(self._variables):
            unbound = self._spread("unbound", flags("unbound", unbound, len(unbound)))
        unbound, wide = flags("unbound", unbound, layout.ndim), list(plain)
        for k, width in self._widths(name, widths).items():
            axis = layout.axes[k]
            run = expanded(axis.block(axis.coord(self._coords)), ranges[k], width, unbound[k])
            wide[k] = [run] if run and coords is not None else []
        self._plain, self._wide, self._is_margin = plain, wide, margin is not None
        self.boxes = tuple(Box(self, elements) for elements in self._products(range(layout.ndim)))

    def _spread(self, name: str, value: object) -> list[Any]:
        """An option with an entry for each range of the loop, as one for each axis."""
        given = dict(zip(self._variables, per_axis(name, value, len(self._variables)), strict=True))
        return [given.get(k, 0) for k in range(self._layout.ndim)]

    def _elements(self, k: int, entry: object) -> range:
        """The indices of the elements that the loop visits along axis `k`."""
        whole = range(self._layout.shape[k])
        if entry is None:
            return whole
        if not isinstance(entry, range | slice):
            index = position(
                f"the loop's entry for axis {k}, unless a range, a slice or None,", entry, len(whole)
            )
            return range(index, index + 1)
        elements = _moved(whole[entry] if isinstance(entry, slice) else entry, self._offsets[k])
        if elements and not (elements[0] in whole and elements[-1] in whole):
            raise IndexError(
                f"{entry!r} at offset {self._offsets[k]} leaves axis {k}, which has {len(whole)} indices"
            )
        return elements

    def _widths(self, name: str, value: Any) -> dict[int, tuple[int, int]]:
        """The (lo, hi) widths of the axes that have any."""
        if len(self._variables) == 1 and is_sequence(value) and len(value) == 2:
            value = [value]
        widths = {}
        for k, entry in enumerate(self._spread(name, value)):
            lo, hi = (integer(name, side) for side in per_side(name, entry))
            if lo or hi:
                if not self._layout.axes[k].contiguous:
                    raise ValueError(f"{name}={value!r}: axis {k} is cyclic, so its entry must be 0")
                widths[k] = lo, hi
        return widths

    def _products(self, axes: Sequence[int]) -> list[Ranges]:
        plain, wide = ([runs[k] for k in axes] for runs in (self._plain, self._wide))
        return difference(plain, wide) if self._is_margin else list(product(*wide))

    def _nests(self) -> list[Ranges]:
        """The values of the loop variables, as disjoint products."""
        shifts = [-self._offsets[k] for k in self._variables]
        return [tuple(map(_moved, runs, shifts)) for runs in self._products(self._variables) if self.boxes]

    def __iter__(self) -> Iterator[Any]:
        if len(self._variables) == 1:
            return iter(heapq.merge(*(run for (run,) in self._nests()), reverse=self._signs[0] < 0))
        nests = (product(*runs) for runs in self._nests())
        return iter(heapq.merge(*nests, key=lambda index: [*map(int.__mul__, self._signs, index)]))

    def __len__(self) -> int:
        return sum(prod(map(len, runs)) for runs in self._nests())

    def __repr__(self) -> str:
        return f"<{len(self)} iterations in {len(self.boxes)} boxes>"


def _moved(run: range, shift: int) -> range:
    return range(run.start + shift, run.stop + shift, run.step)
