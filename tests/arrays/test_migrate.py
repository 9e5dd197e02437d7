"""`migrate`, against a serial NumPy model."""

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from middleware.binding import _core
from middleware.requests.settings import settings

pytestmark = pytest.mark.mpi_ranks(1, 2, 3, 4)
WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
LAST = SIZE - 1
FORMS = [
    ("f8", ()),
    ("i4", ()),
    ("f4", (3,)),
    ("?", ()),
    ("S5", (2, 2)),
    ("i1,>f8", ()),
    ("M8[s]", ()),
    ("f8", (0,)),
]


def random_table(rng, rank, forms, most_rows):
    rows, share = rng.integers(most_rows) * (rng.random() < 0.8), rng.choice([0, 0.05, 0.5, 1])
    ranks = np.where(rng.random(rows) < share, rng.choice([-1, MPI.PROC_NULL, *range(SIZE)], rows), rank)
    return ranks, *(rng.integers(0, 99, (rows, *shape)).astype(dtype) for dtype, shape in forms)


def check(rng, most_rows):
    forms = [FORMS[k] for k in (rng.integers(7), *rng.integers(8, size=rng.integers(3)))]
    tables = [random_table(rng, rank, forms, most_rows) for rank in range(SIZE)]
    ranks, *columns = tables[RANK]
    given = [np.repeat(each, 2, 0)[::2] if rng.random() < 0.3 else each.copy() for each in columns]
    moved = mw.migrate(ranks.astype(rng.choice(["i8", "i1", ">i4"])), *given)
    assert type(moved) is tuple and len(moved) == len(columns)
    for k, (new, old, kept) in enumerate(zip(moved, given, columns, strict=True), 1):
        expected = np.concatenate([table[k][table[0] == RANK] for table in tables], dtype=old.dtype)
        np.testing.assert_array_equal(new, expected, strict=True)
        np.testing.assert_array_equal(old, kept)
        assert not np.shares_memory(new, old) and new.flags.writeable


@pytest.mark.parametrize("checks", [False, True])
def test_rows_arrive_by_source_rank_and_then_in_their_order(checks, monkeypatch):
    monkeypatch.setitem(vars(settings()), "check", checks)
    rng = np.random.default_rng(int(checks))
    for most_rows in [3, 50] * 30 + [100_000] * 2:
        check(rng, most_rows)


def test_a_rank_with_no_room_in_the_mailbox_makes_all_use_messages(monkeypatch):
    post, rng = _core.post_packets, np.random.default_rng(2)
    monkeypatch.setattr(_core, "post_packets", lambda *given: post(*given) and RANK < LAST)
    for _ in range(5):
        check(rng, 50)
    monkeypatch.undo()
    check(rng, 50)


@pytest.mark.mpi_ranks(2, 3)
@pytest.mark.parametrize("checks", [False, True])
def test_the_rows_of_a_call_that_met_another_never_arrive_later(checks, monkeypatch):
    monkeypatch.setitem(vars(settings()), "check", checks)
    rng = np.random.default_rng(3)
    for odd in range(SIZE):
        for _ in range(odd + 1):
            with pytest.raises(ValueError, match="ranks differ in operation"):
                mw.migrate(np.arange(SIZE), np.zeros(SIZE)) if odd == RANK else mw.barrier()
        assert mw.migrate([], np.zeros(0))[0].size == 0
        check(rng, 50)


def test_lists_and_an_empty_float_array_serve():
    ranks, column = ([0, -1], [[1, 2], [3, 4]]) if RANK == LAST else (np.array([]), np.empty((0, 2), int))
    assert mw.migrate(ranks, column)[0].tolist() == [[1, 2]] * (RANK == 0)


def test_ranks_are_numbered_among_the_nodes_and_others_keep_their_rows():
    nodes, column = mw.Nodes()[SIZE // 2 :], np.array([RANK])
    expected = [RANK] if not nodes.is_member else list(range(SIZE // 2, SIZE)) * (nodes.rank == 0)
    assert mw.migrate([0], column, on=nodes)[0].tolist() == expected
    assert mw.migrate([0], column, on=mw.Template(SIZE, onto=nodes))[0].tolist() == expected
    with mw.task(nodes) as member:
        assert not member or mw.migrate([0], column)[0].tolist() == expected


@pytest.mark.parametrize(
    ("ranks", "columns", "kind", "message"),
    [
        ([0, SIZE], [[1.0, 2]], ValueError, rf"ranks\[1\] is {SIZE}, which is none of the nodes"),
        ([-1, 0, -7], [[1.0, 2, 3]], ValueError, r"ranks\[2\] is -7"),
        (np.array([2**64 - 1], np.uint64), [[1.0]], IndexError, rf"ranks\[0\] is {2**64 - 1}"),
        ([0, np.nan], [[1.0, 2]], TypeError, r"ranks\[1\] is nan"),
        ([[0]], [[1.0]], ValueError, r"ranks has shape \(1, 1\)"),
        ([0, 0], [[1.0, 2], [1.0]], ValueError, r"column 1 has shape \(1,\), but ranks has 2"),
        ([0], [1.0], ValueError, r"column 0 has shape \(\)"),
        ([0], [[None]], TypeError, "column 0 has dtype object"),
        ([0], [np.ma.array([1.0])], TypeError, "column 0 is of type MaskedArray"),
        ([0], [], ValueError, "no column"),
    ],
    ids=[str(k) for k in range(10)],
)
def test_bad_input_on_one_rank_raises_on_all_and_loses_no_row(ranks, columns, kind, message):
    everywhere, column = np.arange(SIZE), np.full(SIZE, float(RANK))
    with pytest.raises(kind, match=message):
        mw.migrate(ranks, *columns) if RANK == LAST else mw.migrate(everywhere, column + 50)
    assert mw.migrate([], column[:0])[0].size == 0
    assert mw.migrate(everywhere, column)[0].tolist() == list(range(SIZE))


@pytest.mark.mpi_ranks(2, 3)
def test_columns_that_differ_between_ranks_raise_on_all():
    for columns, message in [
        ([np.zeros(1, int)], "column 0: 'float64, in rows of shape .*int64"),
        ([np.zeros((1, 1))], r"column 0: .* rows of shape \(1,\)"),
        ([np.zeros(1)] * 2, "the number of columns"),
    ]:
        with pytest.raises(ValueError, match=f"migrate: ranks differ in {message}"):
            mw.migrate([0], *(columns if RANK else [np.zeros(1)]))


def test_equal_structures_match_however_they_were_spelled():
    aligned, plain = (np.dtype("f8,i8", align=each) for each in (True, False))
    with mw.task(mw.Nodes()[0]) as member:
        assert not member or len(mw.migrate([0], np.zeros(1, aligned))[0]) == 1
    assert len(mw.migrate([0], np.zeros(1, plain))[0]) == SIZE * (RANK == 0)
