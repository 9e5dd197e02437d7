from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
from mpi4py import MPI
from mpi4py.util import pkl5

import middleware as mw
from middleware.p2p import buffered
from support.requests import SIZES, outcome, payload, raises_mpi, ring

pytestmark = pytest.mark.mpi_ranks(1, 2)

LARGE = SIZES[1]
CRASHES_ON_INTERCOMMUNICATORS = MPI.get_vendor() == ("MPICH", (3, 4, 3))  # with a large message


def room_for(messages, length):
    return bytearray(messages * (8 * length + MPI.BSEND_OVERHEAD))


def owner_of(place, comm):
    return {"communicator": comm, "process": mw, "mpi4py": MPI}[place]


@contextmanager
def attached(owner, buffer):
    owner.Attach_buffer(buffer)
    yield
    assert owner.Detach_buffer() is buffer


def receive(comm, length):
    comm.Recv(values := np.zeros(length), ring(comm)[0])
    return values


@pytest.mark.parametrize("length", SIZES)
@pytest.mark.parametrize("place", ["communicator", "process", "mpi4py"])
def test_each_start_copies_and_completes_with_no_receiver(comm, place, length):
    left, right = ring(comm)
    sent = np.zeros(length)
    # Open MPI's own allocator needs more than the standard says.
    room = room_for(3 if place != "mpi4py" else 12, length)
    with attached(owner_of(place, comm), room), comm.Bsend_init(sent, right) as send:
        for round in range(3):
            sent[:] = payload(comm.rank, length, round)
            send.Start()
            sent[:] = -1
            assert send.Test()
        comm.Barrier()
        for round in range(3):
            assert np.array_equal(receive(comm, length), payload(left, length, round))


@pytest.mark.parametrize("length", [1, 300, LARGE])
@pytest.mark.parametrize("place", ["communicator", "process", "mpi4py"])
def test_too_little_room_raises_and_leaves_the_request_usable(comm, place, length):
    left, right = ring(comm)
    owner = owner_of(place, comm)
    with comm.Bsend_init(payload(comm.rank, length), right) as send:
        with raises_mpi(MPI.ERR_BUFFER, "Attach_buffer"):
            send.Start()
        if place != "mpi4py" or length > 1:  # MPI's own accounting is not exact
            short = length // 4 if place == "mpi4py" else length - 1
            with attached(owner, room_for(1, short)), raises_mpi(MPI.ERR_BUFFER):
                send.Start()
        assert send.Wait()
        with attached(owner, room_for(4, length)):
            send.Start()
            send.Wait()
            assert np.array_equal(receive(comm, length), payload(left, length))


def test_room_returns_when_a_message_has_left(comm, monkeypatch):
    # A standard send of any size may leave with no receiver, and Intel MPI's does. These cannot.
    synchronous = SimpleNamespace(Isend=MPI.Comm.Issend)
    monkeypatch.setattr(buffered, "MPI", SimpleNamespace(**vars(MPI) | {"Comm": synchronous}))
    right, length = ring(comm)[1], 1 << 20
    with attached(comm, room_for(2, length)):
        for _ in range(2):
            comm.Bsend(np.zeros(length), right)
            comm.Ibsend(np.zeros(length), right).Wait()
            with raises_mpi(MPI.ERR_BUFFER, "0 of the attached"):
                comm.Bsend(b"", right)
            flush = comm.Iflush_buffer()
            assert not flush.Test()
            comm.Barrier()
            receive(comm, length), receive(comm, length)
            flush.Wait()
            comm.Barrier()


@pytest.mark.parametrize("place", ["communicator", "process"])
def test_an_automatic_buffer_has_no_limit(comm, place):
    left, right = ring(comm)
    owner = owner_of(place, comm)
    with attached(owner, MPI.BUFFER_AUTOMATIC):
        with raises_mpi(MPI.ERR_BUFFER, "already"):
            owner.Attach_buffer(bytearray(10))
        for round in range(20):
            comm.Bsend(payload(comm.rank, LARGE, round), right)
        comm.bsend({"from": comm.rank}, right, tag=1)
        request = comm.ibsend("again", right, tag=1)
        assert MPI.Request.Waitany([request]) == 0
        assert [comm.recv(source=left, tag=1) for _ in range(2)] == [{"from": left}, "again"]
        for round in range(20):
            assert np.array_equal(receive(comm, LARGE), payload(left, LARGE, round))
        owner.Flush_buffer()
        assert owner.Iflush_buffer().Test()
    assert owner.Detach_buffer() is None


def test_the_buffer_of_a_communicator_comes_first_and_is_its_own(comm):
    other = comm.Dup()
    with attached(comm, bytearray(8)):
        with raises_mpi(MPI.ERR_BUFFER, "no attached buffer"):
            other.Bsend(b"x", comm.rank)
        with attached(mw, MPI.BUFFER_AUTOMATIC):
            with raises_mpi(MPI.ERR_BUFFER):
                mw.Comm(comm).Bsend(b"x", comm.rank)
            other.bsend("x", comm.rank)
            assert other.recv() == "x"
    other.Free()


@pytest.mark.parametrize("automatic", [False, True])
@pytest.mark.parametrize("place", ["communicator", "process"])
def test_a_buffer_also_serves_the_sends_that_bypass_the_wrapper(comm, place, automatic):
    if place == "communicator" and outcome(MPI.Comm.Detach_buffer, comm) == "NotImplementedError":
        pytest.skip("mpi4py has no buffer for a communicator on this MPI")
    left, right = ring(comm)
    owner, pickling = owner_of(place, comm), pkl5.Intracomm(comm)
    with attached(owner, MPI.BUFFER_AUTOMATIC if automatic else room_for(3, LARGE)):
        for flush in owner.Flush_buffer, lambda: owner.Iflush_buffer().Wait(), bool:
            pickling.bsend(payload(comm.rank, LARGE), right)
            assert np.array_equal(pickling.recv(source=left), payload(left, LARGE))
            flush()
        if place == "process" and comm.size == 2 and not CRASHES_ON_INTERCOMMUNICATORS:
            between = MPI.COMM_SELF.Create_intercomm(0, comm, right)
            between.Bsend(payload(comm.rank, LARGE), 0)
            between.Recv(received := np.zeros(LARGE), 0)
            assert np.array_equal(received, payload(left, LARGE))
            between.Free()


@pytest.mark.parametrize("owners", [(mw, MPI), (MPI, mw)])
def test_a_program_may_attach_one_buffer_to_us_and_one_to_mpi(comm, owners):
    attach = id(MPI.Attach_buffer)  # holding the function would keep us out of MPI's place
    with attached(owners[0], room_for(4, LARGE)), attached(owners[1], room_for(4, LARGE)):
        for sender in comm, MPI.Intracomm(comm):
            sender.Bsend(np.ones(LARGE), ring(comm)[1])
            assert receive(comm, LARGE).all()
    assert id(MPI.Attach_buffer) == attach


def test_a_program_that_imported_attach_buffer_may_attach_to_both(comm):
    from mpi4py.MPI import Attach_buffer, Detach_buffer

    with attached(mw, room_for(4, LARGE)):
        Attach_buffer(room := room_for(4, LARGE))
        for sender in comm, MPI.Intracomm(comm):
            sender.Bsend(np.ones(LARGE), ring(comm)[1])
            assert receive(comm, LARGE).all()
        assert Detach_buffer() is room


def test_a_communicator_may_be_freed_with_its_buffer(comm):
    for _ in range(3):
        other = comm.Dup()
        other.Attach_buffer(room_for(2, LARGE))
        other.Bsend(np.ones(LARGE), ring(comm)[1])
        assert receive(other, LARGE).all()
        other.Free()


def test_a_message_leaves_after_its_communicator_was_freed(comm):
    other, last = comm.Dup(), comm.size - 1
    with attached(mw, MPI.BUFFER_AUTOMATIC):
        if comm.rank == 0:
            other.Bsend(np.ones(LARGE), last)
        if comm.rank != last:
            other.Free()
        comm.Barrier()
        if comm.rank == last:
            other.Recv(received := np.zeros(LARGE), 0)
            assert received.all()
            other.Free()


@pytest.mark.parametrize("place", ["communicator", "process"])
def test_disconnect_ends_the_buffered_messages_of_its_communicator_alone(comm, place):
    other, right = comm.Dup(), ring(comm)[1]
    owner_of(place, other).Attach_buffer(MPI.BUFFER_AUTOMATIC)
    if place == "process":
        comm.Bsend(np.ones(LARGE), right)
    other.Bsend(np.ones(LARGE), right)
    assert receive(other, LARGE).all()
    other.Disconnect()
    if place == "process":
        assert receive(comm, LARGE).all()
        mw.Detach_buffer()
