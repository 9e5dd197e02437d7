"""Binds a plan to the layout of some arrays: which bytes go into each message, and which stay on the rank.

A binding holds offsets, and no address, peer's channel or state. So all arrays of that layout share it.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from math import prod
from operator import attrgetter
from typing import Any, NamedTuple

from numpy.typing import NDArray

from ..binding.programs import BUFFER, Operation, Program, Step, build_program, can_drain
from ..geometry.cells import Cells
from ..geometry.cutting import shift_stages
from ..geometry.plan import Drain, Loop, Move, Plan, Section, Term
from ..gpu.devices import on_device

Arrays = Sequence[NDArray[Any]]
Profiles = Mapping[tuple[int, int], NDArray[Any]]
"""Arrays that stand for an operand, by the slot of its target and its number."""
Planner = tuple[Any, ...]
"""A function and its arguments, which stand for its plan in the cache."""

_PEER = attrgetter("peer")
STAGE_BYTES = 1 << 18
BYTES_PER_STEP = 1500  # its box, and its move in the plan


class Leg(NamedTuple):
    """One message, with the steps that pack or unpack it."""

    peer: int
    nbytes: int
    is_send: bool
    steps: list[Step]
    program: Program | None


class Binding:
    """Slots number the sources, then the targets, then each target's operands, and then the `profiles`.

    Cells travel in the target's dtype, and one that fills many travels once. Every source is read before
    any target is written; `disjoint` promises that no cell is both, which saves a copy.
    """

    def __init__(
        self,
        plan: Plan | Planner,
        sources: Arrays,
        targets: Arrays,
        adds: bool,
        disjoint: bool,
        profiles: Profiles,
    ) -> None:
        plan = plan if isinstance(plan, Plan) else plan[0](*plan[1:])
        self.plan, self.waits_to_write = plan, adds or not disjoint
        self._sources, self._targets, self._profiles = sources, targets, profiles
        self._adds, self._store = adds, Operation.ADD if adds else Operation.COPY
        self._on_host = not any(map(on_device, (*sources, *targets)))
        # A strided face is beyond the cache before a second pass, so cells are zeroed as they are read.
        self._drained: set[Section] = set()
        if adds and self._on_host:
            zeroed = {fill.target for fill in plan.fills if isinstance(fill, Drain)}
            read = {move.source for move in (*plan.sends, *plan.copies)}
            read -= {move.source for move in plan.copies if move.terms}
            self._drained = {each for each in zeroed & read if can_drain(targets[each.slot].dtype)}
        self.legs: list[Leg] = []
        for is_send, listed in (True, plan.sends), (False, plan.receives):
            for peer, moves in groupby(sorted(listed, key=_PEER), _PEER):
                nbytes, steps = self._through_buffer(moves, is_send)
                if not (is_send or adds):  # the array that was packed last is the likeliest in the cache
                    steps.sort(key=lambda step: -step.target.slot)
                self.legs.append(Leg(peer, nbytes, is_send, steps, build_program(steps)))
        self.staging_bytes = 0
        self.at_start: list[Step] = []
        self.before_unpacking: list[Step] = []
        self.at_end: list[Step] = []
        shifts = not disjoint and not adds and self._shift_in_stages()
        if not shifts:
            self._keep_on_this_rank(disjoint)
        self.programs = [
            build_program(each, shifts) for each in (self.at_start, self.before_unpacking, self.at_end)
        ]
        self.buffer_bytes = self.staging_bytes + sum(leg.nbytes for leg in self.legs)
        self.nbytes = BYTES_PER_STEP * sum(map(len, (plan.sends, plan.receives, plan.copies, plan.fills)))
        self.nbytes += plan.listed_bytes
        del self._sources, self._targets, self._profiles

    def _source(self, section: Section) -> Cells:
        return Cells.of(section, self._sources[section.slot])

    def _target(self, section: Section) -> Cells:
        return Cells.of(section, self._targets[section.slot], len(self._sources))

    def _storing(self, section: Section, source: Cells, terms: Sequence[Term]) -> Step:
        if self._adds and terms:
            return Step(self._target(section), source, self._store, (prod(term.sign for term in terms), 1))
        return self._with_terms(Step(self._target(section), source, self._store), section.slot, terms)

    def _with_terms(self, step: Step, slot: int, terms: Sequence[Term]) -> Step:
        sums = []
        for operand, factor, sign, cells in terms:
            if (profile := self._profiles.get((slot, operand))) is None:
                values = self._number(step.target, operand)
            else:
                place = (
                    len(self._sources) + 2 * len(self._targets) + list(self._profiles).index((slot, operand))
                )
                values = Cells.of(cells._replace(slot=place), profile)
            sums.append(Step(step.target, values, Operation.ADD, (factor, sign)))
        return step._replace(terms=tuple(sums)) if sums else step

    def _number(self, target: Cells, operand: int) -> Cells:
        slot, offset = target.slot + len(self._targets), operand * target.dtype.itemsize
        return Cells(slot, target.dtype, offset, target.shape, (0,) * len(target.shape))

    def _through_buffer(self, moves: Iterable[Move], packs: bool) -> tuple[int, list[Step]]:
        """The bytes that the moves take in a buffer, and the steps that put them in or take them out."""
        nbytes, steps = 0, []
        for _, source, target, terms in moves:
            if not self._adds:  # a repeated cell is sent once
                source = source._replace(
                    loops=tuple(loop if loop.step else Loop(0, 0, 1) for loop in source.loops)
                )
            packed = Cells.packed(BUFFER, self._targets[target.slot].dtype, nbytes, source.shape)
            nbytes += packed.nbytes
            if packs:
                drain = Operation.DRAIN if source in self._drained else Operation.COPY
                steps.append(Step(packed, self._source(source), drain))
            else:
                steps.append(self._storing(target, packed._replace(shape=target.shape), terms))
        return nbytes, steps

    def _keep_on_this_rank(self, disjoint: bool) -> None:
        staged = []
        for move in self.plan.copies:
            source, target = self._sources[move.source.slot], self._targets[move.target.slot]
            if (
                not disjoint
                or (move.source.listed and move.target.listed)
                or on_device(source) != on_device(target)
                or (self._adds and source.dtype != target.dtype)
            ):
                staged.append(move)
                continue
            step = self._storing(move.target, self._source(move.source), move.terms)
            if move.source in self._drained:
                step = step._replace(operation=self._store | Operation.DRAIN)
            (self.at_end if self._adds else self.at_start).append(step)
        self.staging_bytes, packing = self._through_buffer(staged, packs=True)
        self.at_start += packing
        self.at_end += self._through_buffer(staged, packs=False)[1]
        # A fill may cover a source; or a sum's target, if all sources were copied at the start.
        filling = self.before_unpacking if self._adds and not disjoint else self.at_end
        filling += [self._fill(*fill) for fill in self.plan.fills if fill.target not in self._drained]

    def _fill(self, section: Section, operand: int, terms: Sequence[Term]) -> Step:
        target = self._target(section)
        return self._with_terms(Step(target, self._number(target, operand)), section.slot, terms)

    def _shift_in_stages(self) -> bool:
        """A shift within one array needs only one small buffer, if it can go a slab at a time."""
        (array, *_), copies = self._targets, self.plan.copies
        if len(copies) != 1 or array is not self._sources[0] or not self._on_host or self.plan.fills:
            return False
        stages = shift_stages(copies[0], STAGE_BYTES // array.itemsize)
        for stage in stages if len(stages) > 1 else ():
            nbytes, packing = self._through_buffer([stage], packs=True)
            self.before_unpacking += packing + self._through_buffer([stage], packs=False)[1]
            self.staging_bytes = max(self.staging_bytes, nbytes)
        return len(stages) > 1
