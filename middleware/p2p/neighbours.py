"""Mends Open MPI's nonblocking and persistent neighbour all-to-alls on Cartesian communicators.

Where both neighbours along an axis are one rank, they swap the two blocks; we swap them back.
"""

from collections.abc import Callable, Sequence
from functools import cache, wraps
from itertools import accumulate
from typing import Any

import numpy as np
from mpi4py import MPI

from .buffers import parse_buffer


@cache
def _swaps_sides() -> bool:
    ring = MPI.COMM_SELF.Create_cart([1], [True])
    received = np.zeros(2, np.int8)
    ring.Ineighbor_alltoall(np.array([0, 1], np.int8), received).Wait()
    ring.Free()
    return bool(received[0] == 0)


def _order(comm: MPI.Cartcomm) -> list[int] | None:
    """The order in which MPI must be given the receive blocks, if it is not the plain one."""
    dims, periods, _ = comm.Get_topo()
    doubled = [bool(periodic) and length <= 2 for length, periodic in zip(dims, periods, strict=True)]
    if not any(doubled) or not _swaps_sides():
        return None
    return [block ^ doubled[block // 2] for block in range(2 * len(dims))]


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
    native, general = (getattr(MPI.Cartcomm, template.format(each)) for each in (form, form or "v"))

    @wraps(native)
    def call(self: MPI.Cartcomm, sendbuf: Any, recvbuf: Any, *args: Any, **kwargs: Any) -> Any:
        if (order := _order(self)) is None:
            return native(self, sendbuf, recvbuf, *args, **kwargs)
        if form:
            blocks = (_typed_blocks if form == "w" else _uneven_blocks)(recvbuf, len(order))
        else:
            sendbuf, blocks = (
                _even_blocks(sendbuf, len(order), False),
                _even_blocks(recvbuf, len(order), True),
            )
        for k in (1, 2, 3) if form == "w" else (1, 2):
            blocks[k] = _reordered(blocks[k], order)
        return general(self, sendbuf, blocks, *args, **kwargs)

    return call


def mend_all_to_alls(cls: type) -> None:
    for template in "Ineighbor_alltoall{}", "Neighbor_alltoall{}_init":
        for form in "", "v", "w":
            setattr(cls, template.format(form), _mended(template, form))
