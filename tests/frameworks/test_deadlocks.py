"""The last rank skips an adjoint, and waits in another call."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from middleware.adjoint import deadlocks
from middleware.adjoint.maps import REVERSE
from support.derivatives import LEFT, RANK, RIGHT, SIZE
from support.ndarray_functions import ndarray_functions

equal = np.testing.assert_array_equal


@pytest.fixture
def u(comm, monkeypatch):
    monkeypatch.setattr(deadlocks, "SECONDS_UNTIL_STUCK", 0.01)
    return mw.zeros(mw.Template(2 * SIZE, onto=mw.Nodes(comm=comm)), shadow=1, periodic=True)


def adjoint_of(name, u, comm):
    functions, x = ndarray_functions(maps := []), np.ones(4)
    arguments = {"reflect": (u,), "allreduce": (MPI.SUM, comm), "sendrecv": (RIGHT, LEFT, 0, comm)}
    getattr(functions, name)(x, *arguments[name])
    number = maps[0]([x])[1]
    return lambda: maps[0].then(REVERSE)([x], number)[0][0]


@pytest.mark.mpi_ranks(2)
@pytest.mark.parametrize(
    ("name", "other"), [("reflect", "sum"), ("allreduce", "reflect"), ("sendrecv", "sum")]
)
def test_the_adjoint_raises_and_can_be_resumed(u, comm, name, other):
    adjoint = adjoint_of(name, u, comm)
    expected = adjoint()
    with ThreadPoolExecutor() as idle:  # as torch.compile leaves one
        idle.submit(int).result()
        if RANK == 0:
            with pytest.raises(
                TimeoutError, match=rf"(?s)rank 1 stands still in \(.*{other}.*use join\(loss"
            ):
                adjoint()
        getattr(u, other)()
    equal(adjoint(), expected)


@pytest.mark.mpi_ranks(2)
@pytest.mark.skipif(MPI.Query_thread() < MPI.THREAD_MULTIPLE, reason="needs MPI.THREAD_MULTIPLE")
def test_an_adjoint_on_a_thread_may_wait_for_a_call_of_the_main_thread(u, comm, monkeypatch):
    adjoint, has_waited = adjoint_of("sendrecv", u, comm), threading.Event()
    monkeypatch.setattr(deadlocks, "SECONDS_UNTIL_WARNING", 0.2)
    monkeypatch.setattr(deadlocks, "_warn_once", has_waited.set)
    with ThreadPoolExecutor() as pool:
        if RANK == 0:
            (early := pool.submit(adjoint)).add_done_callback(lambda _: has_waited.set())
            has_waited.wait()
        u.sum()
        equal(adjoint() if RANK else early.result(), 1)


@pytest.mark.mpi_ranks(3)
def test_ranks_in_different_calls_may_wait_for_one_that_is_late(u, comm, caplog, monkeypatch):
    """Rank 0 waits for rank 1 in an adjoint, and rank 2 for both in a barrier. Rank 1 answers no probe."""
    monkeypatch.setattr(deadlocks, "SECONDS_UNTIL_WARNING", 0.2)
    deadlocks._warn_once.cache_clear()
    peer = 1 - RANK if RANK < 2 else MPI.PROC_NULL
    ndarray_functions(maps := []).sendrecv(np.ones(1), peer, peer, 0, comm)
    number = maps[0]([np.ones(1)])[1]
    if RANK == 0:
        monkeypatch.setattr(deadlocks, "_warn_once", lambda warn=deadlocks._warn_once: (warn(), tell()))
        tell = cache(lambda: MPI.COMM_WORLD.send(None, 1))
    if RANK == 1:
        MPI.COMM_WORLD.recv(source=0)
    equal(maps[0].then(REVERSE)([np.ones(1)], number)[0][0], RANK < 2)
    mw.barrier(u.nodes)
    assert caplog.text.count("use join(loss, result)") == (RANK == 0)
