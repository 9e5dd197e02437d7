from contextlib import suppress

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from support.derivatives import LEFT, RANK, RIGHT, SIZE, WORLD, check, mix
from support.requests import raises_mpi
from support.scarcity import let_all_leave

pytestmark = pytest.mark.mpi_ranks(1, 2, 4)
LARGE = 20_000
KINDS = [mw.Tape, mw.Tangent, lambda *comm: mw.Tangent(*comm, mode="shadow")]


@pytest.fixture(autouse=True)
def room_for_buffered_sends():
    mw.Attach_buffer(MPI.BUFFER_AUTOMATIC)
    yield
    mw.Detach_buffer()


def wait_any(requests):
    while mw.Request.Waitany(requests) != MPI.UNDEFINED:
        pass


def wait_some(requests):
    while mw.Request.Waitsome(requests) is not None:
        pass


def poll_all(requests):
    while not mw.Request.Testall(requests):
        pass


def poll_each(requests):
    for request in requests:
        while not request.Test():
            pass


WAITS = [mw.Request.Waitall, wait_any, wait_some, poll_all, poll_each]


@pytest.mark.mpi_ranks(2)
def test_known_derivatives_through_wildcards():
    tape = mw.Tape(WORLD)
    x = tape.active(np.array([3.0 * (RANK == 0)]))
    (tape.Send(x, 1, 4) if RANK == 0 else tape.Recv(x))
    x.adjoint = 2 * x.value * RANK
    tape.reverse()
    assert x.adjoint == [6, 0][RANK]
    for mode in "bundled", "shadow":
        tangent = mw.Tangent(WORLD, mode)
        x = tangent.active(np.array([3.0 * (RANK == 0)]), np.array([1.0 * (RANK == 0)]))
        (tangent.Send(x, 1, 4) if RANK == 0 else tangent.Recv(x))
        assert 2 * x.value * x.tangent == 6


@pytest.mark.parametrize(("size", "dtype"), [(3, "f4"), (0, "f8"), (LARGE, "c16")])
def test_every_send_mode(size, dtype):
    def program(calls, x, y):
        for mode in "Send", "Ssend", "Bsend", "Rsend":
            for call in mode, f"I{mode.lower()}", f"{mode}_init":
                receive = calls.Irecv(y, LEFT, 3)
                calls.Barrier()
                send = getattr(calls, call)(x, RIGHT, 3)
                if call.endswith("_init"):
                    send.Start()
                mw.Request.Waitall([receive] if send is None else [send, receive])
                mix(calls, x, y, -0.25)

    check(program, [np.zeros(size, dtype), np.zeros(size, dtype)])


def test_persistent_rounds_sendrecv_and_null_peers():
    def program(calls, x, y):
        requests = [calls.Recv_init(y, MPI.ANY_SOURCE, 1), calls.Send_init(x, RIGHT, 1)]
        for wait in WAITS:
            mw.Prequest.Startall(requests)
            wait(requests)
            mix(calls, x, y)
        calls.Sendrecv(x, LEFT, 2, y, RIGHT, 2)
        calls.Sendrecv_replace(x, RIGHT, 2, LEFT, 2)
        calls.Sendrecv(y, RIGHT if RIGHT else MPI.PROC_NULL, 2, x, LEFT if RANK else MPI.PROC_NULL, 2)

    check(program, [np.zeros(LARGE), np.zeros(LARGE)])


@pytest.mark.parametrize("seed", range(6))
def test_random_programs(seed):
    """Equal envelopes, wildcards, short and passive messages, and another order of waits on each rank."""
    size = [4, 1500][seed % 2]

    def program(calls, out, into):
        shared, own = np.random.default_rng(seed), np.random.default_rng([seed, RANK])
        for round in range(3):
            requests, passive = [], []
            for k, (sender, receiver, tag, kind) in enumerate(
                shared.integers(0, [SIZE, SIZE, 2, 4], (12, 4))
            ):
                count = int(shared.integers(size + 1))
                if receiver == RANK:
                    passive.append(np.zeros(1, int))
                    buffer = into[k] if kind else passive[-1]
                    # Only one sender uses tag 2, so that any source is still one result.
                    source = MPI.ANY_SOURCE if sender == round and own.random() < 0.5 else sender
                    wild = source != MPI.ANY_SOURCE and own.random() < 0.5
                    tag = 2 + round if sender == round else tag
                    receive = calls.Irecv if kind or own.random() < 0.5 else calls.comm.Irecv
                    requests.append(receive(buffer, source, MPI.ANY_TAG if wild else tag))
                if sender == RANK:
                    send = [calls.Isend, calls.Issend, calls.Ibsend][own.integers(3)]
                    tag = 2 + round if sender == round else tag
                    requests.append(send([out[k], count] if kind else np.ones(1, int), receiver, tag))
            WAITS[own.integers(len(WAITS))]([requests[k] for k in own.permutation(len(requests))])
            mix(calls, out, into)

    check(program, [np.zeros((12, size)), np.zeros((12, size))], seed)


def test_buffered_sends_that_cross_are_reversed_without_deadlock():
    def program(calls, x, y):
        calls.Bsend(x[0], RIGHT, 0)
        calls.Bsend(x[1], RIGHT, 1)
        calls.Recv(y[1], LEFT, 1)
        calls.Recv(y[0], LEFT, 0)

    check(program, [np.zeros((2, LARGE)), np.zeros((2, LARGE))])


def test_strided_and_fortran_buffers_go_by_index():
    def program(calls, x, y):
        calls.Sendrecv(x[:, 1], RIGHT, 0, y[::-1, 2], LEFT, 0)
        calls.Sendrecv(y, RIGHT, 0, x, LEFT, 0)

    def model(x, y):
        y[::-1, 2] = WORLD.sendrecv(x[:, 1], RIGHT)
        x[...] = WORLD.sendrecv(y, RIGHT)

    check(program, [np.zeros((4, 3)), np.zeros((4, 3), order="F")], model=model)


def test_a_buffer_may_be_read_once_get_status_says_so():
    def program(calls, x, y, z):
        requests = [calls.Irecv(y, LEFT), calls.Isend(x, RIGHT)]
        while not requests[0].Get_status():
            pass
        mix(calls, z, y)
        mw.Request.Waitall(requests)

    check(program, [np.zeros(5) for _ in range(3)])


@pytest.mark.parametrize(("sent", "received"), [(4, 4), (6, 4), (1, 3)])
def test_partitions_are_written_until_ready_and_read_from_their_arrival(sent, received):
    def program(calls, x, y, w):
        send, receive = calls.Psend_init(x, sent, RIGHT, 1), calls.Precv_init(y, received, LEFT, 1)
        for round in range(3):
            mw.Prequest.Startall([send, receive])
            for k in np.random.default_rng(RANK).permutation(sent):
                part = slice(k * 24 // sent, (k + 1) * 24 // sent)
                mix(calls, x[part], w[part])
                [send.Pready, lambda k: send.Pready_list([k]), lambda k: send.Pready_range(k, k)][round](k)
            for k in receive.arrivals() if round == 0 else range(received * (round == 1)):
                while not receive.Parrived(k):
                    pass
                part = slice(k * 24 // received, (k + 1) * 24 // received)
                mix(calls, w[part], y[part])
            mw.Request.Waitall([send, receive])
        send.Free()
        receive.Free()

    check(program, [np.zeros(24) for _ in range(3)])


@pytest.mark.parametrize("kind", KINDS, ids=["tape", "bundled", "shadow"])
def test_statuses_cancels_and_freed_sends(kind):
    calls, status = kind(), MPI.Status()
    x, y = calls.active(np.ones(3)), calls.active(np.zeros(5))
    cancelled = calls.Irecv(y, LEFT, 8)
    cancelled.Cancel()
    cancelled.Wait(status)
    assert status.Is_cancelled()
    calls.Barrier()
    calls.Isend(x, RIGHT, 8).Free()
    calls.Recv(y, status=status)
    assert (status.source, status.tag, status.Get_count(MPI.DOUBLE)) == (LEFT, 8, 3)
    assert y.value.tolist() == [1, 1, 1, 0, 0]
    numbers = np.full(2, RANK)
    calls.Sendrecv_replace(numbers, RIGHT, 9, LEFT, 9)
    assert numbers.tolist() == [LEFT, LEFT]
    if kind is mw.Tape:
        y.adjoint = 2
        calls.reverse()
        assert (x.adjoint.tolist(), y.adjoint.tolist()) == ([2, 2, 2], [0, 0, 0, 2, 2])


@pytest.mark.parametrize("kind", KINDS, ids=["tape", "bundled", "shadow"])
def test_a_message_that_is_too_long_raises_though_it_came_before_a_receive_from_any_rank(kind, comm):
    calls = kind(comm)
    send = calls.Isend(calls.active(np.ones(5)), RIGHT)
    comm.Probe()
    with raises_mpi(MPI.ERR_TRUNCATE):
        calls.Recv(calls.active(np.zeros(3)))
    send.Wait()


@pytest.mark.parametrize("source", [LEFT, MPI.ANY_SOURCE], ids=["named", "any"])
@pytest.mark.parametrize("mode", ["bundled", "shadow"])
def test_messages_keep_their_tangents_around_those_that_are_too_long(mode, source, comm):
    tangent, lengths = mw.Tangent(comm, mode=mode), [3, 5, 6, 3, 4, 2]
    sends = [
        tangent.Isend(tangent.active(np.full(n, 1.0 * k), np.full(n, 10.0 + k)), RIGHT)
        for k, n in enumerate(lengths)
    ]
    targets = [tangent.active(np.zeros(3)) for _ in lengths]
    receives = [tangent.Irecv(each, source) for each in targets]
    for k, n in reversed(list(enumerate(lengths))):
        if n > 3:
            with raises_mpi(MPI.ERR_TRUNCATE):
                receives[k].Wait()
        else:
            receives[k].Wait()
            assert (targets[k].value[:n].tolist(), targets[k].tangent[:n].tolist()) == ([k] * n, [10 + k] * n)
    mw.Request.Waitall(sends)


def test_a_passive_message_that_is_too_long_costs_the_next_no_tangent(comm):
    tangent = mw.Tangent(comm, mode="shadow")
    sends = [tangent.Isend(np.ones(5), RIGHT)]
    sends += [tangent.Isend(tangent.active(np.ones(3), np.full(3, k)), RIGHT) for k in (7.0, 8.0)]
    y = tangent.active(np.zeros(3))
    with raises_mpi(MPI.ERR_TRUNCATE):
        tangent.Recv(y, LEFT)
    for k in 7, 8:
        tangent.Recv(y, LEFT)
        assert y.tangent.tolist() == [k] * 3
    mw.Request.Waitall(sends)


@pytest.mark.parametrize("mode", ["bundled", "shadow"])
def test_a_send_that_is_cancelled_takes_its_tangent_along(mode, comm):
    tangent, status = mw.Tangent(comm, mode=mode), MPI.Status()
    first, second, y = (tangent.active(np.ones(3), np.full(3, k)) for k in (7.0, 8.0, 0.0))
    sends = [tangent.Issend(first, RANK)]
    with suppress(MPI.Exception):  # only MPICH can
        sends[0].Cancel()
    sends.append(tangent.Isend(second, RANK))
    tangent.Recv(y, RANK)
    sends[0].Wait(status)
    if not status.Is_cancelled():
        assert y.tangent.tolist() == [7] * 3
        tangent.Recv(y, RANK)
    assert y.tangent.tolist() == [8] * 3
    sends[1].Wait()


@pytest.mark.parametrize("mode", ["bundled", "shadow"])
def test_a_receive_outlasts_its_communicator(mode):
    comm = mw.Comm(WORLD.Dup())
    tangent = mw.Tangent(comm, mode=mode)
    y = tangent.active(np.zeros(3), derivative := np.zeros(3))
    requests = [tangent.Irecv(y, LEFT), tangent.Isend(tangent.active(np.ones(3), np.full(3, 7.0)), RIGHT)]
    del tangent, y
    comm.Free()
    del comm
    let_all_leave()
    mw.Request.Waitall(requests)
    assert derivative.tolist() == [7] * 3


def test_a_passive_end_is_a_constant():
    tape, tangent = mw.Tape(), mw.Tangent()
    x, y = tape.active(np.ones(2)), tape.active(np.zeros(2))
    tape.Sendrecv(x, RIGHT, 0, np.zeros(2), LEFT, 0)
    tape.Sendrecv(np.ones(2), LEFT, 1, y, RIGHT, 1)
    x.adjoint = y.adjoint = 1
    tape.reverse()
    assert (x.adjoint.tolist(), y.adjoint.tolist()) == ([1, 1], [0, 0])
    y = tangent.active(np.zeros(4), np.ones(4))
    tangent.Sendrecv(np.full(4, 5.0), RIGHT, 0, y, LEFT, 0)
    assert (y.value.tolist(), y.tangent.tolist()) == ([5] * 4, [0] * 4)
    room = np.zeros(3 * LARGE)
    tangent.Sendrecv(tangent.active(np.ones(LARGE), np.ones(LARGE)), RIGHT, 0, room[:LARGE], LEFT, 0)
    assert room[:LARGE].all() and not room[LARGE:].any()


@pytest.mark.mpi_ranks(2, 4)
@pytest.mark.parametrize("active_rank", [0, 1])
def test_a_first_message_with_a_passive_end_may_come_after_any_number_of_reverses(active_rank):
    tape = mw.Tape()
    for _ in range(300):
        tape.reverse()
    x = tape.active(np.ones(2), np.ones(2))
    if RANK < 2:
        (tape.Recv if RANK else tape.Send)(x if active_rank == RANK else x.value, 1 - RANK)
    tape.reverse()
    assert x.adjoint.tolist() == [0 if active_rank == RANK == 1 else 1] * 2


@pytest.mark.parametrize("size", [0, 2])
def test_partitioned_requests_with_one_tag_and_passive_ends_keep_their_partners(size):
    tape = mw.Tape()
    x, y = tape.active(np.ones((3, size))), tape.active(np.zeros((3, size)))
    sends = [tape.Psend_init(each, 1, RIGHT, 6) for each in (x[0], x[1], x.value[2])]
    receives = [tape.Precv_init(each, 1, LEFT, 6) for each in (y.value[0], y[1], y[2])]
    mw.Prequest.Startall(sends + receives)
    for send in sends:
        send.Pready(0)
    mw.Request.Waitall(sends + receives)
    y.adjoint = np.array([[1], [2], [3]])
    tape.reverse()
    assert x.adjoint.tolist() == [[0] * size, [2] * size, [0] * size]
    for request in sends + receives:
        request.Free()


@pytest.mark.mpi_ranks(2)
def test_the_reverse_message_leaves_before_the_overlapped_work():
    tape = mw.Tape()
    x = tape.active(np.zeros(2))
    if RANK == 0:
        tape.record(WORLD.Barrier)
        tape.Send(x, 1)
    else:
        request = tape.Irecv(x, 0)
        tape.record(WORLD.Barrier)  # rank 0 gets here only once it has the adjoint
        request.Wait()
    x.adjoint = RANK
    tape.reverse()
    assert x.adjoint.tolist() == [1 - RANK] * 2


@pytest.mark.parametrize("kind", KINDS, ids=["tape", "bundled", "shadow"])
def test_paired_with_is_checked(kind):
    def run(sender_expects, receiver_expects):
        calls = kind()
        x, y = calls.active(np.ones(2)), calls.active(np.zeros(2))
        request = calls.Isend(x, RIGHT, paired_with=sender_expects)
        try:
            calls.Recv(y, LEFT, paired_with=receiver_expects)
        finally:
            request.Wait()
        if kind is mw.Tape:
            calls.reverse()

    run("Recv", "isend")
    with pytest.raises(ValueError, match=r"paired_with='Irecv', but rank \d called Recv"):
        run("Irecv", None)
    with pytest.raises(ValueError, match=r"paired_with='Bsend', but rank \d called Isend"):
        run(None, "Bsend")
    with pytest.raises(ValueError, match="cannot match Isend"):
        run("Send", None)


def test_ends_that_cannot_be_paired_raise_on_every_rank():
    tape = mw.Tape()
    x, y = tape.active(np.ones(2)), tape.active(np.zeros(2))
    tape.Sendrecv(x, RIGHT, 0, y.value if RANK == 0 else y, LEFT, 0)
    tape.Sendrecv(x, RIGHT, 0, y, LEFT, 0)
    with pytest.raises(ValueError, match="sent 2 active messages with tag 0 to rank 0, which received 1"):
        tape.reverse()
    tape.clear()
    tape.Sendrecv(x, RIGHT, 0, tape.active(np.zeros(4, "f4")), LEFT, 0)
    with pytest.raises(TypeError, match="same dtype"):
        tape.reverse()


def test_active_ends_of_different_messages_are_not_taken_for_a_pair():
    tape, tangent = mw.Tape(), mw.Tangent(mode="shadow")
    x, y = tape.active(np.ones(2)), tape.active(np.zeros(2))
    tape.Sendrecv(x, RIGHT, 0, np.zeros(2), LEFT, 0)
    tape.Sendrecv(np.full(2, 7.0), RIGHT, 0, y, LEFT, 0)
    with pytest.raises(ValueError, match="received other values with tag 0"):
        tape.reverse()
    x, y = tangent.active(np.ones(2)), tangent.active(np.zeros(2))
    tangent.Sendrecv(x, RIGHT, 0, np.zeros(2), LEFT, 0)
    with pytest.raises(TypeError, match="another's tangent"):
        tangent.Sendrecv(np.full(2, 7.0), RIGHT, 0, y, LEFT, 0)


@pytest.mark.mpi_ranks(2)
def test_a_message_with_one_active_end_after_reverses_without_messages():
    tape = mw.Tape()
    x = tape.active(np.ones(2))
    for _ in range(3):
        tape.reverse()
    (tape.Send(x, 1) if RANK == 0 else tape.Recv(np.zeros(2), 0))
    x.adjoint = 1
    tape.reverse()
    assert x.adjoint.tolist() == [1, 1]


def test_sendrecv_with_a_bad_passive_buffer_sends_nothing():
    tape, y = mw.Tape(), np.zeros(1)
    with pytest.raises(TypeError):
        tape.Sendrecv(np.ones(1), RIGHT, 0, 1.5, LEFT, 0)
    tape.Sendrecv(np.full(1, 2.0), RIGHT, 0, y, LEFT, 0)
    assert y == 2
