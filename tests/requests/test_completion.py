import sys
import threading
from contextlib import suppress

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from middleware.binding import _core
from middleware.compat.vendor import IS_INTEL_MPI
from middleware.compat.windows import create_window
from support.requests import (
    EMPTY,
    HAS_PERSISTENT_COLLECTIVES,
    completed,
    envelope,
    payload,
    raises_mpi,
    ring,
    used_status,
)

pytestmark = pytest.mark.mpi_ranks(1, 2, 3)

R = mw.Request


def by_waitall(requests):
    assert R.Waitall(requests) is True
    return list(range(len(requests)))


def by_testall(requests):
    while not R.Testall(requests):
        pass
    return list(range(len(requests)))


def by_waitany(requests):
    return list(iter(lambda: R.Waitany(requests), MPI.UNDEFINED))


def by_testany(requests):
    return [k for k, over in iter(lambda: R.Testany(requests), (MPI.UNDEFINED, True)) if over]


def by_waitsome(requests):
    return [k for indices in iter(lambda: R.Waitsome(requests), None) for k in indices]


def by_testsome(requests):
    return [k for indices in iter(lambda: R.Testsome(requests), None) for k in indices]


def by_peeking(requests):
    while not R.Get_status_all(requests):
        pass
    for _ in range(2):
        assert R.Get_status_some(requests) == list(range(len(requests)))
        assert R.Get_status_any(requests)[0] in range(len(requests))
    order = by_waitsome(requests)
    assert R.Get_status_some(requests) is None and R.Get_status_any(requests) == (MPI.UNDEFINED, True)
    return order


def by_parent(requests):
    mw.when_all(requests).Wait()
    return list(range(len(requests)))


def by_async_id(requests):
    mw.join_async(7, *requests)
    while not mw.test_async(7):
        pass
    return list(range(len(requests)))


WAYS = [by_waitall, by_testall, by_waitany, by_testany, by_waitsome, by_testsome, by_peeking]
WAYS += [by_parent, by_async_id]


@pytest.mark.parametrize("complete", WAYS)
def test_every_kind_of_request_in_one_list(comm, complete):
    left, right = ring(comm)
    plain, mine, got = MPI.Intracomm(comm), payload(comm.rank, 4), np.zeros((6, 4))
    u = mw.zeros(2 * comm.size, shadow=1)
    u.local[:] = comm.rank
    window = MPI.Win.Allocate(32, comm=plain)
    window.Lock_all()
    np.frombuffer(window.tomemory())[:] = mine
    window.Sync()
    comm.Barrier()
    persistent = [comm.Recv_init(got[0], left, 0), plain.Recv_init(got[1], left, 1)]
    persistent += [plain.Send_init(mine, right, 0), comm.Ssend_init(mine, right, 1)]
    persistent += [mw.reflect_init(u, periodic=True)]
    if HAS_PERSISTENT_COLLECTIVES:
        persistent += [comm.Bcast_init(got[5]), plain.Barrier_init()]
    mw.Prequest.Startall(persistent)
    native_generalized = MPI.Grequest.Start()
    native_generalized.Complete()
    requests = [
        *persistent,
        comm.Isend(mine, right, 2),
        plain.isend("hello", right, 3),
        comm.irecv(None, left, 3),
    ]
    requests += [
        comm.Iallreduce(np.ones(4), got[3]),
        comm.Mprobe(left, 2).Irecv(got[2]),
    ]
    if IS_INTEL_MPI:  # a test of its one-sided requests crashes after a persistent collective
        window.Get(got[4], left)
        window.Flush(left)
    else:
        requests += [window.Rget(got[4], left)]
    requests += [mw.Grequest.Start(poll_fn=mw.Grequest.Complete), native_generalized]

    assert sorted(complete(requests)) == list(range(len(requests)))
    assert (got[[0, 1, 2, 4]] == payload(left, 4)).all() and (got[3] == comm.size).all()
    assert (u.padded[0], u.padded[-1]) == (left, right)
    assert all(persistent) and not any(requests[len(persistent) :])
    assert R.Testany(requests) == (MPI.UNDEFINED, True)
    for request in persistent:
        request.Free()
    window.Unlock_all()
    window.Free()
    comm.Barrier()  # in MPICH 4.0, a rank may be left in that Free until the other calls MPI again


def test_lists_with_nothing_active(comm):
    inactive = [comm.Recv_init(bytearray(1)), MPI.COMM_SELF.Send_init(b"", 0)]
    for requests in [], [MPI.REQUEST_NULL, R(), *inactive]:
        for call, result in [
            (R.Waitany, MPI.UNDEFINED),
            (R.Testany, (MPI.UNDEFINED, True)),
            (R.Get_status_any, (MPI.UNDEFINED, True)),
            (R.waitany, (MPI.UNDEFINED, None)),
            (R.testany, (MPI.UNDEFINED, True, None)),
        ]:
            assert call(requests, status := used_status()) == result and envelope(status) == EMPTY
        assert R.Waitsome(requests) is R.Testsome(requests) is R.Get_status_some(requests) is None
        assert R.waitsome(requests) == R.testsome(requests) == (None, None)
        nothing = [None] * len(requests)
        for call, result in [
            (R.Waitall, True),
            (R.Testall, True),
            (R.Get_status_all, True),
            (R.waitall, nothing),
        ]:
            assert call(requests, statuses := [used_status()][: len(requests)]) == result
            assert [(*envelope(status), status.error) for status in statuses] == [(*EMPTY, 0)] * len(requests)
    inactive[1].Free()


def test_tests_that_fail_change_nothing(comm):
    pending = mw.Grequest.Start()
    assert R.Testany([pending]) == R.Get_status_any([pending]) == (MPI.UNDEFINED, False)
    assert R.Testsome([pending]) == R.Get_status_some([pending]) == []
    assert R.testany([pending]) == (MPI.UNDEFINED, False, None) and R.testsome([pending]) == ([], [])
    requests = [completed(1), comm.irecv(source=comm.rank), pending]
    comm.send(2, comm.rank)
    assert not R.Testall(requests) and R.testall(requests) == (False, None) and all(requests)
    pending.complete(3)
    assert R.waitall(requests) == [1, 2, 3] and not any(requests)


def test_lower_case_calls_return_objects_and_statuses(comm):
    def three():
        requests = [mw.Grequest.Start(), comm.irecv(tag=4), completed("made")]
        comm.ssend("sent", comm.rank, 4)
        return requests

    statuses, requests = [], three()
    assert R.waitsome(requests, statuses) == ([1, 2], ["sent", "made"])
    assert [status.tag for status in statuses] == [4, MPI.ANY_TAG]
    requests[0].complete("last")
    assert R.testall(requests) == (True, ["last", None, None])
    requests = three()
    assert [R.waitany(requests), R.testany(requests)] == [(1, "sent"), (2, True, "made")]
    assert requests[0].test() == (False, None)
    requests[0].complete(5)
    assert requests[0].get_status() and requests[0].wait() == 5 and requests[0].wait() is None


@pytest.mark.parametrize("finish", [R.Testall, R.Waitall, R.waitall, R.Waitsome])
def test_a_look_at_a_native_persistent_request_does_not_end_it(comm, finish):
    receive, pending = MPI.Comm.Recv_init(comm, bytearray(4)), mw.Grequest.Start()
    for tag in 5, 6:
        receive.Start()
        comm.Ssend(b"abc", comm.rank, tag)
        assert not R.Testall([receive, pending]) and R.Get_status_some([receive]) == [0]
        assert finish([receive], statuses := []) and envelope(statuses[0]) == (comm.rank, tag, 3)
        assert R.Waitany([receive]) == MPI.UNDEFINED
    receive.Free()
    pending.Complete()


def truncated_receive(comm, ours):
    """It has failed by the time that anything looks at it."""
    send = comm.Isend(b"too long", comm.rank, 1)
    comm.Probe(comm.rank, 1)
    request = (comm.Recv_init if ours else comm.Irecv)(bytearray(2), comm.rank, 1)
    if ours:
        request.Start()
    send.Free()
    return request


@pytest.mark.parametrize("ours", [True, False])
@pytest.mark.parametrize("pending_first", [True, False])
def test_waitall_reports_each_outcome_and_leaves_pending_requests_active(comm, ours, pending_first):
    good, pending, statuses = comm.Irecv(bytearray(3), tag=0), comm.Recv_init(bytearray(3), tag=2), []
    comm.Ssend(b"abc", comm.rank, 0)
    pending.Start()
    requests = [good, truncated_receive(comm, ours), pending][:: -1 if pending_first else 1]
    with raises_mpi(MPI.ERR_IN_STATUS, r"requests\[1\].*(?i:truncat)"):
        R.Waitall(requests, statuses)
    statuses = statuses[:: -1 if pending_first else 1]
    assert [status.error for status in statuses] == [MPI.SUCCESS, MPI.ERR_TRUNCATE, MPI.ERR_PENDING]
    assert envelope(statuses[0]) == (comm.rank, 0, 3) and not good
    comm.Send(b"def", comm.rank, 2)
    assert R.Waitany(requests) == requests.index(pending)


@pytest.mark.parametrize("ours", [True, False])
def test_some_calls_raise_in_status_and_any_calls_the_error_itself(comm, ours):
    with raises_mpi(MPI.ERR_TRUNCATE):
        R.Waitany([MPI.REQUEST_NULL, truncated_receive(comm, ours)])
    for call in R.Waitsome, R.Testsome, R.Testall, R.waitall:
        requests, statuses = [completed(), truncated_receive(comm, ours)], []
        with raises_mpi(MPI.ERR_IN_STATUS):
            call(requests, statuses)
        assert [status.error for status in statuses] == [MPI.SUCCESS, MPI.ERR_TRUNCATE]
        assert R.Waitsome(requests) is None
    with raises_mpi(MPI.ERR_IN_STATUS):
        R.Waitall([truncated_receive(comm, ours)])


@pytest.mark.parametrize("renew", [completed, lambda: MPI.COMM_SELF.Isend(b"", MPI.PROC_NULL)])
def test_no_request_starves_in_waitany(renew):
    lists = [[renew() for _ in range(5)] for _ in range(2)]
    served = [[], []]
    for _ in range(15):
        for requests, order in zip(lists, served, strict=True):
            order.append(R.Waitany(requests))
            requests[order[-1]] = renew()
    for order in served:
        assert all(set(order[k : k + 10]) == set(range(5)) for k in range(6))
    R.Waitall(lists[0] + lists[1])


def test_persistent_requests_take_turns_in_waitany_even_if_they_fail(comm):
    requests = [comm.Recv_init(None, MPI.PROC_NULL) for _ in range(3)]
    mw.Prequest.Startall(requests)
    failing, served = mw.Grequest.Start(poll_fn=lambda _: 1 / 0), []
    for _ in range(7):
        try:
            served.append(R.Waitany([*requests, failing]))
            requests[served[-1]].Start()
        except MPI.Exception:
            served.append("failed")
            failing = mw.Grequest.Start(poll_fn=lambda _: 1 / 0)
    assert served == [0, 1, 2, "failed", 0, 1, 2]
    failing.Complete()
    with suppress(MPI.Exception):
        R.Waitall([*requests, failing])


def test_waitany_keeps_no_reference_and_serves_those_passed_over_first():
    value = object()
    references = sys.getrefcount(value)
    assert R.waitany([MPI.REQUEST_NULL, completed(value)]) == (1, value)
    assert sys.getrefcount(value) == references
    first, second = (MPI.COMM_SELF.Isend(b"", MPI.PROC_NULL) for _ in range(2))
    assert R.Waitany([first, second]) == 0
    fresh = completed()
    assert R.Get_status_any([fresh, second]) == R.Testany([fresh, second]) == (1, True)
    fresh.Wait()


@pytest.mark.parametrize("take", [R.Waitany, lambda each: R.testany(each)[0]])
def test_waitany_takes_the_first_of_a_new_list(comm, take):
    persistent = [comm.Recv_init(None, MPI.PROC_NULL) for _ in range(3)]

    def restarted():
        mw.Prequest.Startall(persistent[::-1])
        return persistent

    makers = [
        restarted,
        lambda: [completed() for _ in range(4)],
        lambda: [comm.Isend(b"", MPI.PROC_NULL) for _ in range(4)],
        lambda: [MPI.COMM_SELF.Isend(b"", MPI.PROC_NULL) for _ in range(4)],
    ]
    for make in makers:
        for _ in range(20):
            requests = make()
            assert [take(requests), take(requests)] == [0, 1]
            R.Waitall(requests)
            del requests  # so that the next list has the same addresses


class Recorded(mw.Prequest):
    """Over after `polls` polls. Notes when it is finished and consumed."""

    def __init__(self, log, name, polls=0):
        self.log, self.name, self.polls = log, name, polls
        self._open(persistent=True, driven=True)
        self.Start()

    def _poll(self):
        self.polls -= 1
        return self.polls < 0

    def _finish(self):
        self.log.append(self.name)

    def _consumed(self, status):
        self.log.append((self.name, envelope(status)))


@pytest.mark.parametrize("complete", [by_waitall, by_testall, by_parent, by_async_id])
def test_requests_are_finished_in_the_order_of_the_list(complete):
    log = []
    complete([Recorded(log, k, polls) for k, polls in enumerate([3000, 20, 0])])
    assert [entry for entry in log if isinstance(entry, int)] == [0, 1, 2]


@pytest.mark.parametrize("complete", [*WAYS, lambda one: one[0].Wait(), lambda one: one[0].test()])
def test_a_subclass_sees_each_round_end_once(complete):
    request = Recorded(log := [], "a")
    complete([request])
    request.Wait()
    assert log == ["a", ("a", EMPTY)]


def test_bad_arguments_are_refused_before_anything_completes():
    request = completed()
    for call in R.Waitall, R.Testall, R.Waitany, R.Waitsome, R.waitall, mw.when_all:
        with pytest.raises(TypeError, match=r"requests\[1\]=None"):
            call([request, None])
        with pytest.raises(TypeError, match="status"):
            call([request], [3])
    assert request and request.Wait()


def test_threads_wait_side_by_side(comm):
    left, right = ring(comm)
    totals = {}

    def exchange(tag):
        sent, received = np.zeros(1), np.zeros(1)
        with comm.Recv_init(received, left, tag) as receive, comm.Send_init(sent, right, tag) as send:
            totals[tag] = 0
            for sent[0] in range(50):
                mw.Prequest.Startall([receive, send])
                WAYS[tag]([receive, send])
                totals[tag] += received[0]

    threads = [threading.Thread(target=exchange, args=(tag,)) for tag in range(5)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert totals == dict.fromkeys(range(5), sum(range(50)))


@pytest.mark.skipif(not HAS_PERSISTENT_COLLECTIVES, reason="needs persistent collectives")
def test_a_finished_persistent_collective_is_never_taken_for_inactive(comm):
    plain = MPI.Intracomm(comm)
    for _ in range(20):
        # MPICH recycles these requests' wildcard statuses into the collective's.
        wildcards = [plain.Irecv(np.zeros(1)) for _ in range(8)]
        for request in wildcards:
            request.Cancel()
        MPI.Request.Waitall(wildcards)
        barrier = plain.Barrier_init()
        barrier.Start()
        assert by_peeking([barrier]) == [0]
        barrier.Free()


@pytest.mark.mpi_ranks(2)
def test_a_test_of_ours_serves_one_sided_accesses(mpi_tmp_path, monkeypatch):
    """Rank 0 is told by a file, so that those tests are all that MPI sees of it."""
    world, idle, done = MPI.COMM_WORLD, mw.Grequest.Start(), mpi_tmp_path / "done"
    monkeypatch.setattr(_core.engine, "stalled", lambda *_: None)  # it calls MPI too, every 50 ms
    window = create_window(bytearray(b"x" * 100_000), world)
    world.Barrier()
    if world.rank:
        window.Lock(0)
        window.Get(read := bytearray(100_000), 0)
        window.Unlock(0)
        done.touch()
        assert read == b"x" * 100_000
    while not done.exists():
        idle.Test()
    idle.Complete()
    idle.Wait()
    window.Free()
