"""Which cells of an array a derived datatype selects, so that their derivatives can follow them."""

from collections.abc import Sequence
from functools import cache, lru_cache, partial
from math import prod
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from ..compat.world import free, world

Offsets = NDArray[np.intp]
Run = tuple[int, int]
"""The flat indices at which some cells begin and end."""

_MOST_SELECTIONS_KEPT = 8


class Selected(NamedTuple):
    """Cell k of a message is cell `lowest + picks[k]` of the array."""

    picks: Offsets
    lowest: int
    span: int
    has_repeats: bool


class TypeMap:
    """The cells of one item, as bytes from its start. It stays with its datatype until that is freed."""

    def __init__(self, datatype: MPI.Datatype) -> None:
        self.typechars: set[str] = set()
        offsets = _offsets(datatype, self.typechars)
        self.size, self.extent = len(offsets), datatype.extent
        self.select = lru_cache(_MOST_SELECTIONS_KEPT)(partial(_select, offsets, self.extent))
        """Takes runs of items and the size of a cell. None if some cell lies across two of the array's."""


def type_map(datatype: MPI.Datatype) -> TypeMap:
    if not isinstance(known := datatype.Get_attr(_keyval()), TypeMap):
        datatype.Set_attr(_keyval(), known := TypeMap(datatype))
    return known


@cache
def _keyval() -> int:
    return MPI.Datatype.Create_keyval()


def _select(offsets: Offsets, extent: int, runs: Sequence[Run], itemsize: int) -> Selected | None:
    items = np.concatenate([np.arange(*run) for run in runs])
    picks, across = np.divmod(np.add.outer(items * extent, offsets).reshape(-1), itemsize)
    if across.any():
        return None
    if not picks.size:
        return Selected(picks, 0, 0, False)
    ordered = np.sort(picks)
    lowest, highest = int(ordered[0]), int(ordered[-1])
    return Selected(picks - lowest, lowest, highest - lowest + 1, not np.diff(ordered).all())


def _offsets(datatype: MPI.Datatype, typechars: set[str]) -> Offsets:
    if datatype.is_predefined:
        typechars.add(datatype.typechar)
        return np.zeros(1, np.intp)
    base, combiner, given = datatype.decode()
    parts = given.get("datatypes", [base])
    try:
        if combiner != "STRUCT":
            return _repeated(base, _starts(combiner, given, base.extent), typechars)
        fields = zip(parts, given["blocklengths"], given["displacements"], strict=True)
        each = (_repeated(part, at + np.arange(n) * part.extent, typechars) for part, n, at in fields if n)
        return np.concatenate([np.zeros(0, np.intp), *each])
    finally:
        for part in parts:
            free(part)


def _repeated(datatype: MPI.Datatype, starts: Offsets, typechars: set[str]) -> Offsets:
    offsets: Offsets = np.add.outer(starts, _offsets(datatype, typechars)).reshape(-1)
    return offsets


def _starts(combiner: str, given: dict[str, Any], extent: int) -> Offsets:
    """Of the copies of the base type, in bytes."""
    if combiner in ("DUP", "RESIZED", "CONTIGUOUS"):
        return np.arange(given.get("count", 1)) * extent
    if combiner == "SUBARRAY":
        way = 1 if given["order"] == MPI.ORDER_C else -1
        axes = (first + np.arange(n) for first, n in zip(given["starts"], given["subsizes"], strict=True))
        return np.ravel_multi_index(np.ix_(*[*axes][::way]), given["sizes"][::way]).reshape(-1) * extent
    if combiner == "DARRAY":
        return _distributed(given) * extent
    firsts = given["displacements"] if "INDEXED" in combiner else np.arange(given["count"]) * given["stride"]
    firsts = np.asarray(firsts, np.intp) * (1 if combiner.startswith("H") else extent)
    lengths = np.full(firsts.shape, given.get("blocklengths", given.get("blocklength")), np.intp)
    before = np.cumsum(lengths) - lengths
    starts: Offsets = np.repeat(firsts - before * extent, lengths) + np.arange(lengths.sum()) * extent
    return starts


def _distributed(given: dict[str, Any]) -> Offsets:
    """MPI knows its own distributions best, so it picks them from an array of indices."""
    twin = MPI.AINT.Create_darray(**given).Commit()
    indices = np.empty(twin.size // MPI.AINT.size, np.intp)
    if indices.size:
        twin.Pack(np.arange(prod(given["gsizes"])), indices, 0, world.alone)
    twin.Free()
    return indices
