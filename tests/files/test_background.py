"""Writes with an async_id, and Ctrl-C."""

import os
import signal
import threading
from contextlib import contextmanager

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from middleware.files import disk
from support.disk_calls import before_each_change
from support.files import on_first, read_steps
from support.interrupts import Alarm, interrupting

pytestmark = pytest.mark.mpi_ranks(2)
WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size


@pytest.fixture(params=[MPI.THREAD_MULTIPLE, MPI.THREAD_FUNNELED], ids=["multiple", "funneled"])
def any_level(request, monkeypatch):
    monkeypatch.setattr(MPI, "Query_thread", lambda: request.param)


@contextmanager
def writers_held():
    go, write = threading.Event(), disk.DataFile.write

    def held(*arguments):
        assert threading.current_thread() is threading.main_thread() or go.wait(60)
        write(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(disk.DataFile, "write", held)
        yield
        go.set()


def loaded(path):
    values = mw.load(path, {"u": (u := mw.zeros(6))})
    return u.gather(None).tolist(), values


@pytest.mark.mpi_ranks(1, 2, 4)
def test_the_solver_goes_on_beside_several_snapshots(mpi_tmp_path, any_level):
    u, table, history = mw.zeros(6, shadow=1), np.ones(2), [1]
    series = [mw.Series(mpi_tmp_path / name, dims=["x"]) for name in ("run.zarr", "run.pvd")]
    u.local = 1
    with writers_held():
        mw.save(mpi_tmp_path / "restart", {"u": u, "table": table, "history": history}, async_id=1)
        for each in series:
            u.local += 1
            each.append(0, u=u, async_id=2)
        u.local, table[:], history[:] = -1, -1, []
        u.reflect()
        assert u.sum() == -6 and not mw.test_async(1) and not (mpi_tmp_path / "restart").exists()
        mw.barrier()
    for async_id in (1, 2)[:: -1 if RANK % 2 else 1]:
        mw.wait_async(async_id)
    cells, values = loaded(mpi_tmp_path / "restart")
    assert (cells, values["table"].tolist(), values["history"]) == ([1] * 6, [1, 1], [1])
    if RANK == 0:
        assert read_steps(mpi_tmp_path / "run.zarr", "u") == ([0], [[2] * 6])
        assert read_steps(mpi_tmp_path / "run.pvd", "u") == ([0], [[3] * 6])


@pytest.mark.parametrize("name", ["run.zarr", "run.pvd"])
def test_calls_on_one_path_keep_their_order(mpi_tmp_path, any_level, name):
    u, path = mw.zeros(6), mpi_tmp_path / "restart"
    with mw.Series(mpi_tmp_path / name, dims=["x"]) as series:
        for step, async_id in enumerate([1, 1, None, 2]):
            u.local = step
            series.append(step, u=u, async_id=async_id)
            mw.save(f"{path}{'/' * step}", {"u": u, "step": step}, async_id=async_id)
        assert loaded(path) == ([3] * 6, {"step": 3})
    steps = [0, 1, 2, 3], [[step] * 6 for step in range(4)]
    on_first(lambda: np.testing.assert_equal(read_steps(mpi_tmp_path / name, "u"), steps))
    mw.wait_async(1, 2)


def test_each_wait_raises_its_own_error(mpi_tmp_path, any_level, monkeypatch):
    u = mw.zeros(6)
    mw.save(mpi_tmp_path / "missing" / "restart", {"u": u}, async_id=1)
    monkeypatch.setattr(os, "rename", lambda draft, _: os.rmdir(draft))
    mw.save(mpi_tmp_path / "restart", {"u": u}, async_id=2)
    with pytest.raises(FileNotFoundError):
        mw.load(mpi_tmp_path / "restart")
    monkeypatch.undo()
    mw.save(mpi_tmp_path / "restart", {"u": u}, async_id=3)
    mw.wait_async(3)
    with pytest.raises(OSError, match=r"not empty.*restart'"):
        mw.wait_async(2)
    with pytest.raises(FileNotFoundError, match="missing/restart"):
        mw.wait_async(1)
    mw.wait_async(1, 2)
    assert os.listdir(mpi_tmp_path) == ["restart"]


@pytest.mark.parametrize("waiter", [0, 1])
def test_a_rank_in_a_plain_mpi_call_holds_nobody_up(mpi_tmp_path, waiter):
    mw.save(mpi_tmp_path, {"u": mw.zeros(6)}, async_id=1)
    if waiter == RANK:
        mw.wait_async(1)
    WORLD.Barrier()
    mw.wait_async(1)
    assert loaded(mpi_tmp_path) == ([0] * 6, {})


def test_a_process_with_no_thread_to_spare_still_writes(mpi_tmp_path, any_level, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        mw.save(mpi_tmp_path, {"u": mw.zeros(6)}, async_id=1)
        mw.wait_async(1)
    assert loaded(mpi_tmp_path) == ([0] * 6, {})


def test_an_interrupted_wait_can_be_made_again(mpi_tmp_path, any_level):
    with writers_held():
        mw.save(mpi_tmp_path, {"u": mw.zeros(6)}, async_id=1)
        with pytest.raises(Alarm), interrupting(Alarm):
            mw.wait_async(1)
    mw.wait_async(1)
    assert loaded(mpi_tmp_path) == ([0] * 6, {})


def test_a_save_that_waits_for_the_others_can_be_resumed(mpi_tmp_path):
    state = {"u": mw.zeros(6), "step": 1}
    if RANK == 0:
        with pytest.raises(Alarm), interrupting(Alarm):
            mw.save(mpi_tmp_path, state)
    WORLD.Barrier()
    mw.save(mpi_tmp_path, state)
    assert loaded(mpi_tmp_path) == ([0] * 6, {"step": 1})


@pytest.fixture
def ctrl_c():
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.raise_signal(signal.SIGINT)
    assert signal.signal(signal.SIGINT, earlier) is signal.default_int_handler


def test_ctrl_c_is_raised_once_the_save_is_done(mpi_tmp_path, ctrl_c):
    state = {"u": mw.zeros(6), "step": 1}
    with pytest.raises(KeyboardInterrupt), before_each_change(lambda k: k or ctrl_c(), ["pwrite"]):
        mw.save(mpi_tmp_path, state)
    assert loaded(mpi_tmp_path) == ([0] * 6, {"step": 1})


@pytest.mark.mpi_ranks(1)
def test_a_second_ctrl_c_ends_the_save(mpi_tmp_path, ctrl_c):
    mw.save(mpi_tmp_path, {"u": (u := mw.zeros(6))})
    with pytest.raises(KeyboardInterrupt), before_each_change(lambda _: ctrl_c(), ["pwrite"]):
        mw.save(mpi_tmp_path, {"u": u, "step": 2})
    assert loaded(mpi_tmp_path) == ([0] * 6, {})
    assert sorted(os.listdir(mpi_tmp_path)) == ["state.json", "u.npy"]


def test_loading_one_array_of_a_state_waits_for_its_write(mpi_tmp_path, any_level):
    u, path = mw.zeros(6), mpi_tmp_path / "restart"
    for step in 1, 2:
        u.local = step
        mw.save(path, {"u": u}, async_id=1)
        u.local = 0
        u.load(path / "u.npy")
        assert (u.local == step).all()
        mw.wait_async(1)


def test_a_bad_path_on_one_rank_beside_a_write(mpi_tmp_path):
    u, path = mw.zeros(6), mpi_tmp_path / "restart"
    mw.save(path, {"u": u}, async_id=1)
    for load in u.load, mw.load:
        with pytest.raises(ValueError, match=r"differ in path|null"):
            load("a\0b" if RANK == SIZE - 1 else path)
    mw.wait_async(1)
