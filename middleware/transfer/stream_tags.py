"""The MPI tags of exchanges. MPI promises only 32,768, so they are laid out rather than hashed."""

import gc
from collections.abc import Hashable
from math import isqrt

from mpi4py import MPI

from ..context.agreement import agree, digest
from ..context.context import Context
from ..context.tags import tag_ranges
from ..requests.errors import Error


class Serial(int):
    """An array's number, in its identity. Numbers that lie close together never share a tag."""


def tag_of(stream: Hashable, tag_ub: int) -> int:
    serials: list[int] = []
    rest, ranges = _without_serials(stream, serials), tag_ranges(tag_ub)
    tags = ranges.one_array if len(serials) == 1 else ranges.several_arrays
    count = len(tags) - 1  # odd, so that evenly spaced serials do not repeat a tag early
    number = 0
    for serial in serials:
        number = number * isqrt(count) + serial
    return tags[(digest(rest) + number) % count]


def _without_serials(value: object, serials: list[int]) -> object:
    if isinstance(value, Serial):
        serials.append(value)
        return None
    return [_without_serials(each, serials) for each in value] if type(value) is tuple else value


class Reservations:
    """The blocks of tags that this rank holds in a context."""

    def __init__(self, context: Context) -> None:
        self._tags = tag_ranges(context.tag_ub).slabs
        self._held: set[range] = set()

    def reserve(self, comm: MPI.Intracomm, count: int, operation: str) -> range:
        """The lowest block that is free on all ranks of `comm`. Collective over it."""
        first, has_collected = self._tags.start, False
        while (agreed := agree(comm, operation, {}, vote=self._first_free(first, count))) != first or (
            first + count > self._tags.stop
        ):
            first = agreed
            if first + count <= self._tags.stop:
                continue
            if has_collected:
                raise Error(
                    MPI.ERR_TAG,
                    f"{operation}: partitions={count} needs as many tags, but live requests hold too many of "
                    f"the {len(self._tags)} that this MPI leaves for them; Free some, or use fewer slabs",
                )
            gc.collect()
            first, has_collected = self._tags.start, True
        self._held.add(block := range(first, first + count))
        return block

    def give_back(self, block: range) -> None:
        self._held.discard(block)

    def _first_free(self, first: int, count: int) -> int:
        for block in sorted(self._held, key=lambda block: block.start):
            if block.start < first + count and first < block.stop:
                first = block.stop
        return first
