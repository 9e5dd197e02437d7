"""Partitioned transfers whose buffers are on a GPU."""

import gc
import sys
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from middleware.p2p.partitioned import gpu_staging
from middleware.p2p.partitioned.send import Send
from middleware.requests.settings import settings
from support.gpu import cupy as stand_in
from support.partitioned import ROUNDS, UNSET, values
from support.requests import raises_mpi

pytestmark = pytest.mark.mpi_ranks(1, 2)

LENGTH = 24 * 50


@pytest.fixture
def cupy(cupy, monkeypatch):
    """The stand-in's arrays get the interface that mpi4py reads. It has no lock, so no thread may sweep."""
    if cupy is stand_in:
        interface = property(lambda array: array._cells.__array_interface__)
        monkeypatch.setattr(cupy.ndarray, "__cuda_array_interface__", interface, raising=False)
        monkeypatch.setattr(Send, "_watch", lambda _: None)
    return cupy


@pytest.fixture
def route(either_route, monkeypatch):
    chosen = replace(settings(), gpu_aware_mpi=either_route == "direct")
    monkeypatch.setattr(gpu_staging, "settings", lambda: chosen)


def on_host(array):
    return array if isinstance(array, np.ndarray) else array.get()


def ends(comm, sent, send_parts, received, receive_parts, aggregate=0):
    """From the first rank to the last."""
    last, info = comm.size - 1, MPI.Info.Create({"aggregate": str(aggregate)})
    send = comm.Psend_init(sent, send_parts, last if comm.rank == 0 else MPI.PROC_NULL, 2, info)
    info.Free()
    return send, comm.Precv_init(received, receive_parts, 0 if comm.rank == last else MPI.PROC_NULL, 2)


@pytest.mark.parametrize("places", ["gpu gpu", "gpu host", "host gpu"])
@pytest.mark.parametrize("seed", range(3))
def test_partitions_follow_the_work_that_is_queued(comm, cupy, route, places, seed):
    """Nothing is waited for here: each partition is filled, and each round's data is read, on a stream."""
    rng, (ours, theirs) = np.random.default_rng(seed), [cupy if p == "gpu" else np for p in places.split()]
    send_parts, receive_parts = map(int, rng.choice([1, 2, 3, 8, 12], 2))
    sent, received = ours.zeros((send_parts, LENGTH // send_parts)), theirs.zeros((LENGTH,))
    history = theirs.zeros((len(ROUNDS), LENGTH))
    cupy.cuda.get_current_stream().synchronize()
    send, receive = ends(comm, sent, send_parts, received, receive_parts, [0, 2000, 10**6][seed])
    with send, receive, cupy.cuda.Stream(non_blocking=True):
        for round in ROUNDS:
            received[...] = UNSET
            mw.Prequest.Startall([receive, send])
            for k in rng.permutation(send_parts):
                sent[k] = ours.asarray(values(LENGTH, round).reshape(send_parts, -1)[k])
                send.Pready(k) if round % 2 else send.Pready_list([k])
                if rng.random() < 0.2:
                    send.Get_status()  # splits a group
            each = LENGTH // receive_parts
            for k in receive.arrivals():
                history[round - 1, k * each : (k + 1) * each] = received[k * each : (k + 1) * each]
            mw.Request.Waitall([receive, send])
            sent[...] = np.nan
        if comm.rank == comm.size - 1:
            assert np.array_equal(on_host(history), [values(LENGTH, round) for round in ROUNDS])


DATATYPES = {
    "column": lambda: MPI.DOUBLE.Create_vector(3, 1, 2).Create_resized(0, 8 * 80),
    "scrambled": lambda: MPI.DOUBLE.Create_indexed([2, 1, 3], [70, 5, 33]).Create_resized(0, 8 * 80),
    "contiguous": lambda: MPI.DOUBLE.Create_contiguous(80),
}


@pytest.mark.parametrize("name", DATATYPES)
def test_a_datatype_moves_what_it_does_on_the_host(comm, cupy, name):
    datatype, whole = DATATYPES[name]().Commit(), np.arange(8.0 * 80)
    expected = np.full_like(whole, UNSET)
    MPI.COMM_SELF.Sendrecv([whole, 6, datatype], 0, recvbuf=[expected[80:], 6, datatype])
    sent, received = cupy.asarray(whole), cupy.zeros(whole.shape)
    send, receive = ends(comm, [sent, 2, datatype], 3, [received, (3, 1), datatype], 2)
    datatype.Free()
    with send, receive:
        for _ in range(2):
            received[...] = UNSET
            mw.Prequest.Startall([receive, send])
            send.Pready_range(0, 2)
            mw.Request.Waitall([receive, send])
            assert comm.rank < comm.size - 1 or np.array_equal(received.get(), expected)


def test_only_the_gpu_of_the_buffer_is_used(comm, simulated, cupy):
    with cupy.cuda.Device(1):
        sent, received = cupy.asarray(np.arange(4.0)), cupy.zeros((4,))
    cupy.cuda._as_at_start()
    send, receive = ends(comm, sent, 2, received, 1)
    with send, receive:
        mw.Prequest.Startall([receive, send])
        send.Pready_range(0, 1)
        mw.Request.Waitall([receive, send])
    assert cupy.cuda.contexts == {1}
    assert comm.rank < comm.size - 1 or received.get().tolist() == [0, 1, 2, 3]


def test_bad_input_writes_nothing(comm, cupy, monkeypatch):
    received = cupy.zeros((4,))
    send, receive = ends(comm, cupy.asarray(np.ones(8)), 2, received, 2)
    with send, receive:
        with raises_mpi(MPI.ERR_REQUEST, "Start it first"):
            send.Pready(0)
        mw.Prequest.Startall([receive, send])
        send.Pready_range(0, 1)
        for request, is_linked in (send, comm.rank == 0), (receive, comm.rank == comm.size - 1):
            with raises_mpi(MPI.ERR_TRUNCATE) if is_linked else nullcontext():
                request.Wait()
    assert not received.get().any()
    with pytest.raises(ValueError, match="do not divide into 3"):
        comm.Precv_init(received, 3, 0, 0)
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(ImportError, match="need CuPy"):
        comm.Precv_init(received, 2, 0, 0)


@pytest.mark.mpi_ranks(1)
def test_a_request_may_be_collected_after_cupy_has_left_the_modules(comm, cupy, monkeypatch):
    send, lost = comm.Psend_init(cupy.zeros((4,)), 2, 0), []
    monkeypatch.delitem(sys.modules, "cupy")
    monkeypatch.setattr(sys, "unraisablehook", lost.append)
    del send
    gc.collect()
    assert not lost
