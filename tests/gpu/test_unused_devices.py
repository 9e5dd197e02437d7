"""A rank on GPU 1 makes no context on GPU 0, where every thread starts."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from middleware.gpu.devices import to_host
from middleware.testing import assert_array_equal
from support.gpu.torch import Tensor, torch_with

pytestmark = pytest.mark.mpi_ranks(2)
SHAPE = (4 * MPI.COMM_WORLD.size, 3)


def in_a_new_thread(call):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call).result()


def test_no_call_touches_another_gpu(simulated, either_route, mpi_tmp_path, monkeypatch):
    gc.collect()  # what earlier tests left on GPU 0
    simulated.cuda._as_at_start()
    u, v = (mw.zeros(SHAPE, dtype, shadow=1, device="cuda:1") for dtype in ("f8", "f4"))
    stream = simulated.cuda.Stream()
    tape, tangent, path = mw.Tape(), mw.Tangent(), mpi_tmp_path / "u.npy"
    requests = [mw.reflect_init(u, v, periodic=True), mw.gmove_init(v, u[0])]
    slabs = mw.partitioned_reflect_init(u, 1, periodic=True)
    for call in [
        lambda: mw.zeros(mw.Template(SHAPE, onto=mw.Nodes()[:1]), device=1),
        lambda: mw.Array(u.template, 1, u.padded, device="cuda:1"),
        lambda: mw.Array.from_local(Tensor(u.padded), 1),
        lambda: setattr(u, "local", np.ones(u.local_shape)),
        lambda: u.reflect(wall=3),
        lambda: u.reflect(wall=3),
        lambda: u.reduce_shadow(periodic=True, async_id=1),
        lambda: mw.wait_async(1),
        lambda: mw.gmove(v[::-1], u),
        lambda: mw.gmove(u, 2),
        lambda: mw.Prequest.Startall(requests[:1]),
        lambda: requests[0].Wait(),
        lambda: requests[1].Start(),
        lambda: requests[1].Wait(),
        slabs.Start,
        lambda: slabs.Pready(0),
        slabs.Wait,
        slabs.Free,
        lambda: u.scatter(u.gather()),
        lambda: u.save(path),
        lambda: u.load(path),
        lambda: mw.bcast(mw.reduction(u.local)),
        lambda: tape.reflect(tape.active(u), periodic=True),
        lambda: tape.gmove(tape.active(v), tape.active(u)),
        tape.reverse,
        tape.zero_adjoints,
        lambda: tangent.reflect(tangent.active(u)),
        lambda: assert_array_equal(u, np.full(SHAPE, 2 * u.nodes.size)),
        tape.clear,
        requests.clear,
        gc.collect,
    ]:
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, "torch", torch_with(stream))
            in_a_new_thread(call)
        assert simulated.cuda.contexts == {1}, getattr(call, "__code__", call)


def test_a_thread_that_uses_another_gpu_keeps_it(simulated):
    mine = simulated.zeros((3,))
    u = mw.zeros(SHAPE, shadow=1, device="cuda:1")
    u.reflect(wall=1)
    with pytest.raises(ValueError, match="broadcast"):
        u.local = np.zeros(7)
    mine[...] = 1
    assert to_host(u.padded).any() and simulated.cuda.runtime.getDevice() == 0
