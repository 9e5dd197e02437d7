import threading
import weakref

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from middleware.binding import _core
from middleware.requests.tracked import Orphan
from support.memory import live_blocks
from support.requests import HAS_PERSISTENT_COLLECTIVES, SIZES, outcome, payload, raises_mpi, ring

pytestmark = pytest.mark.mpi_ranks(1, 2, 4)


def test_mpi4py_completes_them_as_its_own(comm):
    left, right = ring(comm)
    received, total = np.zeros(SIZES[1]), np.zeros(1)
    requests = [
        comm.Irecv(received, source=left, tag=1),
        comm.irecv(source=left, tag=2),
        comm.Isend(payload(comm.rank, SIZES[1]), dest=right, tag=1),
        comm.isend(obj=comm.rank, dest=right, tag=2),
        comm.Iallreduce(np.ones(1), total, op=MPI.SUM),
    ]
    assert MPI.Request.waitall(requests)[1] == left
    assert not any(requests) and requests == [MPI.REQUEST_NULL] * 5
    assert np.array_equal(received, payload(left, SIZES[1])) and total == comm.size


def test_different_requests_differ(comm):
    requests = [comm.Isend(b"", MPI.PROC_NULL) for _ in range(3)]
    assert len(set(requests)) == 3 and requests.index(requests[2]) == 2 and requests[0] != requests[1]
    mw.Request.Waitall(requests)


@pytest.mark.parametrize("call", ["Wait", "wait", "Test", "test", "Get_status"])
def test_their_own_methods_advance_our_requests(comm, call):
    def send_then_complete(request):
        comm.send("late", comm.rank)
        request.Complete()

    receive, sender = comm.irecv(source=comm.rank), mw.Grequest.Start(poll_fn=send_then_complete)
    while (result := getattr(receive, call)()) in (False, (False, None)):
        pass
    assert result == {"wait": "late", "test": (True, "late")}.get(call, True)
    mw.Request.Waitall([receive, sender])


def test_a_dropped_receive_still_fills_its_buffer(comm):
    left, right = ring(comm)
    whole = np.zeros(4)
    view = whole[1:]
    alive = weakref.ref(view)
    comm.Irecv(view, left)
    del view
    assert alive() is not None
    comm.Barrier()
    comm.Send(np.ones(3), right)
    while alive() is not None:
        mw.Request().Test()
    assert whole.tolist() == [0, 1, 1, 1]


def test_a_copy_of_the_request_takes_over(comm):
    class Theirs(MPI.Request):
        pass

    copies = [Theirs(comm.irecv(source=comm.rank)), Theirs(comm.Ibarrier())]
    comm.send("kept", comm.rank)
    comm.Barrier()
    assert all(mw.Request().Test() for _ in range(10))
    assert MPI.Request.waitall(copies) == ["kept", None]


def test_persistent_collectives(comm):
    if not HAS_PERSISTENT_COLLECTIVES:
        pytest.skip("this MPI has no persistent collectives")
    total = np.zeros(1)
    with comm.Allreduce_init(np.ones(1), total) as request:
        for start in request.Start, lambda: MPI.Prequest.Startall([request]):
            total[:] = 0
            start()
            with raises_mpi(MPI.ERR_REQUEST):
                request.Start()
            assert request.Wait() and request and total == comm.size
    assert not request


def test_idup_is_complete_without_a_further_call_on_other_ranks(comm):
    cart = comm.Create_cart([comm.size])
    made, request = cart.Idup()
    for turn in range(comm.size):
        if turn == comm.rank:
            request.Wait()
            assert made._context.size == comm.size
        comm.Ibarrier().Wait()
    assert isinstance(made, mw.Comm) and made.dims == [comm.size] and made.allreduce(1) == comm.size
    made.Free()
    cart.Free()


@pytest.mark.mpi_ranks(3)
@pytest.mark.skipif(MPI.Query_thread() < MPI.THREAD_MULTIPLE, reason="needs MPI.THREAD_MULTIPLE")
def test_the_rounds_of_an_idup_match_nothing_else(comm):
    """Open MPI starts them as it gets to them, which differs between ranks if another thread calls it."""
    stop, tape = threading.Event(), mw.Tape(comm)

    def probe():
        while not stop.is_set():
            MPI.COMM_SELF.Iprobe()

    (thread := threading.Thread(target=probe)).start()
    try:
        for k in range(100 if MPI.get_vendor()[0] == "Open MPI" else 8):
            part, total = tape.active(np.ones(1)), tape.active(np.zeros(1))
            tape.Allreduce(part, total)
            total.adjoint[:] = 1
            made, request = comm.Idup()
            for _ in range(comm.rank * (k % 8)):
                request.Get_status()
            for step in (tape.reverse, request.Wait)[:: 1 if k % 2 else -1]:
                step()
            assert part.adjoint == comm.size
            tape.clear()
            made.Free()
    finally:
        stop.set()
        thread.join()


@pytest.mark.mpi_ranks(3)
def test_the_original_may_be_freed_during_an_idup(comm):
    original = comm.Dup()
    made, request = original.Idup()
    original.Free()
    request.Wait()
    assert mw.reduction(1, on=mw.Nodes(comm=made)) == comm.size
    made.Free()


def test_freeing_the_wrapper_makes_the_wrapped_communicator_null():
    plain = MPI.COMM_WORLD.Dup()
    mw.Comm(plain).Free()
    assert plain == MPI.COMM_NULL


@pytest.mark.parametrize("form", ["", "v", "v of counts", "w"])
@pytest.mark.parametrize("persistent", [False, True])
def test_neighbour_all_to_alls_do_not_swap_sides(comm, form, persistent):
    if persistent and not HAS_PERSISTENT_COLLECTIVES:
        pytest.skip("this MPI has no persistent collectives")
    cart = comm.Create_cart(MPI.Compute_dims(comm.size, 3), [True, True, False])
    sent, received = payload(cart.rank, 12), np.full(12, -1.0)
    expected = received.copy()
    for axis in range(3):
        for side, peer in enumerate(cart.Shift(axis, 1)):
            if peer != MPI.PROC_NULL:
                expected.reshape(3, 2, 2)[axis, side] = payload(peer, 12).reshape(3, 2, 2)[axis, 1 - side]
    rest = {
        "": [],
        "v": [([2] * 6, range(0, 12, 2)), MPI.DOUBLE],
        "v of counts": [[2] * 6],
        "w": [[2] * 6, range(0, 96, 16), [MPI.DOUBLE] * 6],
    }[form]
    start = getattr(
        cart, ("Neighbor_alltoall{}_init" if persistent else "Ineighbor_alltoall{}").format(form[:1])
    )
    request = start(*([values, *rest] if rest else values for values in (sent, received)))
    if persistent:
        request.Start()
    request.Wait()
    request.free()
    cart.Free()
    assert np.array_equal(received, expected)


@pytest.mark.parametrize("dropped", [False, True])
def test_a_reduction_keeps_its_buffers(comm, dropped):
    mine, total = np.ones(SIZES[1]), np.zeros(SIZES[1])
    alive = weakref.ref(mine)
    request = comm.Iallreduce(mine, total)
    del mine
    assert alive() is not None
    if dropped:
        del request
    else:
        assert MPI.Request.waitall([request]) == [None]
    while alive() is not None:
        mw.Request().Test()
    assert (total == comm.size).all()


def test_the_receive_of_a_probed_message_is_tracked(comm):
    left, right = ring(comm)
    sends = [comm.Isend(payload(comm.rank, 40_000), right, 1), comm.isend("word", right, 2)]
    received = np.zeros(40_000)
    message = comm.Mprobe(left, 1)
    message.Irecv(received[:])
    assert message == MPI.MESSAGE_NULL and comm.Improbe(left, 3) is None
    assert comm.mprobe(source=left, tag=2).irecv().wait() == "word"
    while any(isinstance(each, Orphan) and "probed" in str(each) for each in _core.in_flight()):
        mw.Request().Test()
    assert np.array_equal(received, payload(left, 40_000))
    mw.Request.Waitall(sends)


@pytest.mark.parametrize("how", ["Isend", "Bsend", "Send_init"])
def test_a_program_that_only_drops_its_sends_does_not_pile_them_up(comm, how):
    left, right = ring(comm)
    comm.Attach_buffer(MPI.BUFFER_AUTOMATIC)
    before, received = len(_core.in_flight()), np.zeros(SIZES[1])
    pending = [comm.Recv_init(bytearray(1), left, 9) for _ in range(3)]
    mw.Prequest.Startall(pending)
    for _ in range(60):
        request = getattr(comm, how)(np.ones(SIZES[1]), right)
        if how == "Send_init":
            request.Start()
        del request
        comm.Recv(received, left, 0)
    assert len(_core.in_flight()) < 2 * before + 30
    for request in pending:
        request.Cancel()
    mw.Request.Waitall(pending)
    comm.Detach_buffer()


def test_a_dropped_ibsend_leaves_nothing_behind(comm):
    before = live_blocks()
    for _ in range(2000):
        comm.Ibsend(b"x", MPI.PROC_NULL)
    assert live_blocks() < before + 1000
    assert mw.Request.Waitany([MPI.REQUEST_NULL, comm.Ibsend(b"x", MPI.PROC_NULL)]) == 1


def test_misuse_of_a_native_request_is_explained(comm):
    request = comm.Ibarrier()
    request.Wait()
    with raises_mpi(MPI.ERR_REQUEST, "only an active send or receive"):
        request.Cancel()
    if HAS_PERSISTENT_COLLECTIVES:
        with comm.Barrier_init() as request:
            request.Start()
            with raises_mpi(MPI.ERR_REQUEST, "Wait for it first"):
                request.Start()
            request.Wait()
        with raises_mpi(MPI.ERR_REQUEST, "freed"):
            request.Start()


@pytest.mark.parametrize("name", ["Isend", "Issend", "isend", "issend", "Isendrecv", "Isendrecv_replace"])
@pytest.mark.parametrize("parent", [False, True])
def test_a_send_is_cancelled_or_refuses_and_goes_on(comm, name, parent):
    left, right = ring(comm)
    sent, status = np.ones(1 << 20), MPI.Status()  # over TCP, UCX sends less with no receiver
    others = {"source": MPI.PROC_NULL} if "sendrecv" in name else {}
    try:
        send = getattr(comm, name)(sent, right, **others)
    except NotImplementedError:
        pytest.skip(f"this MPI has no {name}")
    receive = comm.Irecv(bytearray(1), left, 9)
    request = mw.when_all([send, receive]) if parent else send
    refused = outcome(request.Cancel) == ("MPI.Exception", MPI.ERR_UNSUPPORTED_OPERATION)
    # Now and then the network takes even this much at once, and the send is over before the cancel.
    goes_on = refused or ("ssend" not in name and send.Get_status(status) and not status.cancelled)
    if comm.allgather(goes_on)[left]:
        comm.recv(source=left) if name.islower() else comm.Recv(np.zeros(1 << 20), left)
    assert send.Wait(status) and (not status.cancelled if goes_on else status.cancelled and comm.size == 1)
    if not parent:
        receive.Cancel()
    assert receive.Wait(status) and status.cancelled and request.Wait()


def test_a_cancel_comes_too_late_for_a_send_that_is_over_and_never_works_on_a_collective(comm):
    comm.Attach_buffer(MPI.BUFFER_AUTOMATIC)
    for send in comm.Isend(b"", MPI.PROC_NULL), comm.Irsend(b"", MPI.PROC_NULL), comm.Ibsend(b"", comm.rank):
        send.Cancel()
        assert send.Wait(status := MPI.Status()) and not status.cancelled
    comm.Recv(bytearray(), comm.rank)
    barrier = comm.Ibarrier()
    with raises_mpi(MPI.ERR_REQUEST, "Ibarrier"):
        barrier.Cancel()
    barrier.Wait()
