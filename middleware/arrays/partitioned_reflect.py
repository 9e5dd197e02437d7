"""The partitioned reflect: a reflect's plan, cut into slabs that leave when they are marked ready."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

from ..context.agreement import agree
from ..geometry.arguments import integer
from ..geometry.cutting import slab_edges, slab_plans
from ..geometry.halo_options import HaloOptions
from ..geometry.plan import Plan
from ..p2p.partitioned.marking import Marking
from ..requests.request import Prequest, Request
from ..requests.shutdown import on_drop
from ..transfer.exchange import Label
from ..transfer.stream_tags import Reservations
from ..transfer.work import Work
from .array import Array
from .halo import REFLECT, checked_options, halo_label, halo_plan, planner_of, values_of
from .share import Share

MOST_SLABS = 1024
OPERATION = "partitioned reflect"


def partitioned_reflect_init(
    array: Array,
    partitions: int,
    axis: int = 0,
    *,
    width: Any = None,
    periodic: Any = ...,
    orthogonal: bool = False,
    wall: Any = ...,
    seams: Any = None,
) -> "PartitionedReflect":
    """A persistent reflect in which each of `partitions` slabs along `axis` leaves at its `Pready`.

    Collective over the array's nodes, as is each `Start`.

    Parameters
    ----------
    array : Array
        The array whose shadows are filled.
    partitions : int
        How many slabs each rank's block is cut into, as by `np.array_split`: 1 to 1,024.
    axis : int
        The axis to cut along.
    width, periodic, orthogonal, wall, seams : optional
        As in `Array.reflect`. What a seam takes from another array leaves at `Start`.

    Returns
    -------
    Prequest
        An inactive request. `array.local[request.slabs[k]]` is partition k.

    Examples
    --------
    >>> u = mw.zeros((16, 4), shadow=1)
    >>> with mw.partitioned_reflect_init(u, 2, periodic=True) as halo:
    ...     halo.Start()
    ...     for k, slab in enumerate(halo.slabs):
    ...         u.local[slab] = 5
    ...         halo.Pready(k)
    ...     halo.Wait()
    True
    >>> assert (u.padded == 5).all()
    """
    if not isinstance(array, Array):
        raise TypeError(f"array is of type {type(array).__name__}: pass an mw.Array")
    if array._share.ghosts:
        raise ValueError(
            f"array is {array}, whose ghosts lie in no slabs; use reflect_init or an async reflect"
        )
    axis, ndim = integer("axis", axis), array.padded.ndim
    if not -ndim <= axis < ndim:
        raise ValueError(f"axis={axis}: the array has {ndim} axes, so pass 0 to {ndim - 1}")
    shares, options = checked_options(REFLECT, [array._share], (width, periodic, orthogonal, wall, seams))
    return PartitionedReflect(array, shares, options, partitions, axis % ndim)


class PartitionedReflect(Marking):
    """Its round ends when all of this rank's slabs are ready and all of its shadows are filled."""

    def __init__(
        self, array: Array, shares: list[Share], options: list[HaloOptions], partitions: int, axis: int
    ) -> None:
        share, partitions = array._share, self._take_partitions(partitions, MOST_SLABS)
        arguments = {"partitions": partitions, "axis": axis, **options[0].arguments}
        if share.nodes.is_member:  # ranks that cut differently would wait for slabs that never come
            agree(share.nodes._private_comm(), OPERATION, {"array": share.subject, **arguments})
        edges = pairwise(slab_edges(array.indices()[axis].size, partitions))
        self._slabs = tuple((*[slice(None)] * axis, slice(*edge)) for edge in edges)
        self._subject = share.subject
        self._exchanges = exchanges = Exchanges(shares, options, partitions, axis)
        self._open_with(memoryview(b""), per_group=1, aggregates=False)
        # Through `exchanges`, not `self`: the compiled part hides them from the garbage collector.
        self._use_groups(tuple(partial(exchanges.release, k) for k in range(partitions)), exchanges.are_over)

    @property
    def slabs(self) -> Sequence[tuple[slice, ...]]:
        """`array.local[slabs[k]]` is partition k. Local."""
        return self._slabs

    def _begin(self) -> None:
        self._exchanges.expect()

    def _release(self) -> None:
        super()._release()
        self._exchanges.free()

    def _parts(self) -> list[Request]:
        return [self, *self._exchanges.running]

    def _describe(self) -> str:
        if self._unready:
            return f"{OPERATION} of {self._subject} waiting for Pready of {self._unready} of its own slabs"
        return self._exchanges.describe() or f"{OPERATION} of {self._subject}"


class Exchanges:
    """Each slab is a stream of its own, as ranks mark their slabs in any order."""

    def __init__(self, shares: list[Share], options: list[HaloOptions], slabs: int, axis: int) -> None:
        share, cells, values = shares[0], [each.padded for each in shares], values_of(shares, options)
        context, plan = share.nodes._context, halo_plan(*planner_of(halo_plan, REFLECT, shares, options)[1:])
        label = halo_label(OPERATION, shares, options)._replace(arguments=(slabs, axis, options))

        def bound(part: Plan, label: Label) -> list[Prequest]:
            if part == Plan():
                return []
            return [Work(context, label, part, cells, cells, disjoint=True, **values).persistent()]

        reservations, tags = context.service(Reservations), range(slabs)
        if share.nodes.is_member:
            tags = reservations.reserve(share.nodes._private_comm(), slabs, OPERATION)
        self._give_back = on_drop(self, partial(reservations.give_back, tags))
        foreign = [
            tuple(move for move in moves if move.source.slot)
            for moves in (plan.sends, plan.receives, plan.copies)
        ]
        self._incoming = bound(Plan(foreign[0], foreign[1], foreign[2], plan.fills), label)
        self._outgoing: list[list[Prequest]] = []
        for part, tag in zip(slab_plans(plan, share.layout, context.rank, axis, slabs), tags, strict=True):
            own = label._replace(stream=(label.stream, "slab", tag), tag=tag)
            self._incoming += bound(Plan(receives=part.receives), own)
            self._outgoing.append(bound(Plan(sends=part.sends, copies=part.copies), own))
        self.running: list[Prequest] = []
        self._errors: list[Exception] = []

    def expect(self) -> None:
        self._start(self._incoming)

    def release(self, slab: int) -> None:
        self._start(self._outgoing[slab])

    def _start(self, requests: list[Prequest]) -> None:
        for request in requests:
            request.Start()
            self.running.append(request)

    def are_over(self) -> bool:
        """For when all slabs are released. After an error the rest still end, to keep streams in step."""
        while self.running and self.running[-1]._settle():
            try:
                self.running.pop()._consume(None)
            except Exception as error:
                self._errors.append(error)
        if self._errors and not self.running:
            errors, self._errors = self._errors, []
            raise errors[0]
        return not self.running

    def describe(self) -> str:
        return "".join(map(str, self.running[-1:]))

    def free(self) -> None:
        for requests in self._incoming, *self._outgoing:
            while requests:
                requests.pop().Free()
        self._give_back()
