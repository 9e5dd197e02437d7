"""Neighbour all-to-alls where one rank is a neighbour more than once."""

import numpy as np
import pytest
from mpi4py import MPI

from middleware.compat.neighbour_order import block_order
from support.requests import HAS_PERSISTENT_COLLECTIVES

pytestmark = pytest.mark.mpi_ranks(1, 2, 4)
TEMPLATES = ["Neighbor_alltoall{}", "Ineighbor_alltoall{}"] + [
    "Neighbor_alltoall{}_init"
] * HAS_PERSISTENT_COLLECTIVES
CALLS = [template.format(form) for template in TEMPLATES for form in ("", "v", "w")]


@pytest.fixture
def grids(comm):
    line, (rows, columns) = comm.size, MPI.Compute_dims(comm.size, 2)
    shapes = [([line], "p"), ([rows, columns], "pp"), ([1, line, 1], "ppp"), ([1, 1, line, 1], "p--p")]
    made = [comm.Create_cart(dims, [kind == "p" for kind in kinds]) for dims, kinds in shapes]
    yield made
    for cart in made:
        cart.Free()


def due(cart):
    """Block k of rank r holds 100 r + k."""
    peers = [peer for axis in range(cart.ndim) for peer in cart.Shift(axis, 1)]
    return [-1 if peer == MPI.PROC_NULL else 100 * peer + (k ^ 1) for k, peer in enumerate(peers)]


def exchanged(cart, call):
    blocks = 2 * cart.ndim
    sent, received = np.arange(blocks) + 100.0 * cart.rank, np.full(blocks, -1.0)
    layout = [MPI.DOUBLE]
    if "alltoallw" in call:
        layout = [[1] * blocks, range(0, 8 * blocks, 8), layout * blocks]
    if request := getattr(cart, call)([sent, *layout], [received, *layout]):
        if call.endswith("_init"):
            request.Start()
        request.Wait()
        request.free()
    return received.tolist()


@pytest.mark.parametrize("call", CALLS)
def test_blocks_arrive_on_their_side(grids, call):
    for cart in grids:
        assert exchanged(cart, call) == due(cart), cart.Get_topo()


@pytest.mark.parametrize("call", CALLS)
def test_one_rank_alone_shows_whether_mpi_is_wrong(grids, call):
    for cart in grids:
        assert (exchanged(MPI.Cartcomm(cart), call) == due(cart)) == (block_order(cart, call) is None)


def test_objects_of_unequal_sizes_arrive_on_their_side(grids):
    for cart in grids:
        sent = [[100 * cart.rank + k] * (k + 1) for k in range(2 * cart.ndim)]
        assert cart.neighbor_alltoall(sent) == [None if n < 0 else [n] * (n % 100 + 1) for n in due(cart)]
        assert cart.neighbor_alltoall(None) == [None] * len(sent)
        with pytest.raises(ValueError, match="items"):
            cart.neighbor_alltoall(sent[1:])
