"""The tape gives GPU arrays the adjoints that it gives host arrays."""

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from middleware.gpu.devices import to_host
from support.assignments import numbered

WORLD = MPI.COMM_WORLD


def adjoints_on(device):
    tape, shape = mw.Tape(WORLD), (6, 4)
    x = tape.active(mw.zeros(shape, shadow=1, device=device))
    y = tape.active(mw.zeros(mw.Template(shape, ["*", "cyclic"]), device=device))
    tape.reflect(x, periodic=(True, False), wall=7)
    tape.reduce_shadow(x, periodic=True)
    tape.gmove(y[::-1], x)
    tape.gmove(y[:2], x[3])
    tape.gmove(x[1:], x[:-1])
    for request in tape.reflect_init(x, periodic=True), tape.gmove_init(y, x):
        with request:
            request.Start()
            request.Wait()
    for active in x, y:
        assert active.adjoint.device.startswith(device)
        active.adjoint.padded = numbered(active.adjoint.padded.shape, WORLD.rank)
    tape.reverse()
    return [to_host(active.adjoint.padded) for active in (x, y)]


@pytest.mark.mpi_ranks(1, 2, 4)
def test_adjoints_of_halos_and_gmoves(cupy, either_route):
    for found, expected in zip(adjoints_on("cuda"), adjoints_on("cpu"), strict=True):
        np.testing.assert_array_equal(found, expected)
