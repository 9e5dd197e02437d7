"""GPU memory that NumPy would take for the host's. A host access to it ends the process."""

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from middleware.testing import assert_array_equal

pytestmark = pytest.mark.mpi_ranks(1, 2)
WORLD = MPI.COMM_WORLD


class Exported:
    def __init__(self, array):
        self.array, self.__cuda_array_interface__ = array, array._cells.__array_interface__


WRAPPERS = {
    "MPI.buffer": lambda memory: memory,
    "memoryview": lambda memory: memoryview(memory).cast("d"),
    "ndarray": np.frombuffer,
    "ndarray view": lambda memory: np.frombuffer(memory)[::-1],
    "strided": lambda memory: np.lib.stride_tricks.as_strided(np.frombuffer(memory)),
    "list": lambda memory: [memory],
    "nested": lambda memory: ([np.frombuffer(memory)],),
}


def calls_that_read(value):
    u, own = mw.zeros(8), mw.zeros(8 * WORLD.size)
    coarray, tape, tangent = mw.Coarray(8), mw.Tape(), mw.Tangent()
    x, t = tape.active(np.zeros(8)), tangent.active(np.zeros(8))
    return [
        lambda: u.scatter(value),
        lambda: u.scatter(value, root=None),
        lambda: mw.gmove(u, value),
        lambda: setattr(own, "local", value),
        lambda: setattr(own, "padded", value),
        lambda: setattr(coarray, "local", value),
        lambda: coarray[(WORLD.rank + 1) % WORLD.size].__setitem__(..., value),
        lambda: setattr(x, "value", value),
        lambda: setattr(x, "adjoint", value),
        lambda: setattr(t, "tangent", value),
        lambda: assert_array_equal(u, value),
        *[lambda: mw.bcast(value)] * isinstance(value, np.ndarray),
    ]


def calls_that_take_only_arrays(value):
    u, tape = mw.zeros(8), mw.Tape()
    return [
        lambda: mw.Array(8 * WORLD.size, data=value),
        lambda: mw.Array.from_local(value, 0),
        lambda: mw.gmove(value, u),
        lambda: mw.reduction(value, "sum"),
        lambda: mw.reduction(np.zeros(8), "firstmax", location=(value,)),
        lambda: tape.Allreduce([value], tape.active(np.zeros(8))),
        lambda: tape.active(value),
        lambda: tape.active(np.zeros(8), value),
    ]


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_array_calls_refuse_it(simulated, wrapper):
    value = WRAPPERS[wrapper](MPI.buffer(Exported(simulated.zeros([8]))))
    for call in calls_that_read(value):
        with pytest.raises(TypeError, match=r"GPU memory.*pass the CuPy array"):
            call()
    for call in calls_that_take_only_arrays(value):
        with pytest.raises(TypeError, match="GPU memory" if isinstance(value, np.ndarray) else "pass"):
            call()


def test_host_memory_in_those_wrappers_is_read():
    u, cells = mw.zeros(8), np.arange(8.0)
    for wrapper in "memoryview", "ndarray":
        u.scatter(WRAPPERS[wrapper](MPI.buffer(cells)))
        assert_array_equal(u, cells)
