"""The executor, on hand-made plans that shift a vector round a ring."""

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from middleware.binding import _core
from middleware.context.context import context_of
from middleware.geometry.plan import Loop, Move, Plan, Section
from middleware.transfer import hosts
from middleware.transfer.exchange import Exchange, Label
from middleware.transfer.work import Work

pytestmark = pytest.mark.mpi_ranks(2, 3)
WORLD = MPI.COMM_WORLD
LEFT, RIGHT = (WORLD.rank - 1) % WORLD.size, (WORLD.rank + 1) % WORLD.size
SIZES = [1, 700, 100_000]


def whole(length, start=0):
    return Section(0, (start,), (Loop(0, 1, length),))


class Shift:
    """Sends `source` to the right. Unless `wrap`, the last rank only receives and the first only sends."""

    def __init__(self, length, stream="a", comm=WORLD, wrap=True, add=False, arguments=()):
        self.source, self.memory = np.zeros(length), np.full(length + 2, -1.0)
        self.target = self.memory[1:-1]
        plan = Plan(
            sends=(Move(RIGHT, whole(length), whole(length)),) * (wrap or RIGHT > 0),
            receives=(Move(LEFT, whole(length), whole(length)),) * (wrap or WORLD.rank > 0),
        )
        context = context_of(comm)
        self.host = hosts.connect(context)
        label = Label("shift", "x", stream, arguments)
        self.request = Work(context, label, plan, [self.source], [self.target], adds=add).persistent()

    def start(self, value):
        self.source[:] = np.arange(self.source.size) + 1000 * WORLD.rank + value
        self.request.Start()

    def check(self, value):
        self.request.Wait()
        np.testing.assert_array_equal(self.target, np.arange(self.source.size) + 1000 * LEFT + value)


@pytest.fixture
def cramped(monkeypatch):
    """A communicator whose mailbox holds 256 KiB per rank."""
    monkeypatch.setattr(hosts, "_room_per_rank", lambda ranks: (1 << 18, hosts.PAGES))
    monkeypatch.setattr(hosts, "_warned", False)
    comm = WORLD.Dup()
    if not all(WORLD.allgather(hosts.connect(context_of(comm)).neighbour(RIGHT, 8) is not None)):
        pytest.skip("needs all ranks on one host")
    yield comm
    comm.Free()


@pytest.mark.parametrize("length", SIZES)
def test_a_sender_that_runs_ahead_never_overwrites_what_is_unread(length):
    shift = Shift(length, wrap=False)
    for step in range(30):
        shift.start(step)
        if WORLD.rank:
            shift.check(step)
        shift.request.Wait()
        shift.source[:] = -7


@pytest.mark.parametrize("length", SIZES)
def test_a_rank_in_a_plain_mpi_call_holds_nobody_up(length):
    shift = Shift(length)
    for step in range(4):
        shift.start(step)
        if WORLD.rank == step % WORLD.size:
            shift.check(step)
        WORLD.Barrier()
        shift.check(step)


def test_both_ways_of_packing_for_another_core_deliver():
    shift = Shift(701)
    for step in range(20):  # past the first trial of streaming stores
        shift.start(step)
        shift.check(step)


def test_streams_started_and_awaited_in_any_order_never_mix():
    rng = np.random.default_rng(WORLD.rank)
    shifts = [Shift(5, stream=k) for k in range(600)]
    for step in range(2):
        for k in rng.permutation(len(shifts)):
            shifts[k].start(k + step)
        for k in rng.permutation(len(shifts)):
            shifts[k].check(k + step)


def test_one_stream_matches_in_start_order_even_if_one_rank_binds_anew():
    first, second = Shift(9), Shift(9)
    for step in range(6):
        if WORLD.rank == 0:
            first = Shift(9)
        first.start(step)
        second.start(50 + step)
        second.check(50 + step)
        first.check(step)


@pytest.mark.parametrize("length", SIZES)
def test_ranks_that_differ_in_size_raise_and_stay_in_step(length):
    odd = Shift(length * (3 if WORLD.rank == 0 else 1))
    odd.start(0)
    if WORLD.rank < 2:
        with pytest.raises(ValueError, match=f"shift of x: rank {LEFT} made another call"):
            odd.request.Wait()
    odd.request.Wait()
    assert odd.memory[0] == odd.memory[-1] == -1
    good = Shift(length)
    good.start(5)
    good.check(5)


def test_ranks_that_differ_in_arguments_raise_though_the_sizes_agree():
    shift = Shift(4, arguments=WORLD.rank)
    shift.start(0)
    with pytest.raises(ValueError, match="another call"):
        shift.request.Wait()


def test_sums_wait_for_the_wait():
    adding, other = Shift(3, add=True), Shift(3, stream="b")
    adding.start(1)
    for step in range(3):
        other.start(step)
        other.check(step)
    assert adding.target.tolist() == [-1, -1, -1]
    adding.check(0)


def test_overlapping_memory_is_read_first():
    a = np.arange(8.0)
    plan = Plan(copies=(Move(WORLD.rank, whole(7), whole(7, 1)),))
    with Work(context_of(WORLD), Label("shift", "a", 0, ()), plan, [a], [a]).persistent() as request:
        request.Start()
        request.Wait()
    assert a.tolist() == [0, 0, 1, 2, 3, 4, 5, 6]


def test_a_request_freed_or_dropped_in_flight_still_finishes():
    freed, dropped = Shift(50_000, add=True), Shift(50_000, stream="b")
    freed.start(1)
    dropped.start(0)
    freed.request.Free()
    del dropped.request
    _core.wait_until(lambda: not any(isinstance(each, Exchange) for each in _core.in_flight()), "test")
    assert freed.target[-1] == dropped.target[-1] == 49_999 + 1000 * LEFT


def test_a_message_too_large_for_shared_memory_goes_by_mpi_with_one_warning(cramped):
    with pytest.warns(RuntimeWarning, match="too little room") as caught:
        shifts = [Shift(100_000, k, cramped) for k in range(2)]
    assert len(caught) == 1
    for shift in shifts:
        shift.start(3)
        shift.check(3)


def test_a_full_mailbox_spills_to_mpi_and_recovers(cramped):
    shifts = [Shift(7000, k, cramped) for k in range(12)]
    with pytest.warns(RuntimeWarning, match="no room left") as caught:
        for step in range(3):
            WORLD.Barrier()
            for k, shift in enumerate(shifts):
                # No rank reads before all have started, since only a test or wait reads.
                shift.start(k + step)
            WORLD.Barrier()
            for k, shift in reversed(list(enumerate(shifts))):
                shift.check(k + step)
    assert len(caught) == 1


def test_collectives_spill_too(cramped):
    nodes, arrays = mw.Nodes(comm=cramped), [np.full(2000, WORLD.rank + k) for k in range(40)]
    with pytest.warns(RuntimeWarning, match="no room left"):
        for array in arrays:
            mw.reduction(array, "max", nodes, async_id=1)
    WORLD.Barrier()
    large = mw.reduction(np.full(100_000, WORLD.rank), "max", nodes)
    mw.wait_async(1)
    for k, array in enumerate([large, *arrays[1:]]):
        np.testing.assert_array_equal(array, WORLD.size - 1 + k)


def test_shared_memory_holds_two_rounds_at_most_and_is_given_back():
    comm = WORLD.Dup()
    shift = Shift(100_000, comm=comm, wrap=False)
    mailbox = shift.host.mailbox
    if mailbox is None:
        pytest.skip("shared memory is off")
    before = mailbox.room
    for step in range(20):
        shift.start(step)
        shift.request.Wait()
    assert before - mailbox.room <= 2.25 * shift.source.nbytes
    WORLD.Barrier()
    del shift
    assert mailbox.room == before
    comm.Free()
