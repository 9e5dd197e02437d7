import pickle
import weakref
from contextlib import nullcontext

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from middleware.p2p import buffers
from support.requests import EMPTY, SIZES, envelope, payload, raises_mpi, ring, used_status

pytestmark = pytest.mark.mpi_ranks(1, 2, 3)

MODES = ["Send_init", "Ssend_init", "Rsend_init", "Bsend_init"]


@pytest.fixture(autouse=True)
def _room(comm):
    comm.Attach_buffer(MPI.BUFFER_AUTOMATIC)


@pytest.mark.parametrize("length", [0, *SIZES])
@pytest.mark.parametrize("mode", MODES)
def test_each_mode_carries_new_data_in_every_round(comm, mode, length):
    left, right = ring(comm)
    sent, received, status = np.zeros(length), np.zeros(length), used_status()
    with getattr(comm, mode)(sent, dest=right, tag=3) as send, comm.Recv_init(received) as receive:
        for round in range(3):
            sent[:] = payload(comm.rank, length, round)
            receive.Start()
            comm.Barrier()
            send.Start()
            assert receive.Wait(status) and send.Wait()
            assert np.array_equal(received, payload(left, length, round))
            assert envelope(status) == (left, 3, 8 * length) and not status.cancelled
            assert send and receive != MPI.REQUEST_NULL
    assert send == MPI.REQUEST_NULL and not receive


@pytest.mark.parametrize("mode", MODES)
def test_plain_calls_match_them(comm, mode):
    left, right = ring(comm)
    plain, received = MPI.Intracomm(comm), np.zeros((2, 5))
    with getattr(comm, mode)(payload(comm.rank, 5), right) as send, comm.Recv_init(received[1], left) as back:
        first = plain.Irecv(received[0], left)
        back.Start()
        comm.Barrier()
        send.Start()
        plain.Send(payload(comm.rank, 5, round=1), right)
        mw.Request.Waitall([send, first, back])
    assert np.array_equal(received, [payload(left, 5), payload(left, 5, round=1)])


@pytest.mark.parametrize("mode", MODES)
def test_the_datatype_and_the_communicator_may_be_freed_after_init(comm, mode):
    left, right = ring(comm)
    other = comm.Dup()
    other.Attach_buffer(MPI.BUFFER_AUTOMATIC)
    sent, received, status = payload(comm.rank, 12), np.full(6, -1.0), MPI.Status()
    column, spaced = MPI.DOUBLE.Create_vector(3, 1, 4).Commit(), MPI.DOUBLE.Create_resized(0, 16).Commit()
    send = getattr(other, mode)([sent[1:], 1, column], right)
    receive = other.Recv_init([received, spaced], left)
    for each in column, spaced, other:
        each.Free()
    for _ in range(2):
        receive.Start()
        comm.Barrier()
        send.Start()
        mw.Request.Waitall([receive, send], [status])
        assert received[::2].tolist() == payload(left, 12)[1::4].tolist() and (received[1::2] == -1).all()
        assert status.Get_count(MPI.DOUBLE) == 3
    send.Free()
    receive.Free()


@pytest.mark.parametrize("mode", MODES)
def test_counts_past_the_limit_become_a_datatype(comm, mode, monkeypatch):
    monkeypatch.setattr(buffers, "LARGEST_COUNT", 7)
    left, right = ring(comm)
    received = np.zeros(23)
    with getattr(comm, mode)(payload(comm.rank, 23), right) as send, comm.Recv_init(received) as receive:
        receive.Start()
        comm.Barrier()
        send.Start()
        mw.Request.Waitall([send, receive])
    assert np.array_equal(received, payload(left, 23))


def test_a_synchronous_send_is_incomplete_until_its_receive_starts(comm):
    left, right = ring(comm)
    with comm.Ssend_init(b"a", right) as send:
        for _ in range(2):
            send.Start()
            comm.Probe(left)
            assert not any(send.Test() or send.Get_status() for _ in range(20))
            comm.Barrier()
            comm.Recv(bytearray(1), left)
            send.Wait()


@pytest.mark.parametrize("mode", [*MODES, "Recv_init"])
def test_proc_null_completes_at_once_and_counts_as_active(comm, mode):
    comm.Detach_buffer()
    values, status = np.ones(3), used_status()
    with getattr(comm, mode)(values, MPI.PROC_NULL, 5) as request:
        for _ in range(2):
            request.Start()
            assert mw.Request.Waitany([request], status) == 0
            assert envelope(status) == (MPI.PROC_NULL, MPI.ANY_TAG, 0) and (values == 1).all()
        assert mw.Request.Waitany([request]) == MPI.UNDEFINED


def test_inactive_and_null_requests_give_the_empty_status(comm):
    request = comm.Recv_init(bytearray(1))
    for _ in range(2):
        for call in "Wait", "Test", "Get_status":
            assert getattr(request, call)(status=(status := used_status())) is True
            assert envelope(status) == EMPTY and not status.cancelled
        request.free()


def test_cancel_of_a_receive_affects_one_round(comm):
    left, right = ring(comm)
    received, status = bytearray(1), MPI.Status()
    with comm.Recv_init(received, left) as receive:
        for _ in range(2):
            receive.Start()
            receive.Cancel()
            assert receive.Wait(status) and status.cancelled
            comm.Barrier()
            receive.Start()
            comm.Send(b"x", right)
            while not receive.Get_status():
                pass
            receive.Cancel()  # too late
            assert receive.Wait(status) and not status.cancelled and received == b"x"


def test_cancel_of_a_pending_send_is_refused_and_harmless(comm):
    left, right = ring(comm)
    with comm.Ssend_init(b"a", right) as send:
        send.Start()
        with raises_mpi(MPI.ERR_UNSUPPORTED_OPERATION, "Cancel of a send"):
            send.Cancel()
        comm.Barrier()
        comm.Recv(bytearray(1), left)
        assert send.Wait(status := used_status()) and not status.cancelled


def test_calls_in_the_wrong_state_raise(comm):
    receive, other = comm.Recv_init(bytearray(1)), comm.Recv_init(bytearray(1))
    with raises_mpi(MPI.ERR_REQUEST, "inactive"):
        receive.Cancel()
    receive.Start()
    for start in receive.Start, lambda: mw.Prequest.Startall([other, receive]):
        with raises_mpi(MPI.ERR_REQUEST, "active request"):
            start()
    assert other.Test()  # Startall started none
    for call, argument in ("Pready", 0), ("Pready_list", [0]), ("Parrived", 0):
        with raises_mpi(MPI.ERR_REQUEST, "needs a request from P"):
            getattr(receive, call)(argument)
    receive.Cancel()
    receive.Free()
    for call in receive.Start, receive.Cancel, receive.Free, lambda: mw.Prequest.Startall([receive]):
        with raises_mpi(MPI.ERR_REQUEST, "freed"):
            call()
    with pytest.raises(TypeError, match="only persistent"):
        mw.Prequest.Startall([MPI.REQUEST_NULL])


def test_bad_arguments_are_named(comm):
    for call, error_class, words in [
        (lambda: comm.Send_init(b"", comm.size), MPI.ERR_RANK, f"dest={comm.size}"),
        (lambda: comm.Bsend_init(b"", MPI.ANY_SOURCE), MPI.ERR_RANK, "dest="),
        (lambda: comm.Recv_init(bytearray(), -99), MPI.ERR_RANK, "source=-99"),
        (lambda: comm.Ssend_init(b"", 0, MPI.ANY_TAG), MPI.ERR_TAG, "tag=-1"),
        (lambda: comm.Recv_init(bytearray(), 0, 2**31), MPI.ERR_TAG, "tag="),
    ]:
        with raises_mpi(error_class, words) as caught:
            call()
        copy = pickle.loads(pickle.dumps(caught.value))
        assert isinstance(copy, ValueError) and (str(copy), copy.error_class) == (
            str(caught.value),
            error_class,
        )
    with pytest.raises(TypeError, match="dest"):
        comm.Send_init(b"", 0.5)


@pytest.mark.parametrize("posted_first", [True, False])
@pytest.mark.parametrize("source", ["self", "any", "left"])
def test_a_message_that_is_too_long_raises_and_the_request_recovers(comm, source, posted_first):
    left, right = ring(comm) if source == "left" else (comm.rank, comm.rank)
    for room in [4, 5000] if source == "self" else [4]:
        memory = np.zeros(2 * room, np.uint8)
        with comm.Recv_init(memory[:room], MPI.ANY_SOURCE if source == "any" else left) as receive:
            for length in room + 1, 2 * room, room, room - 1:
                if posted_first:
                    receive.Start()
                send = comm.Isend(b"\1" * length, right)
                if not posted_first:
                    comm.Probe()
                    receive.Start()
                if length > room:
                    with raises_mpi(MPI.ERR_TRUNCATE):
                        receive.Wait()
                else:
                    assert receive.Wait(status := MPI.Status()) and status.count == length
                send.Wait()
                assert not memory[room:].any()


@pytest.mark.parametrize("wait", ["Waitall", "Waitany", "Waitsome", "waitall"])
def test_a_list_call_raises_for_a_long_message_that_came_before_a_receive_from_any_rank(comm, wait):
    with comm.Recv_init(bytearray(4)) as receive:
        send = comm.Isend(bytes(5), ring(comm)[1])
        comm.Probe()
        receive.Start()
        with pytest.raises(MPI.Exception, match=r"(?i)truncated"):
            getattr(mw.Request, wait)([receive])
        send.Wait()


@pytest.mark.parametrize("room", [0, 8, 20_000])
def test_a_first_message_that_is_far_too_long_stays_inside_the_buffer(comm, room):
    left, right = ring(comm)
    memory = np.zeros(100_000, np.uint8)
    with comm.Recv_init(memory[:room], left) as receive:
        for value, length in enumerate([memory.size, memory.size, room, room, room // 2], 1):
            receive.Start()
            send = comm.Isend(np.full(length, value, np.uint8), right)
            with raises_mpi(MPI.ERR_TRUNCATE) if length > room else nullcontext():
                receive.Wait(status := MPI.Status())
                assert status.count == length and (memory[:length] == value).all()
            send.Wait()
            assert not memory[room:].any()


@pytest.mark.parametrize("end", ["drop", "Free"])
@pytest.mark.parametrize("kind", ["persistent", "nonblocking"])
def test_a_request_let_go_in_flight_keeps_its_buffer_until_it_is_done(comm, kind, end):
    left, right = ring(comm)
    sent, received = payload(comm.rank, SIZES[1]), np.zeros(SIZES[1])
    alive = weakref.ref(sent)
    send = comm.Ssend_init(sent, right) if kind == "persistent" else comm.Issend(sent, right)
    if kind == "persistent":
        send.Start()
    del sent
    if end == "Free":
        send.Free()
        assert send == MPI.REQUEST_NULL
    else:
        del send
    assert mw.Request().Test() and alive() is not None
    comm.Barrier()
    comm.Irecv(received, left).Wait()
    while alive() is not None:
        mw.Request().Test()
    assert np.array_equal(received, payload(left, SIZES[1]))


def test_a_long_list_of_any_kinds_starts_in_its_order(comm):
    (left, right), rng = ring(comm), np.random.default_rng(0)
    sent, received = np.zeros((200, 1)), np.zeros((200, 1))
    plain = MPI.Intracomm(comm)
    makers = [*[comm.Send_init] * 40, comm.Ssend_init, comm.Bsend_init, plain.Send_init]
    requests = [(plain if rng.random() < 0.02 else comm).Recv_init(row, left) for row in received]
    requests += [makers[rng.integers(len(makers))](row, right) for row in sent]
    for round in range(3):
        sent[:, 0] = payload(comm.rank, 200, round)
        mw.Prequest.Startall(requests)
        mw.Request.Waitall(requests, statuses := [])
        assert np.array_equal(received[:, 0], payload(left, 200, round))
        assert {envelope(status) for status in statuses[:200]} == {(left, 0, 8)}
    for request in requests:
        request.Free()


def test_a_request_that_is_listed_twice_starts_once(comm):
    receives = [comm.Recv_init(np.zeros(1), comm.rank, tag) for tag in range(3)]
    with raises_mpi(MPI.ERR_REQUEST, "active request"):
        mw.Prequest.Startall([*receives[:2], *receives])
    for tag in range(2):
        comm.Send(np.ones(1), comm.rank, tag)
    mw.Request.Waitall([*receives[:2], *receives], statuses := [])
    assert [status.tag for status in statuses[:2]] == [0, 1] and envelope(statuses[-1]) == EMPTY


@pytest.mark.mpi_ranks(2)
def test_a_failure_in_the_middle_of_a_list_is_that_request_s_alone(comm):
    peer, received = 1 - comm.rank, np.zeros((5, 1))
    receives = [comm.Recv_init(row, peer, 0) for row in received]
    for longest in 1, 2:
        mw.Prequest.Startall(receives)
        for k in range(5):
            comm.Send(np.full(longest if k == 2 else 1, k + 10.0 * longest), peer)
        comm.Sendrecv(b"", peer, 1, bytearray(), peer, 1)
        statuses = []
        with raises_mpi(MPI.ERR_IN_STATUS, r"requests\[2\]") if longest > 1 else nullcontext():
            mw.Request.Waitall(receives, statuses)
    assert [MPI.Get_error_class(status.error) for status in statuses] == [0, 0, MPI.ERR_TRUNCATE, 0, 0]
    assert received[[0, 1, 3, 4], 0].tolist() == [20, 21, 23, 24]
