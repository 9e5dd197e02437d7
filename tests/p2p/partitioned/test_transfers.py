"""The right bytes arrive, whatever the partitions, the order, the datatype and the communicator."""

from unittest.mock import Mock

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from middleware.p2p.partitioned import background, base
from middleware.requests.settings import settings
from support.partitioned import ROUNDS, UNSET, Transfer, poll_until, values

pytestmark = pytest.mark.mpi_ranks(1, 2)


def complete_partitions(ready, receive_parts):
    return np.repeat(ready, receive_parts).reshape(receive_parts, -1).all(axis=1)


@pytest.mark.parametrize("seed", range(16))
def test_random_transfers_arrive_exactly_as_they_become_ready(seed):
    rng = np.random.default_rng(seed)
    ours, theirs = (int(n) for n in rng.choice([1, 2, 3, 4, 8, 18], 2))
    size = ours * theirs * int(rng.choice([0, 1, 7, 600]))
    with Transfer(size, ours, theirs, aggregate=rng.choice([0, 100, 5000, 1 << 18])) as t:
        for _ in ROUNDS:
            t.start()
            ready = np.zeros(ours, bool)
            for batch in np.array_split(rng.permutation(ours), 2):
                t.comm.Barrier()
                t.ready(batch)
                ready[batch] = True
                if t.receive:
                    due = complete_partitions(ready, theirs)
                    poll_until(lambda due=due: all(t.receive.Parrived(k) for k in np.flatnonzero(due)))
                    assert [t.receive.Parrived(k) for k in range(theirs)] == due.tolist()
                    arrived = np.repeat(due, size // theirs)
                    assert np.array_equal(t.target[arrived], t.expected[arrived])
            t.finish()


@pytest.mark.parametrize(
    ("ours", "theirs", "ready", "arrived"),
    [(18, 5, [7, 8, 9, 10], [2]), (8, 4, [0, 2, 3], [1]), (4, 8, [3], [6, 7]), (4, 4, [1], [1])],
)
@pytest.mark.parametrize("scale", [1, 600])
def test_early_partitions_arrive_while_the_sender_is_in_a_barrier(ours, theirs, ready, arrived, scale):
    size = (90 if ours == 18 else 64) * scale
    with Transfer(size, ours, theirs) as t:
        for _ in ROUNDS:
            t.start()
            t.ready(ready)
            if t.receive:
                poll_until(lambda: all(map(t.receive.Parrived, arrived)))
                assert [k for k in range(theirs) if t.receive.Parrived(k)] == arrived
                part = slice(arrived[0] * size // theirs, (arrived[-1] + 1) * size // theirs)
                assert np.array_equal(t.target[part], t.expected[part])
            t.comm.Barrier()
            t.ready(sorted(set(range(ours)) - set(ready)))
            t.finish()


def test_ranges_and_lists():
    with Transfer(64, 8) as t:
        for _ in ROUNDS:
            t.start()
            if t.send:
                t.source[:] = t.expected
                t.send.Pready_range(2, 4)
                t.send.Pready_list([])
                t.send.Pready_list(np.array([7, 0, 1]))
                t.send.Pready_range(partition_low=6, partition_high=6)
                t.send.Pready(partition=np.int32(5))
            t.finish()


def test_arrivals_yields_each_partition_once_in_the_order_of_arrival():
    order = [2, 0, 3, 1]
    with Transfer(64, 4, aggregate=0) as t:
        for _ in ROUNDS:
            t.start()
            arrivals = t.receive and t.receive.arrivals()
            for partition in order:
                t.ready([partition])
                if t.receive:
                    assert next(arrivals) == partition
                    assert t.target[16 * partition] == t.expected[16 * partition]
                t.comm.Barrier()
            assert not t.receive or list(arrivals) == []
            t.finish()


def test_list_calls_mix_partitioned_and_other_requests():
    with Transfer(12, 4) as t:
        for _ in ROUNDS:
            t.start()
            assert not mw.Request.Testall(t.requests)
            t.comm.Barrier()
            t.ready()
            requests = [*t.requests, MPI.COMM_WORLD.Ibarrier()]
            found = {mw.Request.Waitany(requests) for _ in requests}
            assert found == set(range(len(requests)))
            assert mw.Request.Waitany(requests) == MPI.UNDEFINED
            t.finish()


def test_a_new_round_is_incomplete_and_a_finished_one_has_a_status():
    with Transfer(12, 4, 3, tag=9) as t:
        for _ in ROUNDS:
            t.start()
            assert not any(request.Test() for request in t.requests)
            t.comm.Barrier()
            t.ready()
            if t.receive:
                t.receive.Wait(status := MPI.Status())
                assert (status.source, status.tag, status.Get_count(MPI.DOUBLE)) == (0, 9, 12)
                assert t.receive.Parrived(2)
            t.finish()
    assert all(request == MPI.REQUEST_NULL for request in t.requests)
    assert t.receive is None or t.receive.Parrived(0)


@pytest.mark.parametrize("items", [4, 20000])
@pytest.mark.parametrize("gaps_on", ["send", "receive", "both"])
def test_resized_datatypes(items, gaps_on):
    comm = mw.Comm(MPI.COMM_WORLD)
    spaced = MPI.DOUBLE.Create_resized(0, 24).Commit()
    source, target = np.zeros((6 * items, 3)), np.full((6 * items, 3), UNSET)
    sent = source.reshape(-1)[: 6 * items] if gaps_on == "receive" else source[:, 0]
    received = target.reshape(-1)[: 6 * items] if gaps_on == "send" else target[:, 0]
    receive = comm.rank == comm.size - 1 and comm.Precv_init(
        received if gaps_on == "send" else [target, 2 * items, spaced], 3, 0, 1
    )
    send = comm.rank == 0 and comm.Psend_init(
        sent if gaps_on == "receive" else [source, spaced], 2, comm.size - 1, 1
    )
    spaced.Free()
    requests = [request for request in (receive, send) if request]
    for round_number in ROUNDS:
        sent[:], target[:] = values(6 * items, round_number), UNSET
        mw.Prequest.Startall(requests)
        if send:
            send.Pready(1)
        if receive:
            assert next(receive.arrivals()) == 2
            assert np.array_equal(received[4 * items :], sent[4 * items :])
        comm.Barrier()
        if send:
            send.Pready(0)
        for request in requests:
            request.Wait()
        if receive:
            assert np.array_equal(received, sent)
            assert np.count_nonzero(target != UNSET) == 6 * items
    for request in requests:
        request.Free()


def test_a_datatype_without_gaps_may_still_reorder():
    comm = mw.Comm(MPI.COMM_SELF)
    swapped = MPI.DOUBLE.Create_indexed([1, 1], [1, 0]).Commit()
    pair = MPI.DOUBLE.Create_contiguous(2).Commit()
    target = np.zeros(4)
    with (
        comm.Psend_init([np.arange(4.0), swapped], 2, 0) as send,
        comm.Precv_init([target, pair], 1, 0, 0) as receive,
    ):
        mw.Prequest.Startall([send, receive])
        send.Pready_range(0, 1)
        receive.Wait()
        send.Wait()
    swapped.Free()
    pair.Free()
    assert target.tolist() == [1, 0, 3, 2]


def test_proc_null_completes_at_once_and_leaves_the_buffer():
    comm, data = mw.Comm(MPI.COMM_WORLD), np.full(8, UNSET)
    with (
        comm.Psend_init(data, 4, MPI.PROC_NULL) as send,
        comm.Precv_init(data, 2, MPI.PROC_NULL, 0) as receive,
    ):
        for _ in range(2):
            mw.Prequest.Startall([send, receive])
            send.Pready_range(0, 3)
            assert receive.Parrived(1)
            assert sorted(receive.arrivals()) == [0, 1]
            assert send.Test()
            assert receive.Test(status := MPI.Status())
            assert (status.source, status.tag, status.count) == (MPI.PROC_NULL, MPI.ANY_TAG, 0)
        send.Start()
        send.Wait()
        send.Pready(0)  # by a thread that the wait has overtaken
    assert (data == UNSET).all()


def test_65536_partitions_in_any_order():
    with Transfer(65536, 65536, 4096) as t:
        for _ in ROUNDS:
            t.start()
            if t.send:
                t.source[:] = t.expected
                for partition in np.random.default_rng(0).permutation(65536).tolist():
                    t.send.Pready(partition)
            t.finish()


def test_a_burst_is_aggregated_unless_the_setting_says_otherwise(monkeypatch):
    monkeypatch.setattr(background, "watch", lambda task: None)  # a busy machine can stall any burst
    monkeypatch.setattr(base, "LARGEST_LANE", 0)
    for aggregate, messages in [(None, 1), (2048, 4), (0, 64)]:
        with Transfer(1024, 64, aggregate=aggregate) as t:
            t.run()
            if t.send:
                t.send._send_pieces = pieces = Mock(wraps=t.send._send_pieces)
            t.run()
            assert not t.send or (len(t.send._pairing.groups), pieces.call_count) == (messages, 0)


def test_shared_memory_takes_over_unless_it_is_off():
    with Transfer(64, 4) as t:
        t.run(len(ROUNDS))
        one_host = len(set(t.comm.allgather(MPI.Get_processor_name()))) == 1
        assert not t.send or t.send._in_lane == (settings().shared_memory and one_host)


@pytest.mark.parametrize("size", [8, 40000])
def test_a_sender_may_run_ahead(size):
    with Transfer(size, 4) as t:
        for _ in range(200):
            t.start()
            t.ready()
            t.finish()
