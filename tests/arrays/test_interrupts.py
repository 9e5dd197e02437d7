"""A blocking call that a timeout or a signal breaks off: every rank still sees each step once, in order."""

import ctypes
import operator
import signal
from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from middleware.arrays import scattered
from middleware.collectives import reductions
from middleware.context.interrupts import Turns
from middleware.requests.settings import settings
from support.interrupts import Alarm, interrupting

pytestmark = pytest.mark.mpi_ranks(2, 3)
WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
LAST, WIDE = SIZE - 1, 3000  # rows above Open MPI's eager limit
equal = np.testing.assert_array_equal


class Case:
    """`fill` sets the values of a step, and resets the results. `check` gets what `call` returned."""

    sends_values = True

    def __init__(self, nodes):
        self.nodes = nodes
        self.u, self.v = (self.array(shadow=1) for _ in range(2))
        self.whole = np.arange(4.0 * SIZE * WIDE).reshape(4 * SIZE, WIDE)

    def array(self, dtype=float, shadow=0):
        return mw.zeros(mw.Template((4 * SIZE, WIDE), ("block", "*"), self.nodes), dtype, shadow)

    def fill(self, step):
        self.u.padded, self.v.padded = -1, -1
        self.u.local = self.whole[self.u.indices()] + step


class Reflect(Case):
    def call(self):
        self.u.reflect(periodic=True)

    def check(self, step, _):
        equal(self.u.padded, np.pad(self.whole + step, 1, "wrap")[4 * RANK :][:6])


class MovingWall(Case):
    def fill(self, step):
        super().fill(step)
        self.wall = step + 0.5

    def call(self):
        self.u.reflect(wall=self.wall)

    def check(self, step, _):
        equal(self.u.padded, np.pad(self.whole + step, 1, constant_values=step + 0.5)[4 * RANK :][:6])


class ReduceShadow(Case):
    def fill(self, step):
        self.u.padded = step

    def call(self):
        self.u.reduce_shadow(width=(1, 0), periodic=True)

    def check(self, step, _):
        equal(self.u.local[:, 0], [2 * step, step, step, 2 * step])


class ReflectGhosts(Case):
    def __init__(self, nodes):
        super().__init__(nodes)
        needed = np.random.default_rng(RANK).permutation(4 * SIZE)
        self.x = self.array(shadow=mw.Ghosts(self.u.template, needed))

    def fill(self, step):
        self.x.padded, self.x.local = -1, self.whole[self.x.indices()] + step

    def call(self):
        self.x.reflect()

    def check(self, step, _):
        equal(self.x.padded, (self.whole + step)[self.x.indices(padded=True)])


class Gmove(Case):
    def call(self):
        mw.gmove(self.v, self.u[::-1])

    def check(self, step, _):
        equal(self.v.local, (self.whole + step)[::-1][self.v.indices()])


class CastingGmove(Gmove):
    def __init__(self, nodes):
        super().__init__(nodes)
        self.v = self.array(np.float32)


class OneSidedGmove(Gmove):
    def call(self):
        mw.gmove(self.v, self.u[::-1], mode="in")


class OverlappingGmove(Case):
    def call(self):
        mw.gmove(self.u[:-1], self.u[1:])

    def check(self, step, _):
        equal(self.u.local, (np.r_[self.whole[1:], self.whole[-1:]] + step)[self.u.indices()])


class GmoveToANewNdarray(Case):
    def call(self):
        mw.gmove(column := np.empty(4 * SIZE), self.u[:, 5])
        return column

    def check(self, step, column):
        equal(column, self.whole[:, 5] + step)


class Gather(Case):
    def call(self):
        return self.u.gather()

    def check(self, step, whole):
        equal(whole, None if RANK else self.whole + step)


class Scatter(Case):
    def fill(self, step):
        self.u.padded, self.given = -1, getattr(self, "given", self.whole.copy())
        self.given[...] = self.whole + step

    def call(self):
        self.u.scatter(self.given if RANK == 0 else None)

    def check(self, step, _):
        equal(self.u.local, self.whole[self.u.indices()] + step)


class ArraySum(Case):
    def fill(self, step):
        self.u.local = step + RANK

    def call(self):
        mw.reduction(self.u.local, on=self.nodes)

    def check(self, step, _):
        equal(self.u.local, SIZE * step + sum(range(SIZE)))


class ContiguousSum(Case):
    count = 3

    def fill(self, step):
        self.values = getattr(self, "values", np.empty(self.count))
        self.values[:] = np.arange(self.count) + step

    def call(self):
        mw.reduction(self.values, on=self.nodes)

    def check(self, step, _):
        equal(self.values, SIZE * (np.arange(self.count) + step))


class LongSum(ContiguousSum):
    count = 50_000  # of several chunks


class ExactSum(Case):
    def call(self):
        return self.u.sum()

    def check(self, step, total):
        assert total == (self.whole + step).sum()


class ScalarSum(Case):
    def fill(self, step):
        self.step = step

    def call(self):
        return mw.reduction(self.step, on=self.nodes)

    def check(self, step, total):
        assert total == SIZE * step


class LocatedMaximum(ScalarSum):
    def call(self):
        return mw.reduction(self.step + RANK, "firstmax", self.nodes, location=RANK)

    def check(self, step, found):
        assert found == (step + LAST, LAST)


class ArrayBcast(ArraySum):
    def call(self):
        mw.bcast(self.u.local, 0, self.nodes)

    def check(self, step, _):
        equal(self.u.local, step)


class ObjectBcast(ScalarSum):
    def call(self):
        return mw.bcast(None if RANK else [self.step] * 50_000, 0, self.nodes)

    def check(self, step, values):
        assert values == [step] * 50_000


class LongBcast(Case):
    """Of several chunks."""

    def fill(self, step):
        self.values = getattr(self, "values", np.empty(400_000))
        self.values[:] = -1 if RANK else np.arange(400_000) + step

    def call(self):
        mw.bcast(self.values, 0, self.nodes)

    def check(self, step, _):
        equal(self.values, np.arange(400_000) + step)


class PaddedCells(Case):
    """Their padding changes with each `fill`, though their values do not."""

    def __init__(self, nodes):
        super().__init__(nodes)
        self.cells = self.array(np.dtype([("flag", "i1"), ("value", np.longdouble)], align=True), 1)
        self.noise = np.random.default_rng(0)

    def fill(self, step):
        cells = self.cells.padded
        cells["value"], cells["flag"] = step, 1
        raw = cells.view(np.uint8).reshape(-1, cells.itemsize)
        raw[:, 1:8] = self.noise.integers(256)
        if np.finfo(np.longdouble).nmant == 63:
            raw[:, 26:] = self.noise.integers(256)

    def call(self):
        self.cells.reflect(periodic=True)

    def check(self, step, _):
        equal(self.cells.padded["value"], step)


class Barrier(ScalarSum):
    sends_values = False

    def call(self):
        mw.barrier(self.nodes)

    def check(self, step, _):
        pass  # a barrier too many or too few spoils the sum that ends the test


class SyncImages(Barrier):
    def call(self):
        mw.sync_images([rank for rank in range(SIZE) if rank != RANK], self.nodes)


class MakingAnArray(Barrier):
    def call(self):
        return self.array(shadow=1)

    def check(self, step, made):
        self.u = made


RETURN_NEW_VALUES = GmoveToANewNdarray, Gather, MakingAnArray, ExactSum
SEND_ON_THE_ROOT_ONLY = Scatter, ArrayBcast, LongBcast, ObjectBcast
CASES = [
    *(Reflect, ReduceShadow, Gmove, CastingGmove, OneSidedGmove, OverlappingGmove, ArraySum, ScalarSum),
    *(MovingWall, ReflectGhosts, ContiguousSum, LongSum),
    *(PaddedCells, LocatedMaximum, Barrier, SyncImages, *RETURN_NEW_VALUES, *SEND_ON_THE_ROOT_ONLY),
]


def interrupted(call, victim, kind):
    """The error and the result of `call` on the victim, which the other ranks make only afterwards."""
    error = result = None
    if victim == RANK:
        try:
            with interrupting(kind):
                result = call()
        except kind as caught:
            error = caught
    WORLD.Barrier()
    return error, result if victim == RANK else call()


def run_step(case, step, victim, remedy, kind):
    """Whether the call was interrupted here. It may have had no need to wait."""
    case.fill(step)
    error, result = interrupted(case.call, victim, kind)
    if error is not None:
        assert "still pending" in error.__notes__[0] and isinstance(error.request, mw.Request)
        sends_values = case.sends_values and (RANK == 0 or not isinstance(case, SEND_ON_THE_ROOT_ONLY))
        if remedy == "fill and repeat":
            case.fill(step)
        if remedy == "wait" and not isinstance(case, RETURN_NEW_VALUES):
            result = error.request.wait()
        elif remedy == "free" or (remedy == "go on" and not sends_values):
            error.request.Free()
            return True
        elif remedy == "go on":
            return True
        else:
            result = case.call()
    case.check(step, result)
    return error is not None


@pytest.mark.parametrize("check", [False, True], ids=["unchecked", "checked"])
@pytest.mark.parametrize("make", CASES)
def test_the_ranks_stay_in_step(make, check, comm, monkeypatch):
    monkeypatch.setitem(vars(settings()), "check", check)
    case, interrupts = make(mw.Nodes(comm=comm)), 0
    remedies = "repeat", "fill and repeat", "wait", "go on", "free"
    for step, (victim, remedy) in enumerate([(v, r) for v in (0, LAST) for r in remedies], 1):
        interrupts += run_step(case, 2 * step, victim, remedy, [Alarm, KeyboardInterrupt][step % 2])
        case.fill(2 * step + 1)
        case.check(2 * step + 1, case.call())
    assert mw.reduction(interrupts, on=case.nodes) >= len(remedies)
    Reflect.fill(case, 0)
    Reflect.call(case)
    Reflect.check(case, 0, None)


class Migrate(ScalarSum):
    def call(self):
        return mw.migrate(np.arange(SIZE), np.full((SIZE, WIDE), RANK + self.step), on=self.nodes)

    def check(self, step, moved):
        equal(moved[0][:, -1], np.arange(SIZE) + step)


class Take(Case):
    def fill(self, step):
        super().fill(step)
        self.index = np.arange(4 * SIZE), step

    def call(self):
        return self.u.take(self.index)

    def check(self, step, cells):
        equal(cells, self.whole[:, step] + step)


class Put(Take):
    def call(self):
        self.u.put(self.index, 1, "sum")

    def check(self, step, _):
        equal(self.u.local[:, step], self.whole[self.u.indices()][:, step] + step + SIZE)


class MigratePaddedCells(PaddedCells):
    def call(self):
        return mw.migrate(np.arange(SIZE), self.cells.padded[:SIZE], on=self.nodes)

    def check(self, step, moved):
        equal(moved[0]["value"], np.full((SIZE, WIDE + 2), step))


@pytest.mark.parametrize("check", [False, True], ids=["unchecked", "checked"])
@pytest.mark.parametrize("make", [Migrate, MigratePaddedCells, Take, Put])
def test_a_call_that_delivers_rows_can_only_be_repeated(make, check, comm, monkeypatch):
    monkeypatch.setitem(vars(settings()), "check", check)
    case = make(mw.Nodes(comm=comm))
    for step, victim in enumerate([0, LAST, 0]):
        case.fill(step)
        if victim == RANK:
            with pytest.raises(Alarm) as error, interrupting(Alarm):
                case.call()
            assert "before any other collective" in error.value.__notes__[0]
            case.fill(step + 1)
            for other in case.call, partial(mw.barrier, case.nodes), case.array:
                with pytest.raises(MPI.Exception, match="out of step"):
                    other()
            case.fill(step)
        WORLD.Barrier()
        case.check(step, case.call())
    case.array()  # the one that was refused was not counted


def test_a_take_goes_on_from_its_answers(comm, monkeypatch):
    case, pick = Take(mw.Nodes(comm=comm)), scattered.pick
    case.fill(1)
    if RANK == 0:
        with ExitStack() as stack, pytest.raises(Alarm):
            monkeypatch.setattr(
                scattered, "pick", lambda *a: stack.enter_context(interrupting(Alarm)) or pick(*a)
            )
            case.call()
        monkeypatch.undo()
        WORLD.Barrier()
    else:
        monkeypatch.setattr(scattered, "pick", lambda *a: WORLD.Barrier() or pick(*a))
    case.check(1, case.call())


@pytest.mark.parametrize("make", [Reflect, ArraySum])
def test_a_timeout_says_what_to_do_however_often_it_comes(make, comm, monkeypatch):
    case = make(mw.Nodes(comm=comm))
    for step in range(1, 4):
        case.fill(step)
        if RANK == 0 and step == 2:
            with monkeypatch.context() as patch:
                patch.setitem(vars(settings()), "timeout", 0.01)
                for _ in range(2):
                    with pytest.raises(TimeoutError) as caught:
                        case.call()
                    assert "Make it again with the same values" in str(caught.value) and caught.value.request
        WORLD.Barrier()
        case.check(step, case.call())


@pytest.mark.parametrize(
    "make", [Reflect, ReduceShadow, CastingGmove, OneSidedGmove, Scatter, ArraySum, ArrayBcast]
)
def test_a_call_that_is_left_behind_writes_nothing_more(make, comm):
    case = make(mw.Nodes(comm=comm))
    case.fill(1)
    error, _ = interrupted(case.call, LAST, Alarm)
    if RANK == LAST:
        case.u.padded = case.v.padded = 7
    mw.barrier(case.nodes)
    if RANK == LAST:
        error.request.Free()
    mw.barrier(case.nodes)
    assert RANK != LAST or ((case.u.padded == 7).all() and (case.v.padded == 7).all())


@pytest.mark.parametrize("make", [Reflect, ScalarSum, ArraySum])
def test_several_steps_in_a_row_may_be_left_behind(make, comm):
    case = make(mw.Nodes(comm=comm))
    for step in range(3 * (RANK == 0)):
        case.fill(step)
        with pytest.raises(Alarm), interrupting(Alarm):
            case.call()
    WORLD.Barrier()
    for step in range(3 * (RANK == 0), 5):
        case.fill(step)
        case.check(step, case.call())


def test_a_wait_for_the_pending_call_may_be_interrupted_too(comm):
    case = Reflect(mw.Nodes(comm=comm))
    case.fill(1)

    def twice():
        try:
            case.call()
        except Alarm as error:
            with interrupting(KeyboardInterrupt):
                error.request.Wait()

    if RANK == 0:
        with pytest.raises(KeyboardInterrupt), interrupting(Alarm):
            twice()
        case.u.padded = 7
    WORLD.Barrier()
    RANK and case.call()
    mw.barrier(case.nodes)
    assert RANK or (case.u.padded == 7).all()


def test_a_call_that_a_signal_breaks_off_half_way_is_never_begun_again(comm, monkeypatch):
    def breaking(*_):
        raise KeyboardInterrupt
        yield

    nodes = mw.Nodes(comm=comm)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as caught:
        patch.setattr(reductions, "_reduce_numbers", breaking)
        mw.reduction(2**70, on=nodes)
    assert "broken off half way" in caught.value.__notes__[0]
    for _ in range(2):
        with pytest.raises(MPI.Exception, match="out of step"):
            mw.reduction(1, on=nodes)


@pytest.mark.mpi_ranks(2)
def test_a_signal_while_python_takes_over_a_begun_call_does_not_let_it_begin_again(comm, monkeypatch):
    def breaking(*_):
        raise KeyboardInterrupt

    nodes = mw.Nodes(comm=comm)
    mw.barrier(nodes)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Turns, "_next", breaking)
        mw.reduction(np.ones(1 + RANK), on=nodes)  # the compiled call sees that they differ
    with pytest.raises(MPI.Exception, match="broke an earlier call off"):
        mw.reduction(1, on=nodes)


@pytest.mark.mpi_ranks(1)
def test_a_signal_during_the_work_of_a_reduction_leaves_it_pending():
    def handle(*_):
        raise Alarm

    values, earlier = np.full(1 << 16, 0.5), signal.signal(signal.SIGUSR1, handle)
    mw.reduction(values)
    # With no Python between the two calls, the handler has not run when the reduction begins.
    calls = partial(ctypes.CDLL(None)["raise"], signal.SIGUSR1), partial(mw.reduction, values)
    with pytest.raises(Alarm) as caught:
        list(map(operator.call, calls))
    signal.signal(signal.SIGUSR1, earlier)
    assert caught.value.request.wait() is values and (values == 0.5).all()


def test_a_long_sum_that_is_broken_off_among_its_chunks_gives_the_array_its_values_back(comm):
    def handle(*_):
        if values[5] != start[5] + RANK:
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise Alarm

    nodes, start = mw.Nodes(comm=comm), np.arange(2_000_000.0)
    values, earlier = start + RANK, signal.signal(signal.SIGALRM, handle)
    mw.barrier(nodes)
    if RANK == LAST:
        signal.setitimer(signal.ITIMER_REAL, 2e-4, 2e-4)
        with pytest.raises(Alarm):
            mw.reduction(values, on=nodes)
        equal(values, start + RANK)
    signal.signal(signal.SIGALRM, earlier)
    equal(mw.reduction(values, on=nodes), SIZE * start + sum(range(SIZE)))


def test_set_up_calls_resume_too(tmp_path):
    comm, path = WORLD.Dup(), WORLD.bcast(tmp_path / "u.npy")

    def repeated(call):
        error, result = interrupted(call, 0, Alarm)
        assert (error is not None) == (RANK == 0)
        return call() if error else result

    nodes = repeated(lambda: mw.Nodes(comm=comm))
    u, coarray = mw.zeros(mw.Template(6, onto=nodes)), repeated(lambda: mw.Coarray(1, int, nodes))
    u.local = 5
    repeated(lambda: u.save(path))
    u.local = 0
    repeated(lambda: u.load(path))
    repeated(u.expose)
    repeated(coarray.free)
    equal(u.gather(None), [5] * 6)
    comm.Free()


def test_a_set_up_call_cannot_be_left_behind(comm):
    nodes = mw.Nodes(comm=comm)
    if RANK == 0:
        with pytest.raises(Alarm), interrupting(Alarm):
            mw.Coarray(1, int, nodes)
        with pytest.raises(MPI.Exception, match=r"interrupted in another call \(making a coarray"):
            mw.barrier(nodes)
    WORLD.Barrier()
    mw.Coarray(1, int, nodes).free()
