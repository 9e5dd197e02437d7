"""Programs from moves `(target, source)`, whose ends are `(array, section)`, or None for the buffer."""

from middleware.binding import _core
from middleware.binding.programs import BUFFER, Operation, Step
from middleware.geometry.cells import Cells

COPY, ADD, DRAIN = Operation.COPY, Operation.ADD, Operation.DRAIN


def lowered(moves, operation=COPY):
    """The steps, and the arrays in the order of their slots."""
    arrays = {id(end[0]): end[0] for ends in moves for end in ends if end}
    steps, used = [], 0
    for ends in moves:
        cells = [end and Cells.of(end[1], end[0], list(arrays).index(id(end[0]))) for end in ends]
        if None in cells:
            other = cells[0] or cells[1]
            cells[cells.index(None)] = Cells.packed(BUFFER, other.dtype, used, other.shape)
            used += other.nbytes
        steps.append(Step(*cells, operation))
    return steps, tuple(arrays.values())


def on_host(build, moves, operation=COPY, buffer=None):
    steps, arrays = lowered(moves, operation)
    build(steps)(bytearray() if buffer is None else buffer, _core.Work(arrays, 0, 0))
