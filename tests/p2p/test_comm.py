import numpy as np
import pytest
from mpi4py import MPI
from mpi4py.util import pkl5

import middleware as mw

pytestmark = pytest.mark.mpi_ranks(1, 2, 4)

MAKERS = {
    "Dup": (lambda c: c.Dup(), MPI.Intracomm),
    "Clone": (lambda c: c.Clone(), MPI.Intracomm),
    "Dup_with_info": (lambda c: c.Dup_with_info(MPI.INFO_ENV), MPI.Intracomm),
    "Split": (lambda c: c.Split(c.rank % 2, key=-c.rank), MPI.Intracomm),
    "Split_type": (lambda c: c.Split_type(MPI.COMM_TYPE_SHARED), MPI.Intracomm),
    "Create": (lambda c: c.Create(c.group), MPI.Intracomm),
    "Create_group": (lambda c: c.Create_group(c.group), MPI.Intracomm),
    "Create_cart": (lambda c: c.Create_cart([c.size], periods=[True]), MPI.Cartcomm),
    "cart Dup": (lambda c: c.Create_cart([c.size]).Dup(), MPI.Cartcomm),
    "Sub": (lambda c: c.Create_cart([c.size, 1]).Sub([True, False]), MPI.Cartcomm),
    "wrapped cart": (lambda c: mw.Comm(MPI.COMM_WORLD.Create_cart([c.size])), MPI.Cartcomm),
    "Create_graph": (lambda c: c.Create_graph(range(1, c.size + 1), range(c.size)), MPI.Graphcomm),
    "adjacent": (lambda c: c.Create_dist_graph_adjacent([c.rank], [c.rank]), MPI.Distgraphcomm),
}


@pytest.mark.parametrize("name", MAKERS)
def test_new_communicators_are_wrapped_and_ready_for_local_calls(name):
    make, kind = MAKERS[name]
    made = make(mw.Comm(MPI.COMM_WORLD))
    assert isinstance(made, mw.Comm) and isinstance(made, kind)
    if made.rank == 0:
        assert made._context.size == made.size
    assert made.allreduce(1) == made.size
    made.Free()
    assert made == MPI.COMM_NULL


def test_it_is_the_same_communicator():
    comm = mw.Comm(MPI.COMM_WORLD)
    assert comm == MPI.COMM_WORLD and comm.handle == MPI.COMM_WORLD.handle
    assert pkl5.Intracomm(comm).bcast(np.arange(3)).tolist() == [0, 1, 2]
    assert comm.Create_cart([comm.size], [True]).Shift(0, 1)[1] == (comm.rank + 1) % comm.size


def test_ranks_left_out_get_a_null_communicator():
    comm = mw.Comm(MPI.COMM_WORLD)
    for made in comm.Split(MPI.UNDEFINED if comm.rank else 0), comm.Create_cart([1]):
        assert isinstance(made, mw.Comm)
        assert (made == MPI.COMM_NULL) == (not made) == (comm.rank > 0)
        made.free()
    assert not mw.Comm(MPI.COMM_NULL)


def test_only_communicators_are_wrapped():
    with pytest.raises(TypeError, match="comm=3"):
        mw.Comm(3)
