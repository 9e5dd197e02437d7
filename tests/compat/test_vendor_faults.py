"""Plain mpi4py shows each fault that we work around. If a test fails, its workaround may be needless."""

import numpy as np
import pytest
from mpi4py import MPI

from middleware.compat.get_status import COLLECTIVES_STAY_ACTIVE, IDLE, PENDING, EndedRounds
from middleware.compat.overlong_messages import LARGEST_SILENT_CUT, guarded_recv_init
from support.requests import HAS_PERSISTENT_COLLECTIVES

VENDOR, VERSION = MPI.get_vendor()
open_mpi_5 = pytest.mark.skipif(VENDOR != "Open MPI" or VERSION < (5,), reason="a fault of Open MPI 5")

AFTER_A_FAILED_BSEND = """
import time
from mpi4py import MPI

world = MPI.COMM_WORLD
if world.rank == 0:
    world.Bsend(b"x", 1)  # with no buffer at all
    MPI.Attach_buffer(bytearray(2000))
    try:
        world.Bsend(bytes(100_000), 1)
    except MPI.Exception:
        world.Send(b"y", 1, tag=1)
else:
    world.Recv(bytearray(1), 0)
    end = time.monotonic() + 0.5
    while time.monotonic() < end and not world.Iprobe(0, 1):
        pass
    print("arrived" if world.Iprobe(0, 1) else "lost", flush=True)
"""

PLAIN_WINDOW = "from mpi4py import MPI; MPI.Win.Create(bytearray(8), comm=MPI.COMM_WORLD).Free()"
OUR_WINDOW = """
from mpi4py import MPI
from middleware.compat.windows import create_window

create_window(bytearray(8), MPI.COMM_WORLD).Free()
"""


@pytest.mark.mpi_ranks(1)
def test_a_peek_tells_inactive_from_pending_and_over_and_remembers_a_round_that_it_ends(comm):
    rounds, status = EndedRounds(), MPI.Status()
    request = MPI.COMM_SELF.Recv_init(bytearray(1), 0, 7)
    assert rounds.peek(request, None) is IDLE
    request.Start()
    assert rounds.peek(request, None) is PENDING
    MPI.COMM_SELF.Send(b"x", 0, 7)
    for _ in range(2):
        assert rounds.peek(request, status) is None and status.tag == 7
    was_ended = MPI.Request.Waitany([request]) == MPI.UNDEFINED
    assert was_ended == bool(rounds)
    if VENDOR == "MPICH" and VERSION >= (5,):
        assert was_ended
    request.Free()


@pytest.mark.mpi_ranks(1)
@pytest.mark.skipif(not HAS_PERSISTENT_COLLECTIVES, reason="this MPI has no persistent collectives")
def test_only_old_mpich_reports_a_persistent_collective_twice(comm):
    request = MPI.COMM_SELF.Barrier_init()
    request.Start()
    assert MPI.Request.Waitany([request]) == 0
    assert (MPI.Request.Testany([request])[0] == 0) == COLLECTIVES_STAY_ACTIVE
    request.Free()


@open_mpi_5
@pytest.mark.mpi_ranks(1)
def test_open_mpi_cuts_a_short_message_to_oneself_in_silence_unless_it_is_guarded(comm):
    spec, sizes = (bytearray(8), 8, MPI.BYTE), []
    for init in MPI.Comm.Recv_init, guarded_recv_init:
        request = init(MPI.COMM_SELF, spec, 0, 0)
        request.Start()
        MPI.COMM_SELF.Send(bytes(LARGEST_SILENT_CUT // 2), 0)
        request.Wait(status := MPI.Status())
        request.Free()
        sizes.append(status.count)
    assert sizes == [8, 10]


@pytest.mark.skipif(VENDOR != "MPICH" or VERSION < (5,), reason="a fault of MPICH 5")
@pytest.mark.mpi_ranks(2)
def test_mpich_cuts_a_short_message_that_came_before_a_receive_from_any_rank_in_silence(comm):
    plain = MPI.Intracomm(comm)
    send = plain.Isend(bytes(5), comm.rank)
    plain.Probe()
    plain.Recv(bytearray(4), status=(status := MPI.Status()))
    send.Wait()
    assert status.count == 5


@open_mpi_5
@pytest.mark.mpi_ranks(2)
def test_open_mpi_writes_a_long_message_past_a_buffer_unless_it_is_guarded(comm):
    plain, spilled = MPI.Intracomm(comm), []
    for init in MPI.Comm.Recv_init, guarded_recv_init:
        room = np.zeros(1 << 20, np.uint8)
        request = init(plain, (room[:100_000], 100_000, MPI.BYTE), 1 - comm.rank, 0)
        request.Start()
        send = plain.Isend(np.ones(200_000, np.uint8), 1 - comm.rank)
        with pytest.raises(MPI.Exception):
            request.Wait()
        send.Wait()
        request.free()
        spilled.append(room[100_000:].any())
    assert not spilled[1]
    if not spilled[0]:
        pytest.skip("this transport keeps to the buffer")


@open_mpi_5
def test_open_mpi_lets_a_small_bsend_through_and_delivers_nothing_after_a_failed_one(mpiexec):
    job = mpiexec(2, "-c", AFTER_A_FAILED_BSEND)
    assert job.stdout == "lost\n", job.stdout + job.stderr


@open_mpi_5
def test_open_mpi_prints_an_error_for_each_window_but_not_for_ours(mpiexec, monkeypatch):
    monkeypatch.delenv("OMPI_MCA_osc", raising=False)
    ours = mpiexec(2, "-c", OUR_WINDOW)
    assert (ours.returncode, ours.stderr) == (0, "")
    if "Error" not in (plain := mpiexec(2, "-c", PLAIN_WINDOW).stderr):
        assert not plain
        pytest.skip("this build of Open MPI has no UCX to complain of")
