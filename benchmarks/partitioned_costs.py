"""Partitioned transfers: the gain of sending early, the cost per partition, and what init and free leave.

mpiexec -n 2 python partitioned_costs.py
"""

import gc
import resource
import sys
import time
from collections.abc import Callable

import numpy as np
from mpi4py import MPI
from timing import WORLD, race, repeat, show

import middleware as mw
from middleware.p2p.partitioned.link import link_to

COMM = mw.Comm(WORLD.Dup())
SENDER = WORLD.rank == 0
EMPTY = np.empty(0)


def init(data: np.ndarray, parts: int, tag: int = 0) -> mw.Prequest:
    return COMM.Psend_init(data, parts, 1, tag) if SENDER else COMM.Precv_init(data, parts, 0, tag)


def reply() -> None:
    WORLD.Recv(EMPTY, 1, 99) if SENDER else WORLD.Send(EMPTY, 0, 99)


def require(right: bool) -> None:
    if not WORLD.allreduce(right, MPI.LAND):
        sys.exit("wrong data")


def early_sending(kib: int, parts: int) -> None:
    """The sender takes a sine of each partition, and the receiver an arcsine."""
    angles = np.linspace(0, 1, kib * 128).reshape(parts, -1)
    data, result = np.zeros_like(angles), np.zeros_like(angles)
    request = init(data, parts)

    def at_the_end() -> None:
        if SENDER:
            WORLD.Send(np.sin(angles, out=data), 1, 1)
        else:
            WORLD.Recv(data, 0, 1)
            np.arcsin(data, out=result)
        reply()

    def early() -> None:
        request.Start()
        for k in range(parts) if SENDER else request.arrivals():
            if SENDER:
                np.sin(angles[k], out=data[k])
                request.Pready(k)
            else:
                np.arcsin(data[k], out=result[k])
        request.Wait()
        reply()

    late_us, early_us = race({"late": repeat(at_the_end), "early": repeat(early)}, batches=11).values()
    data[...] = result[...] = 0
    early()
    require(SENDER or np.allclose(result, angles))
    request.Free()
    show(kib, parts, late_us, early_us, late_us / early_us)


def cost_per_partition(parts: int) -> None:
    data = np.arange(float(parts)) * SENDER
    request = init(data, parts)

    def marking(order: list[int]) -> Callable[[], None]:
        def one_round() -> None:
            request.Start()
            for k in order if SENDER else ():
                request.Pready(k)
            request.Wait()
            reply()

        return one_round

    in_order = marking(list(range(parts)))
    shuffled = marking(np.random.default_rng(0).permutation(parts).tolist())
    WORLD.Barrier()
    began = time.perf_counter()
    in_order()
    first = 1e6 * (time.perf_counter() - began)
    micros = race({"in order": repeat(in_order), "shuffled": repeat(shuffled)}, batches=7)
    require(np.array_equal(data, np.arange(parts)))
    request.Free()
    show(parts, *(1e3 * each / parts for each in (first, *micros.values())))


def cycles(count: int) -> None:
    data, link = np.zeros(64), link_to(COMM._context, 1 - WORLD.rank)
    began = time.perf_counter()
    for tag in range(count):
        with init(data, 4, tag) as request:
            request.Start()
            if SENDER:
                request.Pready_range(0, 3)
            request.Wait()
    micros = 1e6 * (time.perf_counter() - began) / count
    gc.collect()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    show(
        count,
        micros,
        *(
            WORLD.allreduce(x, MPI.MAX)
            for x in (sys.getallocatedblocks(), peak, len(link._tags) - link.tags_left)
        ),
    )


def main() -> None:
    show("cycles", "us/cycle", "objects", "peak KiB", "tags in use")
    for count in 1000, 10000, 10000:
        cycles(count)
    show("\nns/partition", "first round", "in order", "shuffled")
    for parts in 256, 4096, 65536:
        cost_per_partition(parts)
    show("\nus/round KiB", "partitions", "at the end", "early", "gain")
    for kib in 256, 8192:
        early_sending(kib, 16)


if __name__ == "__main__":
    main()
