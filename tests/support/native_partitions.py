"""Programs with MPI's own partitioned calls: `mpiexec -n 2 python -m support.native_partitions NAME`.

They are jobs of their own, since Open MPI's first such call involves all ranks, and its last leaves state.
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw

from .coupled import exchange_partitions
from .gpu import cupy
from .partitioned import ROUNDS, UNSET, Transfer, values
from .requests import envelope, raises_mpi

COMM = mw.Comm(MPI.COMM_WORLD, local=True)


def beside_c():
    """The numbers are those of peer.c. The data lies in every other double."""
    length, odd = 24 * 2000, MPI.DOUBLE.Create_resized(0, 16).Commit()
    data = np.full((length, 2), UNSET)
    init, parts = (COMM.Precv_init, 3) if COMM.rank else (COMM.Psend_init, 6)
    with init([data, odd], parts, 2, 7) as request:
        for round in range(5):
            request.Start()
            if COMM.rank == 0:
                for k in reversed(range(parts)):
                    assert not request.Test()
                    data.reshape(parts, -1, 2)[k, :, 0] = values(length, round).reshape(parts, -1)[k]
                    request.Pready(k)
                request.Wait()
                data[:, 0] = np.nan
            else:
                while not request.Parrived(0):
                    pass
                assert np.array_equal(data[: length // parts, 0], -values(length, round)[: length // parts])
                request.Wait(status := MPI.Status())
                assert np.array_equal(data[:, 0], -values(length, round)) and (data[:, 1] == UNSET).all()
                assert envelope(status) == (2, 7, 8 * length)
                COMM.Send(b"", 2, 8)
    odd.Free()


def pitfalls():
    for seed in range(3):
        exchange_partitions(COMM, seed=seed)
    alone = mw.Comm(MPI.COMM_SELF, local=True)
    between = mw.Comm(alone.Create_intercomm(0, COMM, 1 - COMM.rank), local=True)
    exchange_partitions(between, COMM.rank)
    between.Free()
    with Transfer(8, 2, comm=(copy := COMM.Dup())) as t:
        t.comm = COMM
        copy.Free()
        t.run(2)
    for case in _threads, _early_data, _freed_unused, _misuse, _unequal_totals, _nothing_to_send, _on_a_gpu:
        case()
        COMM.Barrier()


def _threads():
    with Transfer(160_000, 16, 5, comm=COMM) as t, ThreadPoolExecutor(4) as pool:
        for _ in range(20):
            t.start()
            marking = [pool.submit(t.ready, [k]) for k in range(16)]
            t.finish()
            assert not any(each.exception() for each in marking)


def _early_data():
    with Transfer(8, 2, comm=COMM) as t:
        if t.send:
            t.start()
            t.ready()
        for _ in range(20):
            COMM.Barrier()
            time.sleep(0.001)
        if t.receive:
            assert (t.target == UNSET).all()
            t.start()
        t.finish()


def _freed_unused():
    with Transfer(8, 2, comm=COMM):
        COMM.Barrier()
    with Transfer(8, 2, comm=COMM) as t:
        t.run(2)


def _misuse():
    with Transfer(8, 4, comm=COMM) as t:
        for _ in ROUNDS:
            with raises_mpi(MPI.ERR_REQUEST):
                t.requests[0].Pready(0)
            t.start()
            t.ready([1])
            if t.send:
                with raises_mpi(MPI.ERR_REQUEST, "twice"):
                    t.send.Pready_list([0, 1])
                with pytest.raises(IndexError, match="partition=4"):
                    t.send.Pready(4)
                assert "waiting for rank 1, with 3 of 4 partitions not ready" in str(t.send)
            for refused in t.requests[0].Free, t.requests[0].Start, t.requests[0].Cancel:
                with raises_mpi(MPI.ERR_REQUEST):
                    refused()
            t.ready([0, 2, 3])
            t.finish()
    with pytest.raises(ValueError, match="wildcard"):
        COMM.Precv_init(np.zeros(2), 2)


def _unequal_totals():
    for sent, room in (8, 16), (16, 8), (400_000, 8):
        data = np.full(32 if COMM.rank else sent, 1.0 - COMM.rank)
        with (
            COMM.Precv_init(data[:room], 2, 0, 1) if COMM.rank else COMM.Psend_init(data, 4, 1, 1) as request
        ):
            for _ in range(2):
                request.Start()
                if COMM.rank == 0:
                    request.Pready_range(0, 3)
                    request.Wait()
                    continue
                with raises_mpi(MPI.ERR_TRUNCATE, f"this rank receives {8 * room} bytes, but rank 0 sends"):
                    request.Wait()
                assert not data.any()


def _nothing_to_send():
    with Transfer(0, 3, 2, comm=COMM) as t:
        t.run(3)
    with (
        COMM.Psend_init(b"ab", 2, MPI.PROC_NULL) as send,
        COMM.Precv_init(None, 2, MPI.PROC_NULL, 0) as receive,
    ):
        mw.Prequest.Startall([send, receive])
        send.Pready_range(0, 1)
        mw.Request.Waitall([send, receive], statuses := [])
        assert statuses[1].source == MPI.PROC_NULL


def _on_a_gpu():
    sys.modules["cupy"] = cupy
    cupy.ndarray.__cuda_array_interface__ = property(lambda array: array._cells.__array_interface__)
    data = cupy.zeros((4, 6))
    with COMM.Precv_init(data, 3, 0, 1) if COMM.rank else COMM.Psend_init(data, 4, 1, 1) as request:
        for round in ROUNDS:
            data[...] = UNSET
            request.Start()
            for k in range(0 if COMM.rank else 4):
                data[k] = round + k
                request.Pready(k)
            request.Wait()
            assert (round + np.arange(4) == data.get().T).all()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
