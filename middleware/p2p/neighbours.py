"""Gives a Cartesian communicator's neighbour all-to-alls their blocks in the order that this MPI needs."""

from collections.abc import Callable, Sequence
from functools import partial, wraps
from itertools import accumulate
from typing import Any

import numpy as np
from mpi4py import MPI

from ..compat.neighbour_order import axes_by_neighbour, block_order, free_tori, torus
from ..context.agreement import agreeing
from ..context.context import Context
from ..context.reclaiming import naming_the_limit, with_room
from ..requests.lifetime import require_mpi
from ..requests.shutdown import Stage, at_shutdown
from .buffers import parse_buffer


def make_tori(comm: MPI.Cartcomm) -> None:
    """Ahead of the all-to-alls, in which a rank at MPI's limit would fail alone. Local."""
    for axes in axes_by_neighbour(comm):
        with_room(partial(torus, len(axes)), None)


def make_tori_together(context: Context) -> None:
    """A service of a Cartesian communicator's context, whose duplicate has the same topology."""
    comm = MPI.Cartcomm(context.channel.comm)
    if axes_by_neighbour(comm):
        with agreeing(context.channel.comm, "wrapping a Cartesian communicator"):
            make_tori(comm)


def _order(comm: MPI.Cartcomm, call: str) -> list[int] | None:
    require_mpi(call)
    with naming_the_limit():
        return block_order(comm, call)


def _even_blocks(spec: Any, blocks: int, writable: bool) -> list[Any]:
    """An all-to-all's buffer, as the v form takes it."""
    buffer = parse_buffer(spec, writable, blocks, "recvbuf" if writable else "sendbuf")
    count = buffer.count // blocks
    return [buffer.memory, [count] * blocks, [count * k for k in range(blocks)], buffer.datatype]


def _uneven_blocks(spec: Any, blocks: int) -> list[Any]:
    """The v form's buffer, with its counts and displacements spelled out."""
    data, *rest = spec if isinstance(spec, list | tuple) else [spec]
    datatype = rest.pop() if len(rest) > 1 or (rest and isinstance(rest[0], MPI.Datatype | str)) else None
    if len(rest) == 1 and isinstance(rest[0], tuple):
        rest = list(rest[0])
    counts, displacements = (*rest, None, None)[:2]
    if counts is None:
        each, more = divmod(parse_buffer(data if datatype is None else [data, datatype], True).count, blocks)
        counts = [each + (k < more) for k in range(blocks)]
    elif np.ndim(counts) == 0:
        counts = [counts] * blocks
    if displacements is None:
        displacements = list(accumulate(counts, initial=0))[:-1]
    elif np.ndim(displacements) == 0:
        displacements = [displacements * k for k in range(blocks)]
    return [data, counts, displacements, datatype]


def _typed_blocks(spec: Any, blocks: int) -> list[Any]:
    """The same for the w form."""
    data, *rest, datatypes = spec
    counts, displacements = (rest[0] if len(rest) == 1 else rest) or ([1] * blocks, [0] * blocks)
    return [data, counts, displacements, list(datatypes)]


def _reordered(items: Sequence[Any], order: list[int]) -> list[Any]:
    if len(items) != len(order):
        raise ValueError(
            f"recvbuf describes {len(items)} blocks: pass one for each of {len(order)} neighbours"
        )
    return [items[k] for k in order]


def _mended(template: str, form: str) -> Callable[..., Any]:
    name, general = template.format(form), template.format(form or "v")
    native = getattr(MPI.Cartcomm, name)

    @wraps(native)
    def call(self: MPI.Cartcomm, sendbuf: Any, recvbuf: Any, *args: Any, **kwargs: Any) -> Any:
        if (order := _order(self, name)) is None:
            return native(self, sendbuf, recvbuf, *args, **kwargs)
        if form:
            blocks = (_typed_blocks if form == "w" else _uneven_blocks)(recvbuf, len(order))
        else:  # only the v form can be given an order, and it may need another
            order = _order(self, general) or sorted(order)
            sendbuf, blocks = (
                _even_blocks(sendbuf, len(order), False),
                _even_blocks(recvbuf, len(order), True),
            )
        for k in (1, 2, 3) if form == "w" else (1, 2):
            blocks[k] = _reordered(blocks[k], order)
        return getattr(MPI.Cartcomm, general)(self, sendbuf, blocks, *args, **kwargs)

    call.__doc__ = f"As mpi4py's `{name}`. Collective over the communicator."
    return call


def neighbor_alltoall(self: MPI.Cartcomm, sendobj: Any) -> list[Any]:
    """As mpi4py's `neighbor_alltoall`. Collective over the communicator."""
    if not (_order(self, "Neighbor_alltoall") or _order(self, "Neighbor_alltoallv")):  # which mpi4py calls
        return MPI.Cartcomm.neighbor_alltoall(self, sendobj)
    items = [None] * self.outdegree if sendobj is None else list(sendobj)
    if len(items) != self.outdegree:
        raise ValueError(f"sendobj has {len(items)} items: pass one for each of {self.outdegree} neighbours")
    return [theirs and theirs[block ^ 1] for block, theirs in enumerate(self.neighbor_allgather(items))]


def mend_all_to_alls(cls: Any) -> None:
    cls.neighbor_alltoall = neighbor_alltoall
    for template in "Neighbor_alltoall{}", "Ineighbor_alltoall{}", "Neighbor_alltoall{}_init":
        for form in "", "v", "w":
            setattr(cls, template.format(form), _mended(template, form))


at_shutdown(Stage.MEET, free_tori)
