"""A stencil as a LinearOperator."""

import numpy as np
import pytest

import middleware as mw
from middleware.testing import assert_array_equal
from support.poisson import SHAPES, matrix, run_sample, solved

linalg = pytest.importorskip("scipy.sparse.linalg")
pytestmark = pytest.mark.mpi_ranks(1, 2, 3, 4)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_conjugate_gradients_find_the_solution(shape):
    sample = run_sample("SciPy", shape)
    assert_array_equal(sample.solution, solved(sample.f), atol=1e-9)


def test_a_solver_with_a_random_start_finds_the_largest_eigenvalues():
    solve = run_sample("SciPy", (5, 4)).on_first_rank
    found = mw.bcast(solve(lambda operator: linalg.eigsh(operator, 3, return_eigenvectors=False)))
    np.testing.assert_allclose(np.sort(found), np.linalg.eigvalsh(matrix((5, 4)))[-3:])


def test_a_solver_that_raises_lets_the_other_ranks_go():
    sample = run_sample("SciPy", (3, 4))
    if sample.cells.nodes.rank == 0:
        with pytest.raises(ValueError):
            sample.on_first_rank(lambda operator: linalg.cg(operator, (operator @ np.ones(12))[1:]))
    else:
        assert sample.on_first_rank(None) is None
    assert mw.reduction(1) == sample.cells.nodes.size
