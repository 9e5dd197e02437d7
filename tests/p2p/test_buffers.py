import array

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from middleware.p2p.buffers import parse_buffer

pytestmark = pytest.mark.mpi_ranks(1)


class Foreign:
    """An array of another library, which speaks only DLPack."""

    def __init__(self, values):
        self.__dlpack__, self.__dlpack_device__ = values.__dlpack__, values.__dlpack_device__


def bytes_sent(spec):
    received, status = bytearray(200), MPI.Status()
    MPI.COMM_SELF.Sendrecv(spec, 0, recvbuf=received, status=status)
    return received[: status.count]


def test_every_form_means_what_it_does_to_mpi4py():
    a = np.arange(12.0)
    column = MPI.DOUBLE.Create_vector(3, 1, 4).Commit()
    whole = [
        a,
        a.astype("c8"),
        a > 3,
        b"abc",
        array.array("i", [1, 2]),
        np.zeros(0),
        np.array(2.5),
        Foreign(a),
    ]
    counted = [[a, 3], (a, (2, 5)), [a, (None, 5)], [a, 4, "f"], [a, (2, 1), MPI.INT], [a, 2, 3, MPI.DOUBLE]]
    typed = [[a, MPI.INT], [a, "d"], [None, 0, MPI.INT], [a, 1, column], [a.reshape(3, 4)[0, 2:], 1, column]]
    absolute = MPI.DOUBLE.Create_hindexed([2], [MPI.Get_address(a)]).Commit()
    for spec in [*whole, *counted, *typed, [MPI.BOTTOM, 1, absolute]]:
        parsed = parse_buffer(spec, writable=False)
        assert bytes_sent(parsed.spec) == bytes_sent(spec)
        assert parsed.nbytes == len(bytes_sent(spec))
    column.Free()
    absolute.Free()


def test_a_count_is_that_of_one_part():
    assert parse_buffer(np.zeros(12), True, parts=4).count == 12
    assert parse_buffer([np.zeros(12), 2, MPI.DOUBLE], True, parts=4).count == 8
    with pytest.raises(ValueError, match="5 equal partitions"):
        parse_buffer(np.zeros(12), True, parts=5)


@pytest.mark.parametrize(
    ("spec", "error", "words"),
    [
        (3, TypeError, "int"),
        (b"fixed", ValueError, "writable"),
        (np.zeros((4, 4))[:, 0], ValueError, "contiguous"),
        (np.zeros((2, 3), order="F"), ValueError, "Fortran"),
        (np.zeros(2, ">f8"), TypeError, "no type"),
        ([np.zeros(2), 3], ValueError, "count=3"),
        ([np.zeros(2), -1], ValueError, "count=-1"),
        ([np.zeros(2), 1.5, "d"], TypeError, "count=1.5"),
        ([np.zeros(2), (1, 3)], ValueError, "displacement=3"),
        ([np.zeros(2), (2, 1)], ValueError, "count=2"),
        ([np.zeros(2), 1, float], TypeError, "datatype="),
        ([np.zeros(2), MPI.DATATYPE_NULL], ValueError, "null"),
        ([bytearray(9), MPI.DOUBLE], ValueError, "9 bytes"),
        ([None, 1, MPI.DOUBLE], ValueError, "count=1"),
        (np.zeros(2, "M8[s]"), TypeError, "no type"),
        ([np.zeros(2)], ValueError, "list of 1"),
    ],
)
def test_bad_specifications_are_named(spec, error, words):
    with pytest.raises(error, match=f"buf.*{words}"):
        parse_buffer(spec, writable=True)


LAST_CELL = {
    "ndarray": lambda a: a[5:],
    "memoryview": lambda a: memoryview(a)[5:],
    "MPI.buffer": lambda a: MPI.buffer(a)[40:],
    "ndarray of a buffer": lambda a: np.frombuffer(a.data, offset=40),
    "address": lambda a: MPI.buffer.fromaddress(a.ctypes.data + 40, 8),
}


@pytest.mark.parametrize("view", LAST_CELL)
def test_a_datatype_may_run_backwards_from_a_view(comm, view):
    a, received, backwards = np.arange(6.0), np.zeros(6), MPI.DOUBLE.Create_resized(0, -8).Commit()
    sent, target = ([LAST_CELL[view](each), 6, backwards] for each in (a, received))
    comm.Attach_buffer(MPI.BUFFER_AUTOMATIC)
    for init in comm.Send_init, comm.Ssend_init, comm.Bsend_init:
        with init(sent, 0) as send, comm.Recv_init(received, 0) as receive:
            run_round(receive, send)
        assert received.tolist() == [5, 4, 3, 2, 1, 0]
        with comm.Recv_init(target, 0) as receive:
            comm.Bsend(a + 1, 0)
            run_round(receive)
        assert received.tolist() == [6, 5, 4, 3, 2, 1]
    mw.Tape(comm).Sendrecv_replace(target, 0)
    assert received.tolist() == [6, 5, 4, 3, 2, 1]
    if view != "address":
        with pytest.raises(ValueError, match="count=7"):
            comm.Send_init([sent[0], 7, backwards], 0)
    sent[1] = 3
    with comm.Psend_init(sent, 2, 0) as send, comm.Precv_init(received, 2, 0, 0) as receive:
        mw.Prequest.Startall([receive, send])
        send.Pready_range(0, 1)
        mw.Request.Waitall([receive, send])
    assert received.tolist() == [5, 4, 3, 2, 1, 0]
    backwards.Free()


def test_a_bare_address_is_trusted_only_for_what_a_negative_extent_reaches_before_it():
    a, ahead = np.zeros(9), MPI.DOUBLE.Create_hindexed([1], [16])
    bare = MPI.buffer.fromaddress(a.ctypes.data + 32, 16)
    for datatype in (
        MPI.DOUBLE.Create_vector(2, 1, 2),
        MPI.DOUBLE.Create_vector(2, 1, -1),
        MPI.DOUBLE.Create_resized(0, 16),
        ahead.Create_resized(0, -8),
    ):
        for data in bare, memoryview(bare), np.frombuffer(bare):
            with pytest.raises(ValueError, match="count=2 of this datatype reaches"):
                parse_buffer([data, 2, datatype], writable=True)
        datatype.Free()
    ahead.Free()


def run_round(*requests):
    mw.Prequest.Startall(requests)
    mw.Request.Waitall(requests)
