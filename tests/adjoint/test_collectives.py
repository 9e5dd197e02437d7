from itertools import accumulate

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from support.derivatives import RANK, SIZE, SKEW, WORLD, Nonblocking, check, check_smooth

pytestmark = pytest.mark.mpi_ranks(1, 2, 3, 4)
ROOT, IN_PLACE = SIZE - 1, MPI.IN_PLACE
COUNTS = [(2, 0, 3, 1)[rank] for rank in range(SIZE)]
PLACES = [3 * (SIZE - 1 - rank) for rank in range(SIZE)]
PAIRED = [(RANK + rank + 1) % 4 for rank in range(SIZE)]


def at_root(there, elsewhere=None):
    return there if RANK == ROOT else elsewhere


def mine(x):
    return [x, COUNTS[RANK]]


def dtype_of(x):
    return getattr(x, "value", x).dtype


# x has 3 cells; a and b have 3 for each rank.
PROGRAMS = {
    "Bcast": lambda c, x, a, b: c.Bcast(x, ROOT),
    "Reduce": lambda c, x, a, b: c.Reduce(a, at_root(b), root=ROOT),
    "Reduce in place": lambda c, x, a, b: c.Reduce(*at_root((IN_PLACE, x), (x, None)), root=ROOT),
    "Allreduce": lambda c, x, a, b: c.Allreduce(a, b),
    "Allreduce in place": lambda c, x, a, b: c.Allreduce(IN_PLACE, [x, 2]),
    "Gather": lambda c, x, a, b: c.Gather(x, at_root(a), ROOT),
    "Gather in place": lambda c, x, a, b: c.Gather(at_root(IN_PLACE, x), a, ROOT),
    "Gatherv": lambda c, x, a, b: c.Gatherv(mine(x), at_root([a, (COUNTS, PLACES)]), ROOT),
    "Gatherv in place": lambda c, x, a, b: c.Gatherv(at_root(IN_PLACE, mine(x)), [a, COUNTS], ROOT),
    "Scatter": lambda c, x, a, b: c.Scatter(at_root(a), x, ROOT),
    "Scatter in place": lambda c, x, a, b: c.Scatter(a, at_root(IN_PLACE, x), ROOT),
    "Scatterv overlapping": lambda c, x, a, b: c.Scatterv([a, (COUNTS, [0] * SIZE)], mine(x), ROOT),
    "Scatterv in place": lambda c, x, a, b: c.Scatterv([a, COUNTS], at_root(IN_PLACE, mine(x)), ROOT),
    "Allgather": lambda c, x, a, b: c.Allgather(x, a),
    "Allgather in place": lambda c, x, a, b: c.Allgather(IN_PLACE, a),
    "Allgatherv": lambda c, x, a, b: c.Allgatherv(mine(x), [a, (COUNTS, PLACES)]),
    "Allgatherv in place": lambda c, x, a, b: c.Allgatherv(IN_PLACE, [a, COUNTS]),
    "Alltoall": lambda c, x, a, b: c.Alltoall(a, b),
    "Alltoall in place": lambda c, x, a, b: c.Alltoall(IN_PLACE, a),
    "Alltoallv": lambda c, x, a, b: c.Alltoallv([a, [COUNTS[RANK]] * SIZE], [b, (COUNTS, PLACES)]),
    "Alltoallv in place": lambda c, x, a, b: c.Alltoallv(IN_PLACE, [a, (PAIRED, PLACES)]),
    "Scan": lambda c, x, a, b: c.Scan(a, b),
    "Scan in place": lambda c, x, a, b: c.Scan(IN_PLACE, [x, 2]),
    "Exscan": lambda c, x, a, b: c.Exscan(a, b if RANK else np.empty(3 * SIZE, dtype_of(b))),
    "Reduce_scatter": lambda c, x, a, b: c.Reduce_scatter([a, sum(COUNTS)], mine(x), COUNTS),
    "Reduce_scatter_block": lambda c, x, a, b: c.Reduce_scatter_block(a, x),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_linear_collectives(name):
    for dtype in float, np.complex64:
        check(PROGRAMS[name], [np.zeros(size, dtype) for size in (3, 3 * SIZE, 3 * SIZE)])


@pytest.mark.mpi_ranks(1, 3)
@pytest.mark.parametrize("name", PROGRAMS)
def test_nonblocking_collectives(name):
    arrays, program = [np.zeros(size) for size in (3, 3 * SIZE, 3 * SIZE)], PROGRAMS[name]
    check(lambda calls, *xs: program(Nonblocking(calls), *xs), arrays, model=lambda *xs: program(WORLD, *xs))


def serially(name, function, xs, ys):
    """What a reduction of `xs` into `ys` leaves in `ys`."""
    prefixes, ys = list(accumulate(xs, function)), ys.copy()
    for rank in range(SIZE):
        if name == "Reduce_scatter":
            ys[rank, : COUNTS[rank]] = prefixes[-1][sum(COUNTS[:rank]) :][: COUNTS[rank]]
        elif name.lower().endswith("scan") and (last := rank - (name == "Exscan")) >= 0:
            ys[rank] = prefixes[last]
        elif name == "Allreduce" or (name, rank) == ("Reduce", ROOT):
            ys[rank] = prefixes[-1]
    return ys


@pytest.mark.mpi_ranks(1, 2, 3)
@pytest.mark.parametrize("form", [lambda calls: calls, Nonblocking], ids=["blocking", "nonblocking"])
@pytest.mark.parametrize("name", ["Reduce", "Allreduce", "Scan", "Exscan", "Reduce_scatter"])
def test_operators_apply_in_rank_order(name, form):
    cases = (SKEW, SKEW.function, complex), (MPI.PROD, np.multiply, float), (MPI.SUM, np.add, float)
    for op, function, dtype in cases:

        def program(calls, x, y, op=op):
            call = getattr(form(calls), name)
            if name == "Reduce_scatter":
                call(x, mine(y), COUNTS, op)
                return call(IN_PLACE, x, COUNTS, op)
            call(x, y, op, *[ROOT] * (name == "Reduce"))
            in_place = (IN_PLACE, x) if name != "Reduce" or RANK == ROOT else (x, None)
            return call(*in_place, op, *[ROOT] * (name == "Reduce"))

        def model(xs, ys, function=function):
            return serially(name, function, xs, xs), serially(name, function, xs, ys)

        check_smooth(program, model, sum(COUNTS), dtype)


@pytest.mark.mpi_ranks(4)
@pytest.mark.parametrize("form", [lambda calls: calls, Nonblocking], ids=["blocking", "nonblocking"])
def test_a_scan_shares_among_the_earlier_ranks_that_tie(form):
    table = np.array([[5, 1, 0], [5, 2, np.nan], [1, 2, 7], [5, 3, np.nan]])
    for op, sign in (MPI.MAX, 1), (MPI.MIN, -1):
        tape = mw.Tape()
        x, y = tape.active(sign * table[RANK]), tape.active(np.zeros(3))
        form(tape).Scan(x, y, op)
        np.testing.assert_array_equal(sign * y.value, np.maximum.accumulate(table)[RANK])
        y.adjoint = 6
        tape.reverse()
        np.testing.assert_allclose(x.adjoint, [[14, 6, 6], [8, 9, 15], [0, 3, 0], [2, 6, 3]][RANK])


@pytest.mark.mpi_ranks(3)
@pytest.mark.parametrize("form", [lambda calls: calls, Nonblocking], ids=["blocking", "nonblocking"])
@pytest.mark.parametrize("name", ["Reduce", "Scan"])
def test_an_operator_that_fails_does_so_on_all_ranks(name, form):
    tape = mw.Tape()
    x, y = tape.active(np.ones(1)), tape.active(np.zeros(1))
    call = getattr(form(tape), name)
    for error, text, op in [
        (ZeroDivisionError, "by zero", mw.Operator(lambda a, b: 1 / 0, SKEW.partials)),
        (ValueError, r"function returned the shape \(\)", mw.Operator(np.dot, SKEW.partials)),
        (TypeError, "returned complex128", mw.Operator(lambda a, b: a * 1j, SKEW.partials)),
        (TypeError, "return a pair", mw.Operator(np.add, np.add)),
        (ValueError, "differ in op", SKEW if RANK else MPI.PROD),
    ]:
        with pytest.raises(error, match=text):
            call(x, y, op)
    with pytest.raises(TypeError, match="int64, which carries no derivative"):
        call(np.ones(1, int), np.ones(1, int), SKEW)
    with pytest.raises(TypeError, match="partials=None"):
        mw.Operator(np.add, None)
    assert not y.value.any()
    call(x.value, y.value, mw.Operator(lambda a, b: np.add(10 * a, b, out=b), lambda a, b: (10, 1)))
    assert y.value == ([1, 11, 111] if name == "Scan" else [111, 0, 0])[RANK]
    y.adjoint = 1
    tape.reverse()
    assert (x.adjoint, y.adjoint) == (0, 1)


@pytest.mark.mpi_ranks(3)
def test_known_adjoints_of_allreduce_with_new_seeds():
    tape = mw.Tape(WORLD)
    x, y = tape.active(np.ones(1)), tape.active(np.zeros(1))
    tape.Allreduce([x, MPI.DOUBLE], [y, 1, MPI.DOUBLE], op=MPI.SUM)
    for seed, gradient in (RANK == 0, 1), (1, 3):
        tape.zero_adjoints()
        y.adjoint = seed
        tape.reverse()
        assert (x.adjoint, y.adjoint) == (gradient, 0)


def partials(op, table):
    if op == "PROD":
        return table.prod(0), np.array([np.delete(table, k, 0).prod(0) for k in range(SIZE)])
    result = table.max(0) if op == "MAX" else table.min(0)
    return result, (table == result) / (table == result).sum(0)


@pytest.mark.parametrize("root", [None, 0])
@pytest.mark.parametrize(
    ("op", "dtype"), [("PROD", float), ("PROD", complex), ("MAX", float), ("MIN", float)]
)
def test_products_with_zeros_and_extremes_with_ties(op, dtype, root):
    rng = np.random.default_rng(1)
    table, directions, seeds = rng.integers(-1, 3, (3, SIZE, 60)).astype(dtype)
    if dtype is complex:
        table, seeds = table * (1 + 0.5j), seeds + 1j
    result, weights = partials(op, table)
    receives = root in (None, RANK)

    def reduce(calls, in_place):
        x = calls.active(table[RANK].copy())
        y = x if in_place else calls.active(np.zeros(60, dtype))
        if isinstance(calls, mw.Tangent):
            x.tangent = directions[RANK]
        buffers = IN_PLACE if in_place and receives else x, y, getattr(MPI, op)
        calls.Allreduce(*buffers) if root is None else calls.Reduce(*buffers, root)
        assert not receives or np.allclose(y.value, result)
        return x, y

    for in_place in False, True:
        _, y = reduce(mw.Tangent(), in_place)
        assert not receives or np.allclose(y.tangent, (weights * directions).sum(0))
        tape = mw.Tape()
        x, y = reduce(tape, in_place)
        y.adjoint = seeds[RANK] * receives
        tape.reverse()
        assert np.allclose(x.adjoint, weights[RANK].conj() * (seeds.sum(0) if root is None else seeds[root]))


@pytest.mark.mpi_ranks(2)
def test_a_product_that_underflows_keeps_its_derivative():
    tape = mw.Tape()
    x, y = tape.active(np.array(1e-200)), tape.active(np.array(1.0))
    tape.Allreduce(x, y, MPI.PROD)
    y.adjoint = RANK
    tape.reverse()
    assert (y.value, x.adjoint) == (0, 1e-200)


def test_passive_data_on_all_ranks_or_some():
    tape, total = mw.Tape(), np.zeros(1, int)
    tape.Allreduce(np.ones(1, int), total, MPI.BOR)
    assert total == 1 and not tape._steps
    x, y = tape.active(np.ones(1)), tape.active(np.zeros(SIZE))
    tape.Gather(x if RANK % 2 else np.ones(1), y if RANK == 0 else None)
    y.adjoint = 5
    tape.reverse()
    assert x.adjoint == 5 * (RANK % 2)


@pytest.mark.mpi_ranks(2, 4)
def test_a_mistake_on_one_rank_raises_on_all():
    tape = mw.Tape()
    x, y = tape.active(np.ones(2)), tape.active(np.zeros(2 * SIZE))
    with pytest.raises(ValueError, match="differ in count"):
        tape.Bcast([x, 1 + (RANK == 1)])
    with pytest.raises(ValueError, match="rank 1 sends 2 cells to rank 0, which expects 1"):
        tape.Gatherv([x, 1 + (RANK == 1)], [y, 1])
    with pytest.raises(ValueError, match="2 cells where the other has 1"):
        tape.Gather(x, y[:SIZE])
    with pytest.raises(ValueError, match="no derivative"):
        tape.Allreduce(IN_PLACE, x, MPI.LOR if RANK else MPI.SUM)
    assert not y.value.any()
