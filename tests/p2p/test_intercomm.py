"""Wrapped intercommunicators. Rank 0 is one group, and the other ranks, in reverse, are the other."""

import inspect
import re
from pathlib import Path

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from support.coupled import exchange_in_every_mode, exchange_partitions
from support.requests import raises_mpi

NAME, VERSION = MPI.get_vendor()

pytestmark = pytest.mark.skipif(
    NAME == "MPICH" and VERSION < (4,), reason="it crashes on a large message between two groups"
)
UNWRAPPED = "Ishrink", "fromhandle", "f2py", "fromint", "Get_parent", "Join", "Create_from_groups"
in_job = pytest.mark.mpi_ranks(2, 4)


@pytest.fixture
def half(comm):
    made = comm.Split(min(comm.rank, 1), -comm.rank)
    yield made
    made.Free()


def couple(half, comm):
    return half.Create_intercomm(0, comm, 0 if comm.rank else comm.size - 1, tag=3)


@pytest.fixture
def between(half, comm):
    made = mw.Comm(couple(half, comm))
    yield made
    made.free()


def completed(made, request):
    request.Wait()
    return made


MAKERS = {
    "Create_intercomm": lambda between: between,
    "Dup": lambda between: between.Dup(),
    "Clone": lambda between: between.Clone(),
    "Idup": lambda between: completed(*between.Idup()),
    "Split": lambda between: between.Split(0, -between.rank),
    "wrapping": lambda between: mw.Comm(MPI.Intercomm(between).Dup()),
    "wrapping a bare handle": lambda between: mw.Comm(MPI.Comm(between).Dup()),
}


@pytest.mark.mpi_ranks(2)
@pytest.mark.parametrize("name", MAKERS)
def test_each_way_to_make_one_has_every_mode_and_partitions(between, comm, name):
    check_maker(between, comm, name)


@pytest.mark.mpi_ranks(4)
@pytest.mark.parametrize("name", ["Create_intercomm", "Split"])
def test_every_mode_and_partitions_reach_each_remote_rank(between, comm, name):
    check_maker(between, comm, name)


def check_maker(between, comm, name):
    made = MAKERS[name](between)
    assert isinstance(made, mw.Comm) and isinstance(made, MPI.Intercomm)
    assert not isinstance(made, MPI.Intracomm) and not made._local
    exchange_in_every_mode(made, side=min(comm.rank, 1))
    exchange_partitions(made, side=min(comm.rank, 1), seed=len(name))
    made.Free()
    assert made == MPI.COMM_NULL


@in_job
def test_a_merge_is_wrapped_and_takes_arrays(between, comm):
    merged = between.Merge(high=comm.rank == 0)
    assert type(merged) is mw.Comm and not merged._local and merged.rank == comm.size - 1 - comm.rank
    assert mw.reduction(1, on=mw.Nodes(comm=merged)) == comm.size
    merged.Free()


@in_job
def test_collectives_are_tracked_and_no_member_is_left_unwrapped(between, comm):
    total = np.zeros(1)
    request = between.Iallreduce(np.ones(1), total)
    assert "Iallreduce waiting for the other ranks of an intercommunicator" in str(request)
    request.Wait()
    assert total[0] == between.remote_size
    for name, native in inspect.getmembers(MPI.Intercomm, inspect.isroutine):
        if name[0] != "_" and name not in UNWRAPPED:
            result = str(inspect.signature(native).return_annotation).lower()
            if any(word in result for word in ("request", "comm", "self", "message")):
                assert getattr(type(between), name).__code__, name


@in_job
def test_ranks_left_out_of_a_split_get_a_null_communicator(between):
    made = between.Split(MPI.UNDEFINED if between.rank else 0)
    assert isinstance(made, mw.Comm) and bool(made) == (between.rank == 0)
    made.free()
    assert isinstance(parent := mw.Comm(mw.Comm.Get_parent()), mw.Comm) and parent == MPI.COMM_NULL


@in_job
def test_bad_input_names_the_remote_group(between, comm):
    beyond = between.remote_size
    for call in between.Send_init, between.Bsend, lambda buf, peer: between.Psend_init(buf, 1, peer):
        with raises_mpi(MPI.ERR_RANK, f"dest={beyond}: pass a remote rank from 0 to {beyond - 1}"):
            call(b"a", beyond)
    for use in mw.Tape, mw.Tangent, mw.Tape(MPI.COMM_SELF).on, lambda between: mw.Nodes(comm=between):
        with pytest.raises(ValueError, match=r"is an intercommunicator.*: pass comm.Merge\(\)"):
            use(between)
    with pytest.raises(ValueError, match="which Mine cannot be"):
        type("Mine", (mw.Comm,), {})(between)

    data, last = np.zeros(4 if comm.rank else 8), comm.size - 2
    if comm.rank <= 1:
        request = between.Precv_init(data, 2, 0, 1) if comm.rank else between.Psend_init(data + 1, 2, last, 1)
        request.Start()
        with raises_mpi(MPI.ERR_TRUNCATE, f"rank 0 sends 64 bytes, but rank {last} receives 32"):
            request.Wait()
        request.Free()
    assert not data.any()


@in_job
@pytest.mark.parametrize("plain_side", [0, 1])
def test_a_coupling_is_mpi4pys_own_until_both_groups_wrap_it(half, comm, plain_side):
    side, received = min(comm.rank, 1), np.zeros(2)
    made = couple(MPI.Intracomm(half) if side == plain_side else half, comm)
    assert type(made) is MPI.Intercomm
    if made.rank == 0:
        requests = [made.Recv_init(received, 0), made.Send_init(np.ones(2), 0)]
        MPI.Prequest.Startall(requests)
        MPI.Request.Waitall(requests)
        assert received.all()
        for request in requests:
            request.Free()
    exchange_partitions(joined := mw.Comm(made), side, seed=0)
    joined.Free()
    assert not made


@in_job
def test_a_request_outlives_the_free_of_a_later_wrapper(between, comm):
    inner, received = between.Dup(), np.zeros(2)
    ends = between.rank == 0
    request = inner.Recv_init(received, 0) if comm.rank else inner.Bsend_init(np.ones(2), 0)
    mw.Comm(inner).Free()
    assert not inner
    mw.Attach_buffer(MPI.BUFFER_AUTOMATIC)
    if ends:
        request.Start()
        request.Wait()
    mw.Detach_buffer()
    request.Free()
    assert received.all() == (ends and comm.rank > 0)


@in_job
def test_local_wrapping_is_inherited(between, comm):
    if comm.rank == 0:
        made = mw.Comm(between, local=True).Dup()
        assert made._local
    else:
        made = MPI.Intercomm(between).Dup()
    exchange_in_every_mode(mw.Comm(made, local=True), side=min(comm.rank, 1))
    made.Free()


@pytest.mark.skipif(NAME == "Intel MPI", reason="it needs a fabric to join two jobs")
def test_spawned_and_connected_jobs_work_part_and_have_a_profile_each(mpiexec):
    env = {"OMPI_MCA_btl": "self,vader,tcp", "OMPI_MCA_btl_tcp_if_include": "lo", "MIDDLEWARE_PROFILE": "1"}
    result = mpiexec(
        2, "-m", "support.coupled", "parent", env=env, timeout=180, cwd=Path(__file__).parents[1]
    )
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr
    assert re.findall(r"middleware: profile of (.*) over", result.stderr) == ["rank 0", "2 ranks"]
    assert result.stderr.count("Comm.Merge") == 2
