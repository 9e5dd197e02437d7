"""Messages in the memory of the simulated GPU. A host access to it ends the process."""

import ctypes

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from middleware.compat.foreign_arrays import _capsule_name, _capsule_pointer
from middleware.p2p.buffers import parse_buffer
from support.gpu import cupy
from support.gpu.machine import machine

pytestmark = pytest.mark.mpi_ranks(1)

CUDA = 2


class ByInterface:
    def __init__(self, array, base=None):
        self.array, self.base = array, base
        self.__cuda_array_interface__ = array._cells.__array_interface__


class ByDLPack:
    def __init__(self, array, base=None):
        self.array, self.base = array, base

    def __dlpack_device__(self):
        return CUDA, 0

    def __dlpack__(self, stream=None, **options):
        capsule = self.array._cells.__dlpack__(**options)
        name = _capsule_name(capsule)
        device = _capsule_pointer(capsule, name) + (8 if name == b"dltensor" else 40)
        ctypes.c_int.from_address(device).value = CUDA
        return capsule


class ByOldDLPack(ByDLPack):
    def __dlpack__(self, stream=None):
        return super().__dlpack__()


class ByBoth(ByDLPack, ByInterface):
    """As CuPy's arrays are."""

    __init__ = ByInterface.__init__


def in_a_buffer(array, base=None):
    return MPI.buffer(ByBoth(array, base))


def in_a_view(array, base=None):
    return memoryview(in_a_buffer(array, base))


ARRAYS = [ByInterface, ByDLPack, ByOldDLPack, ByBoth]


@pytest.fixture
def strided():
    made = MPI.DOUBLE.Create_vector(2, 1, 2).Commit()
    yield made
    made.Free()


@pytest.mark.parametrize("export", [*ARRAYS, in_a_buffer, in_a_view])
def test_calls_that_copy_on_the_host_refuse_device_memory(comm, export, strided):
    data = export(cupy.zeros([6]))
    for spec in data, [data, 1, strided], [data, (1, 1), strided], [data, (2, 2), MPI.DOUBLE]:
        assert not parse_buffer(spec, writable=True).on_host
        with pytest.raises(TypeError, match="on a device"):
            mw.Tape(comm).Sendrecv_replace(spec, 0)


@pytest.mark.parametrize("export", ARRAYS)
def test_persistent_and_buffered_sends_take_what_mpi4py_takes(comm, export, strided):
    a = cupy.asarray(np.arange(6.0), blocking=True)
    specs = [export(cupy.asarray(np.arange(4), dtype, blocking=True)) for dtype in "?bHilfdFD"]
    specs += [[export(a), 2], [export(a), (2, 3)], [export(a), (1, 1), strided], in_a_buffer(a)]
    specs += [[export(a[1:2], base=export(a)), 1, strided]]
    comm.Attach_buffer(export(cupy.zeros([1000])))
    for spec in specs:
        expected, status = bytearray(64), MPI.Status()
        with machine().reachable():  # as it is to a GPU-aware MPI
            comm.Sendrecv(spec, 0, recvbuf=expected, status=status)
        for init in comm.Send_init, comm.Ssend_init, comm.Rsend_init, comm.Bsend_init:
            received = cupy.zeros([64], "B")
            cupy.cuda.get_current_stream().synchronize()
            with comm.Recv_init(export(received), 0) as receive, init(spec, 0) as send, machine().reachable():
                mw.Prequest.Startall([receive, send])
                mw.Request.Waitall([receive, send], statuses := [])
            assert received.get().tobytes() == expected and statuses[0].count == status.count
    comm.Detach_buffer()


@pytest.mark.parametrize("export", ARRAYS)
def test_the_element_type_is_that_of_the_array(export):
    for dtype in "?bBhHiIlLfdFD":
        buffer = parse_buffer(export(cupy.zeros([3], dtype)), writable=False)
        assert (buffer.count, buffer.datatype) == (3, MPI.Datatype.fromcode(dtype))
