"""Right programs match: with few tags, and whatever each rank's print options or integer types."""

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from middleware.requests.settings import settings

pytestmark = pytest.mark.mpi_ranks(2, 3)
RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
LEFT = (RANK - 1) % SIZE
equal = np.testing.assert_array_equal


@pytest.fixture
def nodes(comm, monkeypatch):
    """Their exchanges go by message, with the fewest tags that MPI may have."""
    monkeypatch.setitem(vars(settings()), "shared_memory", False)
    made = mw.Nodes(comm=comm)
    made._context.tag_ub = 32_767
    return made


def rows(nodes, columns, dtype=float):
    return mw.zeros(mw.Template((SIZE, columns), ("block", "*"), nodes), dtype, [(1, 0), 0])


def test_thousands_of_slabs_in_any_order(nodes):
    arrays, rng = [rows(nodes, 1024) for _ in range(3)], np.random.default_rng(RANK)
    requests = [mw.partitioned_reflect_init(u, 1024, axis=1, periodic=True) for u in arrays]
    for k, u in enumerate(arrays):
        u.local = np.arange(1024) + 10_000 * k + RANK / 4
    mw.Prequest.Startall(requests)
    for k, slab in (divmod(each, 1024) for each in rng.permutation(3 * 1024)):
        requests[k].Pready(slab)
    mw.Request.Waitall(requests)
    for k, u in enumerate(arrays):
        equal(u.padded[0], np.arange(1024) + 10_000 * k + LEFT / 4)


def test_slabs_past_the_last_tag_are_refused_at_init_until_some_are_freed(nodes):
    nodes._context.tag_ub = 127
    u = rows(nodes, 16)
    kept = [mw.partitioned_reflect_init(u, 16, axis=1) for _ in range(2)]
    kept[RANK % 2].Free()  # each block is still held on some rank
    with pytest.raises(MPI.Exception, match="partitions=1 needs as many tags"):
        mw.partitioned_reflect_init(u, 1, axis=1)
    kept[1].free()
    with mw.partitioned_reflect_init(u, 16, axis=1, periodic=True) as request:
        u.local = RANK
        request.Start()
        request.Pready_range(0, 15)
        request.Wait()
    equal(u.padded[0], LEFT)


def test_hundreds_of_reflects_and_gmoves_in_any_order(nodes):
    sources, targets = ([rows(nodes, 1 + k % 3) for k in range(300)] for _ in range(2))
    for k, u in enumerate(sources):
        u.local = k + RANK / 4
    for k, moves in (divmod(each, 2) for each in np.random.default_rng(RANK).permutation(600)):
        if moves:
            mw.gmove(targets[k], sources[k][::-1], async_id=0)
        else:
            sources[k].reflect(periodic=True, async_id=0)
    mw.wait_async(0)
    for k in range(300):
        equal(sources[k].padded[0], k + LEFT / 4)
        equal(targets[k].local, k + (SIZE - 1 - RANK) / 4)


@pytest.mark.mpi_ranks(2)
def test_arrays_that_do_share_a_tag_say_so(nodes):
    nodes._context.tag_ub = 15
    first, _, _, second = (rows(nodes, 1) for _ in range(4))
    for u in [first, second][:: 1 if RANK else -1]:
        u.reflect(periodic=True, async_id=0)
    with pytest.raises(MPI.Exception, match="shares its tag with reflect of array"):
        mw.wait_async(0)


@pytest.mark.parametrize("check", [False, True], ids=["unchecked", "checked"])
@pytest.mark.parametrize("options", [{"legacy": "1.25"}, {"legacy": "1.13"}, {"precision": 1, "sign": "+"}])
def test_print_options_and_integer_types_are_no_part_of_a_call(options, check, monkeypatch):
    monkeypatch.setitem(vars(settings()), "check", check)
    n = np.int64 if RANK else int
    with np.printoptions(**options if RANK else {}):
        dist = mw.GBlock([n(2)] * SIZE), mw.Cyclic(n(2))
        template = mw.Template((n(2 * SIZE), n(4)), dist, mw.Nodes((n(SIZE), n(1))))
        for dtype, wall in [
            *[(dtype, 1 / 3) for dtype in "efdgDG"],
            *[("i2", 3), ("?", True), ("S2", b"a"), ("U2", "a"), ("M8[s]", np.datetime64(5, "s"))],
            ([("a", "f8", 2), ("b", "g")], 1 / 3),
        ]:
            u = mw.zeros(template, dtype, (n(1), n(0)))
            u.reflect(width=(n(1), n(0)), wall=wall)
            assert RANK or (u.padded[0] == np.full(4, wall, dtype)).all()
        u = mw.zeros(template, shadow=(1, 0))
        u.local = 1
        mw.gmove(u[n(0), n(1) : n(3)], u[n(-1), :: n(2)])
        mw.partitioned_reflect_init(u, n(2), n(0), wall=0.1).Free()
        mw.Coarray((n(2),)).free()
        equal(u.gather(n(0)), None if RANK else 1)
        assert mw.bcast(RANK, n(1)) == 1
        mw.barrier(mw.Nodes()[n(0) : n(2)])


def test_walls_that_differ_in_the_last_digit_are_another_call():
    u = mw.zeros(2 * SIZE, np.longdouble, 1)
    with np.printoptions(precision=1), pytest.raises(ValueError, match=r"another call|differ in wall"):
        u.reflect(wall=1 + RANK * np.finfo(np.longdouble).eps)
