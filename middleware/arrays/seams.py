"""Seams: cells beyond an end of one array that are cells of another place, or of another array."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any, NoReturn
from weakref import ref

from ..geometry.arguments import integer, position
from ..geometry.halo_options import HaloOptions, Link, halo_options
from ..geometry.selection import Selection
from ..geometry.spans import Line, meeting
from ..geometry.walls import Literal
from .sections import Subscriptable
from .share import Share

_SIDES = "lo", "hi"


class Outside:
    """What `Array.beyond` gives: a section that only a `Seam` takes. Local."""

    def __init__(self, share: Share, axis: int, selection: Selection) -> None:
        self._share, self._axis, self._selection = share, axis, selection

    @property
    def shape(self) -> tuple[int, ...]:
        """The global shape, without the axes that an integer dropped. Local."""
        return self._selection.shape

    @property
    def ndim(self) -> int:
        """The number of axes left. Local."""
        return len(self.shape)

    @property
    def T(self) -> "Outside":
        """The same cells, with the axes reversed. Local."""
        return self.transpose()

    def transpose(self, *axes: Any) -> "Outside":
        """The same cells, with the axes in another order, as by `ndarray.transpose`. Local."""
        return Outside(self._share, self._axis, self._selection.transposed(axes))

    def __getitem__(self, key: object) -> "Outside":
        return Outside(self._share, self._axis, self._selection.narrowed(key))

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(f"{self} holds no values; pass it to mw.Seam")

    def __repr__(self) -> str:
        side = _SIDES[self._selection.indices[self._axis].start > 0]
        return f"{self.shape} cells beyond the {side} end of axis {self._axis} of {self._share.subject}"


def beyond(share: Share, axis: object, side: object) -> Outside:
    number = position("axis", axis, share.layout.ndim)
    if not isinstance(side, str) or side not in _SIDES:
        raise ValueError(f"side={side!r}: pass 'lo' or 'hi'")
    along, (indices, axes) = share.layout.axes[number], Selection.whole(share.layout.shape)
    if along.full or not along.outer:
        made = "a full shadow" if along.full else "outer_shadow=False"
        raise ValueError(f"axis={axis} has {made}, so no cells beyond its ends; give it an ordinary shadow")
    layers = range(-along.lo, 0) if side == "lo" else range(along.size, along.size + along.hi)
    return Outside(share, number, Selection((*indices[:number], layers, *indices[number + 1 :]), axes))


class Seam(Literal):
    """Says that some cells beyond an end of an array are `sign` times a section. Pass it in `seams=`. Local.

    Parameters
    ----------
    target : section
        From `Array.beyond`. It may be subscripted and transposed.
    source : Array or section
        Cells of this or another array, with the same shape and dtype, on the same communicator.
    sign : int
        1, or -1 for a component of a vector that turns round at the seam.

    Examples
    --------
    >>> u = mw.zeros(4, int, shadow=2)
    >>> u.local = u.indices()[0]
    >>> u.reflect(seams=[mw.Seam(u.beyond(0, "lo"), u[1::-1], sign=-1)])
    >>> assert u.nodes.rank > 0 or u.padded[:2].tolist() == [-1, 0]
    """

    __slots__ = "_activation", "_link", "_source", "_target"

    def __init__(self, target: Any, source: Any, sign: int = 1) -> None:
        self._activation: tuple[ref[Any], Share] | None = None
        """If the source is active: its tape or tangent, and its derivative."""
        if isinstance(getattr(source, "_derivative", None), Subscriptable):
            self._activation, source = (ref(source._owner), source._derivative._share), source._value
        if not isinstance(target, Outside):
            raise TypeError(
                f"target is of type {type(target).__name__}; pass u.beyond(axis, side), or a part of it"
            )
        if not isinstance(source, Subscriptable):
            raise TypeError(f"source is of type {type(source).__name__}; pass a section, such as u[:2, ::-1]")
        if isinstance(sign, float) and abs(sign) == 1:
            sign = int(sign)
        if abs(sign := integer("sign", sign)) != 1:
            raise ValueError(f"sign={sign}: pass 1 or -1")
        self._target, self._source = target._share, source._share
        self._link = Link(target._axis, target._selection, 0, source._selection, sign)
        dtype, given = self._target.padded.dtype, self._source.padded.dtype
        if target.shape != source._selection.shape:
            raise ValueError(
                f"Seam: source has shape {source._selection.shape}, but target has {target.shape}; "
                "make them equal: the target is as deep as the shadow, and an integer drops its axis"
            )
        if dtype != given:
            raise TypeError(f"Seam: source has dtype {given}, but target has {dtype}; give both one dtype")
        if sign < 0 and dtype.kind not in "iufc":
            raise TypeError(f"sign=-1 negates cells, which dtype={dtype} does not allow; use a numeric dtype")
        if self._target.nodes._context is not self._source.nodes._context:
            raise ValueError("Seam: source is on another communicator than target; take both from one Nodes")

    def _identity(self) -> object:
        return self._target, self._source, self._link, self._activation and self._activation[1]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Seam) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __reduce_ex__(self, _: object) -> NoReturn:
        raise TypeError(f"{self} names arrays, so it cannot be pickled; make it again")

    def __repr__(self) -> str:
        target = Outside(self._target, self._link.axis, self._link.target)
        return f"Seam({target}, {self._source.subject}{self._link.source}, sign={self._link.sign})"


def with_seams(
    shares: Sequence[Share], options: Sequence[HaloOptions], seams: object
) -> tuple[list[Share], list[HaloOptions]]:
    """Adds the arrays that only the seams name, with options that fill nothing."""
    if not isinstance(seams, list | tuple) or not all(isinstance(each, Seam) for each in seams):
        raise TypeError(f"seams={seams!r}: pass a list of mw.Seam")
    filled, everything = len(shares), list(shares)
    for k, seam in enumerate(seams):
        if seam._target not in shares:
            raise ValueError(f"seams[{k}] is {seam}, which this call does not fill; leave that seam out")
        if options[shares.index(seam._target)].periodic[seam._link.axis]:
            raise ValueError(f"seams[{k}] is {seam}, but periodic wraps that axis; turn it off for that axis")
        everything += [seam._source] * (seam._source not in everything)
    for (j, one), (k, other) in combinations(enumerate(seams), 2):
        pairs = zip(one._link.target.indices, other._link.target.indices, strict=True)
        if one._target is other._target and all(meeting(Line(a.start, a.step), len(a), b) for a, b in pairs):
            raise ValueError(
                f"seams[{j}] and seams[{k}] claim the same cell; cut one of them: {one}, {other}"
            )
    linked = []
    for slot, (share, own) in enumerate(zip(shares, options, strict=True)):
        ours = [seam for seam in seams if seam._target is share and 0 not in seam._link.target.shape]
        links = (seam._link._replace(source_slot=everything.index(seam._source) - slot) for seam in ours)
        linked.append(replace(own, seams=tuple(links)))
    unfilled = (halo_options(each.layout, each.padded.dtype, 0) for each in everything[filled:])
    return everything, linked + [replace(each, is_only_a_source=True) for each in unfilled]
