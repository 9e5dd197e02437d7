"""What we use of mpi4py and Open MPI without their promise. If a test fails, a release changed it."""

import ctypes
import weakref

import numpy as np
import pytest
from mpi4py import MPI

from middleware.compat.handles import address_of, held_by, holding, overwrite_handle
from middleware.compat.vendor import IS_OPEN_MPI

ABORT_REQUEST = """
from mpi4py import MPI
from middleware.compat.finalize import on_abort_request, set_abort_status

calls = []
on_abort_request(lambda: calls.append(1))
set_abort_status(1)
MPI._set_abort_status(0)
assert calls == [1]
"""


@pytest.mark.mpi_ranks(1)
def test_objects_hold_their_handles_where_mpi4py_says(comm):
    request, status = MPI.COMM_SELF.Recv_init(bytearray(1)), MPI.Status()
    inside = ctypes.string_at(address_of(request), MPI._sizeof(request))
    assert inside == bytes(ctypes.c_size_t(request.handle))[: len(inside)]
    assert address_of(status) == MPI.buffer(status.tomemory()).address
    overwrite_handle(other := MPI.Prequest(), request)
    assert other == request
    request.Free()


@pytest.mark.mpi_ranks(1)
def test_a_reduction_keeps_no_buffer_until_we_make_it(comm):
    values = np.ones(3)
    request, alive = MPI.COMM_SELF.Iallreduce(MPI.IN_PLACE, values), weakref.ref(values)
    assert not held_by(request)
    request = holding(request, values)
    del values
    assert alive() is not None
    request.Wait()
    assert alive() is None


def test_we_hear_when_mpi4py_is_asked_to_abort_at_exit(mpiexec):
    job = mpiexec(1, "-c", ABORT_REQUEST)
    assert job.returncode == 0, job.stderr


@pytest.mark.mpi_ranks(1)
@pytest.mark.skipif(not IS_OPEN_MPI or MPI.get_vendor()[1] < (5,), reason="a setting of Open MPI 5")
def test_open_mpi_can_still_be_told_not_to_meet_in_finalize(comm):
    assert ctypes.c_bool.in_dll(ctypes.CDLL(MPI.__file__), "ompi_async_mpi_finalize").value is False
