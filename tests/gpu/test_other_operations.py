"""What has no kernel of its own takes a GPU array through the host, or refuses it."""

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from middleware.gpu.devices import assign
from middleware.testing import assert_array_equal
from support.assignments import numbered

WORLD = MPI.COMM_WORLD
pytestmark = [pytest.mark.mpi_ranks(1, 2), pytest.mark.usefixtures("cupy")]


def test_checkpoints(mpi_tmp_path):
    whole, path = numbered((7, 5)), mpi_tmp_path / "u.npy"
    u, v = mw.zeros(whole.shape, shadow=1, device="cuda"), mw.zeros(whole.shape, order="F", device="cuda")
    u.scatter(whole)
    u.save(path)
    np.testing.assert_array_equal(np.load(path), whole)
    v.load(path)
    assert_array_equal(v, whole)


def test_reductions_and_broadcasts_work_in_place(cupy):
    last = WORLD.size - 1
    a, cell = cupy.asarray(np.full(4, WORLD.rank + 1.0)), cupy.asarray(np.array(WORLD.rank))
    assert mw.bcast(a, last) is a and a.get().tolist() == [WORLD.size] * 4
    mw.reduction(a[::2])
    assert a.get().tolist() == [WORLD.size**2, WORLD.size] * 2
    value, location = mw.reduction(cell, "firstmax", location=np.array(10 * WORLD.rank))
    assert value is cell and (cell.get(), location) == (last, 10 * last)
    for call in mw.bcast, mw.reduction:
        with pytest.raises(TypeError, match=r"an async \w+ cannot use an array on a GPU"):
            call(a, async_id=1)


def test_expose_is_refused_on_every_rank():
    u = mw.zeros((4,), device="cpu" if WORLD.rank else "cuda")
    with pytest.raises(TypeError, match="expose cannot use an array on a GPU"):
        u.expose()


@pytest.mark.mpi_ranks(2)
def test_one_sided_moves_reach_a_host_array():
    nodes = mw.Nodes()
    far, near = mw.zeros((6,)), mw.zeros(mw.Template((6,), onto=nodes[:1]), device="cuda")
    far.scatter(numbered((6,)))
    far.expose()
    with mw.task(nodes[:1]) as executing:
        if executing:
            mw.gmove(near, far, mode="in")
            mw.gmove(far[::-1], near, mode="out")
    mw.barrier()
    assert_array_equal(far, numbered((6,))[::-1])


def test_coarrays_refuse_values_on_a_gpu(cupy):
    a = mw.Coarray((3,))
    with pytest.raises(TypeError, match="conversion to a NumPy array"):
        a[(WORLD.rank + 1) % WORLD.size][...] = cupy.zeros((3,))
    a.free()


def test_a_partitioned_reflect_sends_each_slab_as_it_is_marked():
    u, v = (mw.zeros((4 * WORLD.size, 3), shadow=1, device=device) for device in ("cuda", "cpu"))
    with mw.partitioned_reflect_init(u, 2, periodic=True) as request:
        for turn in range(2):
            v.padded = numbered(v.padded.shape, 100 * WORLD.rank + turn)
            v.reflect(periodic=True)
            request.Start()
            for k in 1, 0:
                assign(u.local[request.slabs[k]], v.local[request.slabs[k]])
                request.Pready(k)
            request.Wait()
            np.testing.assert_array_equal(u.padded.get(), v.padded)
