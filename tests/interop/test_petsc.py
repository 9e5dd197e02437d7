"""Arrays that share their memory with PETSc's vectors. `ci/matrix petsc` installs petsc4py."""

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from middleware.testing import assert_array_equal
from support.poisson import SHAPES, run_sample, solved

PETSc = pytest.importorskip("petsc4py.PETSc")
pytestmark = pytest.mark.mpi_ranks(1, 2, 3, 4)
WORLD = MPI.COMM_WORLD


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_solver_reads_and_writes_the_arrays_in_place(shape):
    sample = run_sample("PETSc", shape)
    assert_array_equal(sample.solution, solved(sample.f), atol=1e-9)
    sample.f.local = sample.i - 2 * sample.j
    sample.b.stateIncrease()
    sample.solver.solve(sample.b, sample.x)
    assert_array_equal(sample.solution, solved(sample.f), atol=1e-8)


def test_a_shadow_along_the_first_axis_leaves_the_cells_together():
    u = mw.zeros(mw.Template((8, 3), ["balanced", "*"]), shadow=(1, 0), periodic=(True, False))
    vector = run_sample("PETSc", (3, 4)).as_vector(u)
    vector.array[:] = np.arange(*vector.owner_range)
    u.reflect()
    i, j = u.indices(padded=True)
    np.testing.assert_array_equal(u.padded, 3 * (i % 8) + j)


def test_cells_with_gaps_are_refused_since_petsc_would_copy_them():
    u = mw.zeros((8, 8), shadow=1)
    assert not np.shares_memory(PETSc.Vec().createWithArray(u.local).array_r, u.padded)
    with pytest.raises(ValueError, match="lie together"):
        run_sample("PETSc", (3, 4)).as_vector(u)


def test_petsc_keeps_a_norm_until_it_is_told_of_a_write():
    sample = run_sample("PETSc", (4, 4))
    before = sample.b.norm()
    sample.f.local = 2
    assert sample.b.norm() == before
    sample.b.stateIncrease()
    assert sample.b.norm() == 8


def test_ghost_rows_lie_as_in_a_ghosted_vector():
    rows = mw.Template(5 * WORLD.size, [mw.GBlock([5] * WORLD.size)])
    others = np.setdiff1d(np.arange(5 * WORLD.size), rows.indices()[0])
    needed = np.random.default_rng(WORLD.rank).permutation(others)[:4].astype(PETSc.IntType)
    u = mw.zeros(rows, shadow=mw.Ghosts(rows, needed))
    vector = PETSc.Vec().createGhostWithArray(needed, u.padded, size=(5, None))
    u.local = 1 + u.indices()[0]
    vector.ghostUpdate()
    np.testing.assert_array_equal(u.padded[5:], 1 + needed)
    vector.scale(2)
    u.reflect()
    with vector.localForm() as local:
        np.testing.assert_array_equal(local.array_r[5:], 2 + 2 * needed)


def test_reflect_fills_a_local_vector_as_its_dmda_does():
    grid = PETSc.DMDA().create(
        sizes=(9, 11), stencil_width=2, stencil_type="box", boundary_type=("periodic",) * 2
    )
    whole, expected, shared = grid.createGlobalVec(), grid.createLocalVec(), grid.createLocalVec()
    whole.array[:] = 1 + np.arange(*whole.owner_range)
    grid.globalToLocal(whole, expected)
    padded = shared.array.reshape(grid.ghost_corners[1][::-1])
    u = mw.Array.from_local(padded, 2, mw.Nodes(grid.proc_sizes[::-1]), periodic=True)
    u.local = whole.array_r.reshape(u.local.shape)
    u.reflect()
    assert u.shape == (11, 9) and shared.equal(expected)
