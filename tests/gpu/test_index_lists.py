"""Ghosts, take, put and migrate on GPU arrays, against the serial model and the host."""

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from middleware.gpu.devices import on_device, to_host
from support.ghosts import Mesh

pytestmark = [pytest.mark.mpi_ranks(1, 2, 3), pytest.mark.usefixtures("cupy")]
RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
equal = np.testing.assert_array_equal


def test_ghosts_of_two_arrays_at_once(either_route):
    rng = np.random.default_rng(SIZE)
    for turn, dtype in enumerate(["f8", "f4", "i2", "c16", "f2", "i1"]):
        mesh = Mesh.random(rng)
        arrays = [
            mw.zeros(mesh.template, each, mesh.ghosts, "CF"[turn % 2], "cuda") for each in ("i1", dtype)
        ]
        for call, model in (mw.reflect, mesh.reflected), (mw.reduce_shadow, mesh.reduced):
            given = [mesh.blocks(rng, x.dtype) for x in arrays]
            for x, blocks in zip(arrays, given, strict=True):
                x.padded = blocks[RANK]
            call(*arrays)
            for x, blocks in zip(arrays, given, strict=True):
                equal(to_host(x.padded), model(blocks))


def test_sums_and_adjoints_have_the_bits_of_the_host():
    rng = np.random.default_rng(1)
    for _ in range(4):
        mesh, results = Mesh.random(rng), []
        for device in "cpu", "cuda":
            tape, values = mw.Tape(MPI.COMM_WORLD), np.random.default_rng(RANK)
            x = tape.active(u := mw.zeros(mesh.template, shadow=mesh.ghosts, device=device))
            u.padded = values.standard_normal(u.padded.shape)
            tape.reduce_shadow(x)
            tape.reflect(x)
            x.adjoint.padded = values.standard_normal(u.padded.shape)
            tape.reverse()
            results.append([to_host(u.padded), to_host(x.adjoint.padded)])
        equal(*results)


@pytest.mark.parametrize(("op", "shadow"), [("set", 1), ("sum", 1), ("sum", "full")])
def test_take_and_put(cupy, op, shadow):
    rng, found = np.random.default_rng(RANK), []
    index, values = tuple(rng.integers(-4, 4, (2, 30))), rng.standard_normal(30)
    for device, place in ("cpu", np.asarray), ("cuda", lambda each: cupy.asarray(each, blocking=True)):
        u = mw.zeros((4, 5), shadow=shadow, device=device)
        u.padded = 1
        u.put(tuple(map(place, index)), place(values), op)
        cells = u.take(index)
        assert on_device(cells) == (device == "cuda")
        found.append((to_host(cells), to_host(u.padded)))
    for on_host, on_gpu in zip(*found, strict=True):
        equal(on_gpu, on_host)


def test_each_column_of_a_migration_stays_on_its_device(cupy):
    ranks, column = cupy.asarray(np.arange(SIZE), blocking=True), np.full((SIZE, 2), RANK)
    on_gpu, on_host = mw.migrate(ranks, cupy.asarray(column, blocking=True), column)
    assert on_device(on_gpu) and not on_device(on_host)
    equal([to_host(on_gpu)[:, 1], on_host[:, 1]], [np.arange(SIZE)] * 2)
