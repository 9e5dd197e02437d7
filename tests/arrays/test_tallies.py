"""Collectives on the compiled path: all ways into one call, and ranks that differ in theirs."""

import pickle
import sys
import tracemalloc

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from middleware.context import segments
from middleware.requests.settings import settings
from middleware.transfer import hosts
from support.collectives import check_collectives

pytestmark = pytest.mark.mpi_ranks(1, 2, 3, 4)
WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
equal = np.testing.assert_array_equal


@pytest.fixture(params=["as it is", "two hosts", "hosts of two"])
def nodes(request, comm, monkeypatch):
    """Ranks that take themselves to be on different hosts talk by MPI."""
    if request.param != "as it is":
        host = RANK % 2 if request.param == "two hosts" else RANK // 2
        monkeypatch.setattr(hosts, "host_id", lambda: segments.host_id() and 1 + 2 * host)
    return mw.Nodes(comm=comm)


def test_every_rank_gets_the_same_bits(nodes):
    check_collectives(nodes)


def test_a_blocking_call_matches_an_async_one_whose_starter_sits_in_plain_mpi(nodes):
    for count in 2, 1500, 5000:
        for starter in 0, SIZE - 1:
            values, async_id = np.full(count, RANK + 1.0), 5 if starter == RANK else None
            mw.reduction(values, on=nodes, async_id=async_id)
            mw.barrier(nodes, async_id)
            WORLD.Barrier()
            mw.wait_async(5)
            equal(values, SIZE * (SIZE + 1) / 2)


def test_async_calls_complete_on_the_others_while_one_sits_in_plain_mpi(nodes):
    for sitter in 0, SIZE - 1:
        arrays = [np.full(count, RANK) for count in (1, 9, 2000, 9, 30_000, 1)]
        for k, array in enumerate(arrays):
            (mw.bcast if k % 2 else mw.reduction)(array, SIZE - 1 if k % 2 else "max", nodes, async_id=k)
        if sitter == RANK:
            WORLD.Barrier()
        mw.wait_async(*reversed(range(len(arrays))))
        if sitter != RANK:
            WORLD.Barrier()
        equal(np.concatenate(arrays), SIZE - 1)


def test_ranks_may_differ_in_how_their_arrays_lie(nodes):
    for count in 6, 6000:
        whole = np.arange(2.0 * count).reshape(2, -1)
        mine = [whole.copy(), np.asfortranarray(whole), np.repeat(whole, 2, 1)[:, ::2]][RANK % 3]
        equal(mw.reduction(mine, on=nodes), whole * SIZE)
        mine += RANK
        equal(mw.bcast(mine, on=nodes), whole * SIZE)


@pytest.mark.mpi_ranks(2, 3, 4)
def test_different_calls_raise_on_all_ranks(nodes):
    calls = [
        lambda: mw.barrier(nodes),
        lambda: mw.reduction(1.0, on=nodes),
        lambda: mw.reduction((1.0,), on=nodes),
        lambda: mw.reduction(np.ones(()), on=nodes),
        lambda: mw.reduction(np.ones(9000), on=nodes),
        lambda: mw.bcast(1, 0, nodes),
        lambda: mw.bcast(1, 1, nodes),
        lambda: mw.zeros(mw.Template(4, onto=nodes)),
    ]
    for ours, theirs in zip(calls, calls[1:] + calls[:1], strict=True):
        with pytest.raises(ValueError, match="ranks differ in"):
            (theirs if RANK == SIZE - 1 else ours)()
    assert mw.reduction(1, on=nodes) == SIZE


@pytest.mark.parametrize(
    ("value", "op", "result"),
    [
        ((), "sum", ()),
        (
            (1, 2.5, np.float32(1), np.int8(100), True),
            "sum",
            (SIZE, 2.5 * SIZE, 1.0 * SIZE, 100 * SIZE, SIZE),
        ),
        ((0.5 if RANK else 0, RANK), "max", (0.5 if SIZE > 1 else 0, SIZE - 1)),
        ((2**70, 1j), "sum", (SIZE * 2**70, SIZE * 1j)),
        ((2, 0.5), "prod", (2**SIZE, 0.5**SIZE)),
        ((1 << RANK, RANK == 0), "|", (2**SIZE - 1, True)),
        ((RANK, 0.5), "and", (False, True)),
        ((RANK == 0, False), "neqv", (True, False)),
        (tuple(range(40)), "min", tuple(range(40))),
        (1 + 2j, "sum", SIZE * (1 + 2j)),
        (2j if RANK == 0 else 0, "sum", 2j),
    ],
    ids=range(11),
)
def test_numbers_keep_their_kind(value, op, result):
    for _ in range(2):
        assert repr(mw.reduction(value, op)) == repr(result)


@pytest.mark.mpi_ranks(2)
def test_a_broadcast_is_async_on_all_ranks_or_on_none(nodes):
    with pytest.raises(ValueError, match="another call"):
        mw.bcast(np.ones(3), 0, nodes, async_id=1 if RANK else None)
        mw.wait_async(1)


@pytest.mark.mpi_ranks(2)
def test_a_very_large_broadcast_takes_no_second_array():
    values = np.full(5 << 20, RANK + 1.0)
    mw.barrier()
    tracemalloc.start()
    mw.bcast(values)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < values.nbytes / 8 and (values == 1).all()


def test_a_tuple_holds_only_numbers():
    with pytest.raises(TypeError, match=r"value\[1\] is of type str"):
        mw.reduction((1, "2"))
    with pytest.raises(TypeError, match="value is of type tuple"):
        mw.reduction((1, 2), "firstmax", location=0)


def python_frames_of(call):
    frames = []
    for _ in range(3):
        frames.clear()
        sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame.f_globals["__name__"]))
        try:
            call()
        finally:
            sys.setprofile(None)
    return [name for name in frames if name.startswith("middleware") and "requests" not in name]


@pytest.mark.mpi_ranks(1)
def test_repeated_calls_run_no_python():
    u, v, small, nodes = mw.zeros((8, 8), shadow=1), mw.zeros((8, 8)), np.ones(3), mw.Nodes()
    for call in [
        mw.barrier,
        lambda: mw.reduction(1.5),
        lambda: mw.reduction((1, 2.0), MPI.MAX, on=nodes),
        lambda: mw.reduction(np.ones(50_000)),
        lambda: (mw.reduction(small, async_id=1), mw.bcast(small, async_id=1), mw.wait_async(1)),
        lambda: (u.reflect(np.int64(1), async_id=2), mw.wait_async(2)),
        lambda: [mw.gmove(v[k], u[np.int64(k)][::-1]) for k in range(8)],
        lambda: mw.gmove(np.empty(()), u[3, 3]),
        lambda: mw.gmove(u[1], np.ones(8)),
    ]:
        assert not python_frames_of(call)


def test_the_compiled_functions_pickle_by_name():
    assert all(pickle.loads(pickle.dumps(each)) is each for each in (mw.reduction, mw.barrier, mw.gmove))


@pytest.mark.mpi_ranks(2, 3)
def test_ranks_count_their_calls_alike_after_a_reduction_has_met_a_reflect(comm, monkeypatch):
    nodes = mw.Nodes(comm=comm)
    with monkeypatch.context() as patch:
        patch.setitem(vars(settings()), "check", True)
        u = mw.zeros(mw.Template(SIZE, onto=nodes), shadow=1)
        with pytest.raises(ValueError, match="differ in operation"):
            mw.reduction(1, on=nodes) if RANK else u.reflect()
    for _ in range(2):  # its packets go by that count
        equal(mw.migrate(np.arange(SIZE), np.full(SIZE, RANK), on=nodes)[0], np.arange(SIZE))
