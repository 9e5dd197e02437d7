"""`sum`, `dot`, `min` and `max` of a distributed array, against Python's exact arithmetic."""

import math
from fractions import Fraction

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw

pytestmark = pytest.mark.mpi_ranks(1, 2, 3, 4)
WORLD = MPI.COMM_WORLD
LARGEST, SMALLEST = np.finfo(float).max, 5e-324


def holding(whole, template=None, **options):
    """With shadows that would spoil any result."""
    u = mw.zeros(template or whole.shape, whole.dtype, **{"shadow": 1, **options})
    u.padded = 99
    mw.gmove(u, whole)
    return u


def exactly(values):
    total = sum(map(Fraction, np.ravel(values).astype(float).tolist()))
    try:
        return float(total)
    except OverflowError:
        return math.inf if total > 0 else -math.inf


def layouts(whole):
    nodes, shape = mw.Nodes(), whole.shape
    yield holding(whole)
    yield holding(whole, order="F", shadow=[(0, 2), 1])
    yield holding(whole, mw.Template(shape, ["*", "cyclic"]), shadow=0)
    yield holding(whole, mw.Template(shape, [mw.Cyclic(2), "*"]), shadow=["full", 1])
    yield holding(whole, mw.Template(shape, ["*", "*"]))
    yield holding(whole, mw.Template(shape, onto=nodes.reshape(-1, -1)).align(shape, [0, None]))
    yield holding(whole, mw.Template(shape, [mw.GBlock([0] * (nodes.size - 1) + [shape[0]]), "*"]))
    template = mw.Template(shape)
    u = mw.Array(template, 0, np.zeros([2 * n for n in template.local_shape], whole.dtype)[::-2, ::2])
    mw.gmove(u, whole)
    yield u


@pytest.mark.parametrize("spread", [0, 30, 200, 1000])
def test_every_layout_gives_the_exact_sum_rounded_once(spread):
    random = np.random.default_rng(spread)
    whole = np.ldexp(
        random.standard_normal((37, 71)), random.integers(-spread - 70 * (spread > 999), spread + 1, (37, 71))
    )
    whole[1::2] = -whole[:-1:2] * (random.random((18, 71)) < 0.99)
    total, small = exactly(whole), np.clip(whole, -1e150, 1e150)
    for u in layouts(whole):
        assert (u.sum(), u.min(), u.max()) == (total, whole.min(), whole.max()) and type(u.sum()) is float
    squares = exactly(small * small[::-1])
    for u, v in zip(layouts(small), layouts(small[::-1]), strict=True):
        assert u.dot(v) == squares


@pytest.mark.parametrize(
    "cells",
    [
        [1.0, 2.0**-53],
        [1.0, 2.0**-53, SMALLEST],
        [1.0 + 2.0**-52, 2.0**-53],
        [-1.0, 2.0**-54, SMALLEST],
        [SMALLEST, SMALLEST, 2.0**-1022, -3 * SMALLEST],
        [LARGEST, LARGEST, -LARGEST],
        [LARGEST, 2.0**970],
        [LARGEST, 2.0**970, -SMALLEST],
        [-LARGEST] * 3000,
        [np.nextafter(2.0, 0)] * 5000,
        [1e300, 1.0, -1e300, 1e-300, -1.0],
        [0.0, -0.0],
    ],
)
def test_ties_and_the_ends_of_the_range(cells):
    assert holding(np.array(cells)).sum() == exactly(cells)


@pytest.mark.parametrize(
    "cells", [[1, np.inf, 2], [-np.inf, LARGEST, LARGEST], [np.inf, 0, -np.inf], [0, 1, np.nan]]
)
def test_cells_that_are_not_finite(cells):
    u, whole = holding(np.array(cells)), np.array(cells)
    total = sum(each for each in whole.tolist() if not math.isfinite(each))
    np.testing.assert_equal([u.sum(), u.min(), u.max()], [total, whole.min(), whole.max()])


def test_the_sign_of_a_zero_does_not_depend_on_where_it_lies():
    for cells in [0.0, -0.0], [-0.0, 0.0]:
        u = holding(np.array(cells))
        assert [math.copysign(1, each) for each in (u.min(), u.max(), u.sum())] == [1, 1, 1]


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", ">i4", "i8", "u8"])
def test_integers_are_exact(dtype):
    whole = np.frombuffer(np.random.default_rng(1).bytes(300 * 8), dtype.replace("?", "u1"))[:300]
    whole = whole > 99 if dtype == "?" else whole
    u, signed, cells = holding(whole), holding(np.arange(300) * -(2**54)), whole.tolist()
    assert (u.sum(), u.min(), u.max()) == (sum(cells), min(cells), max(cells)) and type(u.sum()) is int
    assert u.dot(u) == sum(each * each for each in cells)
    assert u.dot(signed) == sum(each * k * -(2**54) for k, each in enumerate(cells))


@pytest.mark.parametrize("dtype", ["f2", "f4", ">f8", "g"])
def test_other_floats_count_as_float64(dtype):
    whole = np.random.default_rng(2).standard_normal(500).astype(dtype)
    u, counts, wide = holding(whole), holding(np.arange(500)), whole.astype(float)
    assert (u.sum(), u.dot(u), u.max()) == (exactly(wide), exactly(wide * wide), wide.max())
    assert u.dot(counts) == counts.dot(u) == exactly(wide * np.arange(500))


@pytest.mark.parametrize("dtype", ["c8", "c16"])
def test_complex_parts_are_summed_apart_and_dot_conjugates(dtype):
    a, b = (np.random.default_rng(3).standard_normal((2, 200, 2)) @ [1, 1j]).astype(dtype)
    u, v, real, a, b = holding(a), holding(b), holding(b.real), a.astype(complex), b.astype(complex)
    assert u.sum() == complex(exactly(a.real), exactly(a.imag))
    parts = [a.real * b.real, a.imag * b.imag], [a.real * b.imag, -a.imag * b.real]
    assert u.dot(v) == complex(*map(exactly, parts)) == pytest.approx(np.vdot(a, b))
    assert u.dot(real) == real.dot(u).conjugate() == pytest.approx(np.vdot(a, b.real))


def test_ranks_outside_the_nodes_get_none():
    u = holding(np.arange(5.0), mw.Template(5, onto=mw.Nodes()[-1:]))
    assert (u.sum(), u.dot(u), u.max()) == ((10, 30, 4) if u.nodes.is_member else (None,) * 3)


def test_bad_arguments():
    u, empty = mw.zeros(6), mw.zeros((4, 0))
    assert empty.sum() == 0 == empty.dot(empty)
    for call, error, text in [
        (empty.min, ValueError, "no cells"),
        (mw.zeros(3, complex).max, TypeError, "no real numbers"),
        (mw.zeros(3, "U2").sum, TypeError, "no numbers"),
        (lambda: u.dot(u.local), TypeError, "other is of type ndarray"),
        (lambda: u.dot(mw.zeros(7)), ValueError, "other has Template"),
    ]:
        with pytest.raises(error, match=text):
            call()


@pytest.mark.mpi_ranks(2, 3)
def test_ranks_that_differ_in_the_call_all_raise():
    u, v, odd = mw.zeros(6), mw.zeros(6), WORLD.rank == 1
    for ours, theirs in (
        (u.sum, v.sum),
        (u.min, u.max),
        (u.sum, mw.barrier),
        (lambda: u.dot(v), lambda: u.dot(u)),
    ):
        with pytest.raises(ValueError, match="ranks differ in"):
            (theirs if odd else ours)()
    assert u.sum() == 0
