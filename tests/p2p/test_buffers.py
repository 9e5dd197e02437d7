import array

import numpy as np
import pytest
from mpi4py import MPI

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
        ([np.zeros(2)], ValueError, "list of 1"),
    ],
)
def test_bad_specifications_are_named(spec, error, words):
    with pytest.raises(error, match=f"buf.*{words}"):
        parse_buffer(spec, writable=True)
