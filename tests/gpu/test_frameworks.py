"""A framework's map gives buffers on a GPU what it gives those on the host."""

import numpy as np
import pytest

import middleware as mw
from middleware.adjoint.maps import REVERSE
from middleware.gpu.devices import allocate, assign, to_host
from support.assignments import numbered
from support.derivatives import LEFT, RANK, RIGHT
from support.ndarray_functions import ndarray_functions


@pytest.mark.mpi_ranks(2)
def test_maps_and_their_reverses_run_on_a_gpu(cupy):
    u = mw.zeros((6, 4), shadow=1)
    functions, x = ndarray_functions(maps := []), numbered((2, *u.padded.shape), RANK).astype(float)
    functions.reflect(x, u, periodic=(True, False), wall=mw.Dirichlet(3))
    functions.gmove(x, x, u, u[::-1])
    functions.allreduce(x)
    functions.sendrecv(x, RIGHT, LEFT)
    for map in [*maps, *(each.then(REVERSE) for each in maps)]:
        inputs, outputs = ([allocate(*form, "C", 0) for form in forms] for forms in (map.takes, map.gives))
        for each in inputs + outputs[: map.in_place]:
            assign(each, x)
        map.runner.run(inputs + outputs, 0)
        np.testing.assert_array_equal([to_host(each) for each in outputs], map([x] * len(inputs))[0])
