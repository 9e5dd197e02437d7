"""Walls and seams on GPU arrays, against the serial model and the host."""

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from middleware.gpu.devices import assign, to_host
from support.boundaries import random_fields

pytestmark = [pytest.mark.mpi_ranks(1, 2, 4), pytest.mark.usefixtures("cupy")]
equal = np.testing.assert_array_equal


@pytest.mark.parametrize(("ndim", "rounds"), [(1, 6), (2, 6), (3, 2)])
def test_random_fields(cupy, either_route, ndim, rounds):
    for turn in range(rounds):
        seed, dtype = [ndim, turn, MPI.COMM_WORLD.size], ["f8", "f4", "i2", "c16", "f2", "f8"][turn]
        on_gpu, on_host = (
            random_fields(np.random.default_rng(seed), ndim, dtype=dtype, device=each)
            for each in ("cuda", None)
        )
        field = on_gpu[0]
        options = field.options(lambda a: cupy.asarray(a, blocking=True)) if turn % 2 else field.options()
        field.array.reflect(**options)
        equal(to_host(field.array.padded), field.reflected())
        on_host[0].array.padded = field.reflected()
        field.array.reduce_shadow(**options)
        on_host[0].array.reduce_shadow(**on_host[0].options())
        for ours, theirs in zip(on_gpu, on_host, strict=True):
            equal(to_host(ours.array.padded), theirs.array.padded)


@pytest.mark.parametrize("dtype", ["f8", "f4"])
def test_profiles_are_read_anew_wherever_they_are(cupy, dtype):
    u = mw.zeros((MPI.COMM_WORLD.size, 2), shadow=(0, 1), device="cuda")
    profiles = np.zeros((), dtype), cupy.zeros((1,), dtype), cupy.zeros((1,), dtype)
    for step in range(1, 5):
        for k, profile in enumerate(profiles):
            assign(profile, step + k)
        u.reflect(wall=[None, (mw.Dirichlet(profiles[0]), mw.Neumann(profiles[1 + step % 2]))])
        equal(to_host(u.padded), [[2 * step, 0, 0, step + 1 + step % 2]])
    with pytest.raises(ValueError, match=r"is on cuda:.*, but the array is on cpu"):
        mw.zeros((4, 2), shadow=1, wall=mw.Dirichlet(profiles[1]))
