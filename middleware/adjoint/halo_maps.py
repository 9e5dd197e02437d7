"""reflect and reduce_shadow of some tensors, as one exchange."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..arrays.array import Array
from ..arrays.halo import REDUCE_SHADOW, REFLECT, checked_options, halo_plan
from ..arrays.memory import is_castable
from ..arrays.profiles import profile_views
from ..arrays.seams import with_seams
from ..arrays.share import Share
from ..geometry.arguments import per_axis, per_side
from ..geometry.halo_options import Beyond, Constant, HaloOptions, Mirror
from ..geometry.plan import Fill, Loop, Move, Plan, Section, Term
from ..geometry.walls import Dirichlet, Neumann, PhysicalWall
from ..transfer.exchange import Label
from .batches import View, batched, repeated
from .exchange_runner import ExchangeRunner, Placed, Recipe, Slot, count_of
from .maps import Communication, Form, Map, Shape, known_to_numpy
from .transposes import reversed_halo_plan

Wall = tuple[int, int]
"""The slot of an array, and the operand that stands for one of its sides."""


@dataclass(frozen=True)
class WallTensor:
    """Stands in a `wall` for the input with this number, which is cast to the dtype of its field."""

    number: int
    shape: Shape
    dtype: np.dtype[Any]


class HaloTensor(NamedTuple):
    """A tensor of a call, with the options that may differ from those of the others."""

    name: str
    form: Form
    like: object
    periodic: object
    wall: object


class _Checked(NamedTuple):
    share: Share
    batch: Shape
    options: HaloOptions
    profiles: dict[int, NDArray[Any]]
    tensors: dict[int, WallTensor]
    """The last two are by operand."""


def batch_of(name: str, form: Form, like: Array) -> Shape:
    block = like.padded.shape
    batch = form.shape[: max(len(form.shape) - len(block), 0)]
    if (*batch, *block) != form.shape:
        raise ValueError(
            f"{name} has shape {form.shape}, but this rank's block of {like} with its shadows has shape "
            f"{block}; pad it, and put any batch axes in front"
        )
    return batch


class Halo(Communication):
    """Its inputs are the fields, and then the tensors among their walls."""

    def __init__(
        self,
        name: str,
        fields: Sequence[HaloTensor],
        values: list[Form],
        width: object,
        orthogonal: object,
        seams: object,
    ) -> None:
        self.name, self.outputs, self.in_place = name, [each.form for each in fields], len(fields)
        self.inputs, self._names = self.outputs + values, [each.name for each in fields]
        self._fields = [_checked(field, width, orthogonal) for field in fields]
        if len({each.share.nodes._context for each in self._fields}) > 1:
            raise ValueError(f"{name}: the likes are on different communicators; make a call for each")
        if seams is not None:
            self._fields = self._sewn(seams)
        self._owned = [each.like._blueprint.owned for each in fields if isinstance(each.like, Array)]
        self.nbytes = sum(
            4 * dtype.itemsize * prod(field.batch) * sum(field.share.padded[box].size for box in boxes)
            for (_, dtype), field, boxes in zip(self.outputs, self._fields, self._shadows(), strict=True)
        )

    def _sewn(self, seams: Any) -> list[_Checked]:
        shares = [each.share for each in self._fields]
        everything, options = with_seams(shares, [each.options for each in self._fields], seams)
        if others := everything[len(shares) :]:
            raise ValueError(
                f"seams names {others[0].subject}, which is no like of this call; pass its tensor too, in a "
                "tuple or dict"
            )
        sewn = []
        for slot, (field, own) in enumerate(zip(self._fields, options, strict=True)):
            links = []
            for link in own.seams:
                source = shares[slot + link.source_slot]
                links.append(link._replace(source_slot=0) if source is field.share else link)
                self._require_alike(slot, slot + links[-1].source_slot)
            sewn.append(field._replace(options=replace(own, seams=tuple(links))))
        return sewn

    def _require_alike(self, target: int, source: int) -> None:
        ours, theirs = self._fields[target], self._fields[source]
        if source != target and sum(each.share is theirs.share for each in self._fields) > 1:
            raise ValueError(
                f"seams reads {theirs.share.subject}, which is the like of several tensors; give each its own"
            )
        if (ours.batch, ours.options.dtype) != (theirs.batch, theirs.options.dtype):
            raise ValueError(
                f"seams fills {self._names[target]} from {self._names[source]}, but they have the batch axes "
                f"{ours.batch} and {theirs.batch}, and the dtypes {ours.options.dtype} and "
                f"{theirs.options.dtype}; make those equal"
            )
        if ours.options.dtype.kind == "b" and any(link.sign < 0 for link in ours.options.seams):
            raise TypeError(f"seams negates {self._names[target]}, whose dtype is bool; convert it")

    def _shadows(self) -> list[list[tuple[slice, ...]]]:
        found = []
        for field, owned in zip(self._fields, self._owned, strict=True):
            boxes, block = [], field.share.padded.shape
            whole = tuple(slice(0, length) for length in block)
            for axis, cut in enumerate(owned or ()):
                start, stop, step = cut.indices(block[axis])
                ends = (slice(0, start), slice(stop, block[axis])) if step == 1 else (whole[axis],)
                boxes += [(*whole[:axis], end, *whole[axis + 1 :]) for end in ends if end.start < end.stop]
            found.append(boxes if owned else [whole])
        return found

    def changed(self) -> list[list[tuple[slice, ...]]] | None:
        return self._shadows() if self.name == REFLECT else None

    def runner(self, map: Map) -> ExchangeRunner:
        is_kept = [form.is_inexact or not map.is_derivative for form in self.inputs]
        places = [sum(is_kept[:k]) for k in range(len(is_kept))]
        batches, blocks = list[Shape](), list[Slot]()
        profiles, values = dict[Wall, Slot](), dict[Wall, Slot]()
        for slot, field in enumerate(self._fields):
            if not is_kept[slot]:
                batches.append((0,))
                blocks.append(np.empty(0, field.options.dtype))
                continue
            batch, block = (*map.stacked, *field.batch), field.share.padded.shape
            batches.append(batch)
            blocks.append(Placed(len(map.takes) + places[slot], View.of_block(batch, block)))
            for operand, profile in () if map.is_derivative else field.profiles.items():
                profiles[slot, operand] = repeated(profile, batch)
            for operand, tensor in field.tensors.items() if self.name == REFLECT else ():
                view = View.of_wall(map.stacked, tensor.shape, field.batch, block, operand // 2)
                values[slot, operand] = Placed(len(map.takes) * map.is_reverse + places[tensor.number], view)

        options = [each.options.zeroed if map.is_derivative else each.options for each in self._fields]
        shares = [each.share for each in self._fields]
        arrays = [(share.layout, own.zeroed, "C") for share, own in zip(shares, options, strict=True)]
        rank, identities = shares[0].nodes._context.rank, tuple(share.identity for share in shares)
        slots, operands = [*blocks, *values.values()], [own.operands for own in options]
        arguments = {
            "tensors": self._names,
            "dtypes": [own.dtype.name for own in options],
            "batch axes": [(*map.stacked, *each.batch) for each in self._fields],
            "options": [own.outline for own in options],
        }
        recipe = Recipe(
            [share.nodes for share in shares],
            Label(repr(map), " and ".join(share.subject for share in shares), identities, arguments),
            count_of(shares[0], identities),
            (_plan, self.name, map.is_reverse, tuple(batches), tuple(values), rank, *arrays),
            sources=slots,
            targets=slots if map.is_reverse else blocks,
            operands=operands + [operands[slot] for slot, _ in values if map.is_reverse],
            adds=map.is_reverse or self.name == REDUCE_SHADOW,
            signed=[own.signed for own in options],
            profiles={} if map.is_reverse else profiles | values,
        )
        return ExchangeRunner(map, recipe)


def _plan(
    operation: str,
    is_reverse: bool,
    batches: tuple[Shape, ...],
    walls: tuple[Wall, ...],
    rank: int,
    *arrays: Any,
) -> Plan:
    """The values of the `walls` are arrays, in the slots after the fields'."""
    plan, slots = halo_plan(operation, rank, *arrays), {wall: len(arrays) + k for k, wall in enumerate(walls)}
    fills, copies = [], list(plan.copies)
    for fill in plan.fills:
        target = fill.target
        if (slot := slots.get((target.slot, fill.operand))) is None:
            fills.append(fill)
        else:
            value = Section(slot, (0,) * len(target.origin), tuple(Loop(0, 0, n) for n in target.shape))
            copies.append(Move(rank, value, target, fill.terms))
    plan = replace(plan, copies=tuple(copies), fills=tuple(fills))
    if is_reverse:
        gradients, plan = _wall_gradients(plan, slots, rank), reversed_halo_plan(operation, plan)
        # No drains: the repeat of an interrupted call is known by its sources, so those must last.
        plan = replace(plan, copies=plan.copies + gradients, fills=tuple(Fill(*each) for each in plan.fills))
    listed = {slot for slot, (layout, *_) in enumerate(arrays) if layout.has_ghosts}
    listed |= {own for (slot, _), own in slots.items() if slot in listed}
    return batched(plan, [*batches, *(batches[slot] for slot, _ in walls)], listed)


def _wall_gradients(plan: Plan, slots: dict[Wall, int], rank: int) -> tuple[Move, ...]:
    """A term's value counts with its factor, and with the signs of the terms that follow it."""
    moves = []
    written = [(each.target, each.terms) for each in (*plan.receives, *plan.copies)]
    for target, terms in written + [(each.target, each.terms) for each in plan.fills]:
        for k, term in enumerate(terms):
            if (slot := slots.get((target.slot, term.operand))) is not None:
                weight = term.factor * prod(later.sign for later in terms[k + 1 :])
                moves.append(
                    Move(rank, target, term.cells._replace(slot=slot), (Term(0, 0, weight, target),))
                )
    return tuple(moves)


def _checked(field: HaloTensor, width: object, orthogonal: object) -> _Checked:
    like, dtype = field.like, field.form.dtype
    if not isinstance(like, Array):
        raise TypeError(f"like={like!r}: pass the mw.Array whose layout {field.name} has")
    batch, share = batch_of(field.name, field.form, like), like._share
    tensors: dict[int, WallTensor] = {}
    walls = None
    if field.wall is not None:
        entries = per_axis("wall", field.wall, share.layout.ndim)
        sides = [side for entry in entries for side in per_side("wall", entry)]
        for operand, side in enumerate(sides):
            value = side._value if isinstance(side, PhysicalWall) else side
            if isinstance(value, WallTensor):
                tensors[operand] = value
                sides[operand] = _stand_in(side, value, field, batch, operand // 2)
        walls = list(zip(sides[::2], sides[1::2], strict=True))
    twin = replace(share, padded=np.broadcast_to(np.zeros((), known_to_numpy(dtype)), share.padded.shape))
    _, (options,) = checked_options(REFLECT, [twin], (width, field.periodic, orthogonal, walls, None), False)
    views = profile_views(share.layout, twin.padded, options) if share.nodes.is_member else {}
    wall = tuple((_cast(lo, dtype), _cast(hi, dtype)) for lo, hi in options.wall)
    profiles = {operand: view for operand, view in views.items() if operand not in tensors}
    return _Checked(share, batch, replace(options, dtype=dtype, wall=wall), profiles, tensors)


def _stand_in(side: object, tensor: WallTensor, field: HaloTensor, batch: Shape, axis: int) -> object:
    """For the checks: a wall with zeros in the tensor's place, and without its batch axes."""
    own = field.form.shape[len(batch) :]
    face = *batch, *own[:axis], *own[axis + 1 :]
    wanted = known_to_numpy(field.form.dtype)
    if not is_castable(known_to_numpy(tensor.dtype), wanted):
        raise TypeError(
            f"wall has a tensor of dtype {tensor.dtype}, which is not cast to {field.form.dtype}, "
            f"the dtype of {field.name}; convert it"
        )
    if not isinstance(side, Dirichlet | Neumann):
        if tensor.shape:
            raise ValueError(f"wall has a tensor of shape {tensor.shape}; pass it as mw.Dirichlet(tensor)")
        return 0
    pairs = zip(tensor.shape[::-1], face[::-1], strict=False)
    if len(tensor.shape) > len(face) or any(length not in (1, other) for length, other in pairs):
        raise ValueError(
            f"wall has a tensor of shape {tensor.shape}, which does not broadcast to {face}, the shape of "
            f"{field.name} without axis {axis}; make it from indices(padded=True), and drop that axis"
        )
    profile = np.empty(tensor.shape[max(len(tensor.shape) - len(own) + 1, 0) :], wanted)
    return type(side)(profile, on_point=side._on_point)


def _cast(side: Beyond, dtype: np.dtype[Any]) -> Beyond:
    def cast(value: Constant) -> Constant:
        return (
            value if value.dtype == dtype else Constant(np.array(value.value).astype(dtype).tobytes(), dtype)
        )

    if isinstance(side, Mirror) and isinstance(side.value, Constant):
        return replace(side, value=cast(side.value))
    return cast(side) if isinstance(side, Constant) else side
