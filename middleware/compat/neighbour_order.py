"""Finds where a neighbour all-to-all puts its blocks when one rank is a neighbour more than once.

That happens along a periodic axis of one or two ranks. Open MPI swaps the two sides in its nonblocking and
persistent calls, Intel MPI in all, and MPICH up to 4.0 in the v and w forms. That MPICH's plain form mixes up
two axes of one rank.
"""

import threading
from functools import cache

import numpy as np
from mpi4py import MPI

from .world import free, world

_tori: dict[int, MPI.Cartcomm] = {}  # of only this rank, by their number of axes
_lock = threading.RLock()


def block_order(comm: MPI.Cartcomm, call: str) -> list[int] | None:
    """The order in which mpi4py's `call` must be given the receive blocks, if not the plain one. Local."""
    order = list(range(2 * comm.Get_dim()))
    for axes in axes_by_neighbour(comm):
        blocks = [2 * axis + side for axis in axes for side in (0, 1)]
        for block, arrival in zip(blocks, _arrivals(call, len(axes)), strict=True):
            order[block] = blocks[arrival]
    return None if order == sorted(order) else order


def axes_by_neighbour(comm: MPI.Cartcomm) -> list[list[int]]:
    """For each rank that is a neighbour more than once, the axes along which it is."""
    dims, periods, _ = comm.Get_topo()
    pairs, singles = (
        [axis for axis, n in enumerate(dims) if n == length and periods[axis]] for length in (2, 1)
    )
    return [axes for axes in (singles, *([axis] for axis in pairs)) if axes]


def torus(axes: int) -> MPI.Cartcomm:
    """Where the calls are tried. Once it is made, `block_order` needs no new communicator. Local."""
    with _lock:
        if axes not in _tori:
            _tori[axes] = world.alone.Create_cart([1] * axes, [True] * axes)
        return _tori[axes]


def free_tori() -> None:
    while _tori:
        _tori.popitem()[1].Free()


@cache
def _arrivals(call: str, axes: int) -> list[int]:
    """For each block, the one whose data it gets, on a torus of only this rank."""
    blocks = 2 * axes
    sent, received = np.arange(blocks, dtype=np.int8) ^ 1, np.zeros(blocks, np.int8)
    layout = [[1] * blocks, range(blocks), [MPI.INT8_T] * blocks] if "alltoallw" in call else [MPI.INT8_T]
    with _lock:
        if request := getattr(torus(axes), call)([sent, *layout], [received, *layout]):
            if isinstance(request, MPI.Prequest):
                request.Start()
            request.Wait()
            free(request)
    return [int(block) for block in received]
