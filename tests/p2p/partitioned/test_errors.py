"""Every erroneous use raises, and leaves the request usable."""

import ctypes

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from middleware.compat.foreign_arrays import _capsule_name, _capsule_pointer
from support.partitioned import ROUNDS, UNSET, Transfer

pytestmark = pytest.mark.mpi_ranks(1)
DATA = np.zeros(8)


class OnDevice:
    """One of ROCm's, which is DLPack's type 10."""

    def __dlpack_device__(self):
        return 10, 0

    def __dlpack__(self, stream=None, **options):
        capsule = DATA.__dlpack__(**options)
        name = _capsule_name(capsule)
        ctypes.c_int.from_address(
            _capsule_pointer(capsule, name) + (8 if name == b"dltensor" else 40)
        ).value = 10
        return capsule


@pytest.mark.parametrize("init", ["Psend_init", "Precv_init"])
@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ((DATA, 0, 0, 0), ValueError, "partitions"),
        ((DATA, -2, 0, 0), ValueError, "partitions"),
        ((DATA[:0], 2**31, 0, 0), ValueError, "partitions"),
        ((DATA, 2.0, 0, 0), TypeError, "partitions"),
        ((DATA, 3, 0, 0), ValueError, "3 equal partitions"),
        (([DATA, 5, MPI.DOUBLE], 2, 0, 0), ValueError, "reaches"),
        ((DATA[::2], 2, 0, 0), ValueError, "contiguous"),
        ((OnDevice(), 2, 0, 0), TypeError, "host or CUDA memory"),
        ((DATA, 2, MPI.ANY_SOURCE, 0), ValueError, "wildcard"),
        ((DATA, 2, 0, MPI.ANY_TAG), ValueError, "wildcard"),
        ((DATA, 2, 1, 0), ValueError, "=1: pass a rank"),
        ((DATA, 2, 0, 2**31), ValueError, "tag="),
        ((DATA, 2, 0, 0, {}), TypeError, "info="),
    ],
)
def test_bad_arguments(init, arguments, error, text):
    with pytest.raises(error, match=text):
        getattr(mw.Comm(MPI.COMM_SELF), init)(*arguments)


def test_a_receive_needs_a_source_and_a_writable_buffer():
    with pytest.raises(ValueError, match="wildcard"):
        mw.Comm(MPI.COMM_SELF).Precv_init(DATA, 2)
    with pytest.raises(ValueError, match="writable"):
        mw.Comm(MPI.COMM_SELF).Precv_init(bytes(8), 2, 0, 0)


def test_a_malformed_aggregation_setting():
    with pytest.raises(ValueError, match=r"aggregate.*'-1'"):
        Transfer(8, 2, aggregate=-1)


def test_misuse_in_any_round_changes_nothing():
    def refused(error, text, call, *arguments):
        with pytest.raises(error, match=text):
            call(*arguments)

    with Transfer(8, 4) as t:
        for _ in ROUNDS:
            refused(MPI.Exception, "Start it first", t.send.Pready, 0)
            refused(MPI.Exception, "Start it first", t.send.Pready_list, [])
            refused(MPI.Exception, "Start it first", t.receive.arrivals)
            t.start()
            t.ready([1])
            refused(MPI.Exception, "partition 1 twice", t.send.Pready, 1)
            refused(MPI.Exception, "partition 1 twice", t.send.Pready_range, 0, 2)
            refused(MPI.Exception, "partition 3 twice", t.send.Pready_list, [3, 2, 3])
            refused(ValueError, "swap", t.send.Pready_range, 3, 2)
            refused(IndexError, "0 to 3", t.send.Pready_range, 2, 4)
            refused(IndexError, "0 to 3", t.send.Pready_list, [0, 4])
            refused(TypeError, "list", t.send.Pready_list, 0)
            for call in t.send.Pready, t.receive.Parrived:
                for index in -1, 4, 2**70:
                    refused(IndexError, "0 to 3", call, index)
                refused(TypeError, "integer", call, 0.0)
            refused(MPI.Exception, "Psend_init", t.receive.Pready, 0)
            refused(MPI.Exception, "Precv_init", t.send.Parrived, 0)
            for request in t.requests:
                refused(MPI.Exception, "active", request.Start)
                refused(MPI.Exception, "active", request.Free)
                refused(MPI.Exception, "Cancel", request.Cancel)
            t.ready([0, 2, 3])
            t.finish()
    refused(MPI.Exception, "freed", t.send.Pready, 0)
    refused(MPI.Exception, "freed", t.send.Start)


@pytest.mark.mpi_ranks(2)
@pytest.mark.parametrize(("sent", "received"), [(16, 8), (8, 16), (0, 8), (400000, 200000)])
@pytest.mark.parametrize("ending", ["Wait", "Parrived", "arrivals"])
def test_unequal_totals_raise_on_both_ranks(sent, received, ending):
    comm, memory = mw.Comm(MPI.COMM_WORLD), np.full(sent + received, UNSET)
    sends = comm.rank == 0
    request = (
        comm.Psend_init(np.zeros(sent), 4, 1, 7) if sends else comm.Precv_init(memory[:received], 4, 0, 7)
    )
    for _ in range(2):
        request.Start()
        with pytest.raises(MPI.Exception, match=f"sends {8 * sent} bytes.*receives {8 * received} bytes"):
            if sends:
                request.Pready_range(0, 3)
            elif ending == "arrivals":
                next(request.arrivals())
            while ending == "Parrived" and not sends:
                assert not request.Parrived(0)
            request.Wait()
    request.Free()
    assert (memory == UNSET).all()
    with Transfer(8, 2, tag=7) as t:
        t.run(2)


@pytest.mark.mpi_ranks(1, 2)
@pytest.mark.parametrize("rounds", [0, 2, 4])
def test_a_round_whose_sender_is_freed_raises_instead_of_hanging(rounds):
    t = Transfer(8, 2)
    t.run(rounds)
    if t.send:
        t.send.Free()
    if t.receive:
        t.receive.Start()
        with pytest.raises(MPI.Exception, match=f"rank 0 freed .* after {rounds} rounds"):
            t.receive.Wait()
        t.receive.Free()


def test_an_error_among_many_leaves_the_partitioned_receive_right():
    comm, statuses = mw.Comm(MPI.COMM_SELF), [MPI.Status() for _ in range(3)]
    with (
        Transfer(8, 2, comm=comm, tag=1) as t,
        comm.Psend_init(DATA, 1, 0, 2) as long,
        comm.Precv_init(np.zeros(4), 1, 0, 2) as short,
    ):
        t.start()
        t.ready()
        mw.Prequest.Startall([long, short])
        with pytest.raises(MPI.Exception) as caught:
            mw.Request.Waitall([short, long, t.receive], statuses)
        assert caught.value.Get_error_class() == MPI.ERR_IN_STATUS
        assert [MPI.Get_error_class(status.error) for status in statuses[:2]] == [MPI.ERR_TRUNCATE] * 2
        assert statuses[2].error in (MPI.SUCCESS, MPI.ERR_PENDING)
        t.finish()


def test_a_request_says_what_it_waits_for():
    comm = mw.Comm(MPI.COMM_SELF)
    with comm.Precv_init(np.zeros(8), 4, 0, 6) as receive:
        receive.Start()
        assert "receive with tag 6 waiting for rank 0 to call Psend_init" in str(receive)
        with comm.Psend_init(DATA, 2, 0, 6) as send:
            send.Start()
            send.Pready(0)
            next(receive.arrivals())
            assert str(receive).endswith("waiting for rank 0, with 2 of 4 partitions missing")
            assert str(send).endswith("waiting for rank 0, with 1 of 2 partitions not ready")
            send.Pready(1)
            send.Wait()
        receive.Wait()
