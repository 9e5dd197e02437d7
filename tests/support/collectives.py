"""Checks collectives on any number of ranks. As a program: on one host, two hosts, and hosts of three."""

import numpy as np
from mpi4py import MPI

import middleware as mw
from middleware.transfer import hosts

RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
equal = np.testing.assert_array_equal


def values_of(rank, count):
    return np.random.default_rng(rank).standard_normal(count) * 10.0 ** (rank % 5)


def check_collectives(nodes):
    for count in 0, 1, 3, 2048, 2049, 20_003 + 80_000 * (SIZE < 5):
        mine, total = values_of(RANK, count), sum(values_of(rank, count) for rank in range(SIZE))
        later = mine.copy()
        mw.reduction(later, on=nodes, async_id=1)
        np.testing.assert_allclose(mw.reduction(mine, on=nodes), total, atol=1e-9)
        mw.wait_async(1)
        np.testing.assert_allclose(later, total, atol=1e-9)
        equal(mw.bcast(mine.copy(), SIZE - 1, nodes), mine)
    total = mw.reduction(values_of(RANK, 1).item(), on=nodes)
    assert mw.bcast(total, SIZE // 2, nodes) == total
    assert mw.reduction((RANK, -0.5 * RANK), "max", nodes) == (SIZE - 1, 0)
    mw.barrier(nodes)


if __name__ == "__main__":
    for host in 0, 2 * RANK // (SIZE + 1), RANK // 3:
        hosts.host_id = lambda host=host: 1 + 2 * host
        check_collectives(mw.Nodes(comm=MPI.COMM_WORLD.Dup()))
    print("right", flush=True)
