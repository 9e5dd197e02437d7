"""Wherever a kill or a full disk ends a write, what is there is whole, and the next write mends the rest."""

import errno
import os
import shutil
from itertools import count
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import pytest

import middleware as mw
from middleware.files import pvd
from support.disk_calls import CHANGING, before_each_change
from support.files import on_first, read_steps

UNFLUSHED = [name for name in CHANGING if name != "fsync"]  # which a kill cannot tell from its neighbours

KILLED = f"""
import os, signal, sys
import middleware as mw
from support.disk_calls import before_each_change

u, v = mw.zeros(8), mw.zeros(mw.Template(6, ["cyclic"]))
if os.path.exists("restart"):
    step = mw.load("restart", {{"u": u, "v": v}})["step"]
    found = {{step, *u.gather(None), *v.gather(None)}}
    if u.nodes.rank == 0:
        with open("found", "a") as file:
            print(*found, file=file)

def save(step):
    u.local = v.local = step
    mw.save("restart", {{"u": u, "v": v, "step": step}})

save(1)
assert sorted(os.listdir("restart")) == ["state.json", "u.npy", "v.npy"]
victim = tuple(map(int, sys.argv[1:]))
kill = lambda k: (u.nodes.rank, k) == victim and os.kill(os.getpid(), signal.SIGKILL)
with before_each_change(kill, {UNFLUSHED}):
    save(2)
"""


def test_a_job_that_is_killed_at_each_step_of_a_save(mpiexec, tmp_path):
    """Each job first loads what the last has left."""
    env = {"PYTHONPATH": str(Path(__file__).parents[1]), "PRTE_MCA_odls_base_sigkill_timeout": "0"}
    mpiexec(2, "-c", KILLED, 1, 1, cwd=tmp_path, env=env)
    for step in count():
        job = mpiexec(2, "-c", KILLED, 0, step, cwd=tmp_path, env=env)
        assert "Traceback" not in job.stderr, job.stderr
        if job.returncode == 0:
            break
    found = (tmp_path / "found").read_text().splitlines()
    assert len(found) == step + 1 and found == sorted(found) and set(found) == {"1", "2"}


def wrecks(folder, write):
    """Copies of the folder, as a kill at each step of the write would leave it."""
    made = []

    def copy(_):
        made.append(shutil.copytree(folder, mkdtemp(dir=folder.parent), dirs_exist_ok=True))

    with before_each_change(copy, UNFLUSHED):
        write(folder)
    return [*map(Path, made), folder]


@pytest.fixture
def folder(mpi_tmp_path):
    on_first((mpi_tmp_path / "run").mkdir)
    return mpi_tmp_path / "run"


def saving(step):
    def save(folder):
        (u := mw.zeros(4)).local = step
        mw.save(
            folder / "restart", {"u": u, "v": u, f"only{step}": u, "table": np.full(2, step), "step": step}
        )

    return save


def whole_step(folder):
    """None if there is no state."""
    if not (path := folder / "restart").exists():
        return None
    arrays = {name: mw.zeros(4) for name in ("u", "v", f"only{mw.load(path)['step']}")}
    values = mw.load(path, arrays)
    assert {*values["table"], *np.ravel([u.gather(None) for u in arrays.values()])} == {values["step"]}
    assert len({np.load(file)[0] for file in path.glob("*.npy")}) <= 1
    return values["step"]


@pytest.mark.mpi_ranks(1)
@pytest.mark.parametrize("old", [None, 1])
def test_a_save_that_is_killed_and_the_next_one_too(folder, old):
    if old:
        saving(old)(folder)
    found = []
    for wreck in wrecks(folder, saving(2)):
        found.append(whole_step(wreck))
        if len(found) % 4:
            saving(3)(wreck)
        else:
            assert {whole_step(each) for each in wrecks(wreck, saving(3))} == {found[-1], 3}
        left = sorted(path.name for path in wreck.rglob("*"))
        assert left == ["only3.npy", "restart", "state.json", "table.npy", "u.npy", "v.npy"]
    assert found == [old] * found.count(old) + [2] * found.count(2) and len(set(found)) == 2


def appending(name, mode, *times):
    def append(folder):
        u = mw.zeros(4)
        with mw.Series(folder / name, dims=["x"], mode=mode, spacing=1) as series:
            for time in times:
                u.local = time
                series.append(time, u=u, v=u)

    return append


def whole_times(path):
    if not (path / ".zgroup" if path.suffix == ".zarr" else path).exists():
        return ()
    times, steps = read_steps(path, "v")
    assert steps == [[time] * 4 for time in times]
    return tuple(times)


@pytest.mark.mpi_ranks(1)
@pytest.mark.parametrize("name", ["run.zarr", "run.pvd"])
@pytest.mark.parametrize(
    ("mode", "history"),
    [
        (None, [(), (1.5,), (1.5, 3)]),
        ("w", [(1, 2), (), (1.5,)]),
        ("a", [(1, 2), (1,), (1, 1.5)]),
    ],
)
def test_a_series_that_is_killed_keeps_its_steps_and_goes_on(folder, name, mode, history):
    if mode:
        appending(name, None, 1, 2)(folder)
    found = []
    for wreck in wrecks(folder, appending(name, mode, *([1.5] if mode else [1.5, 3]))):
        found.append(whole_times(wreck / name))
        appending(name, "a", 9)(wreck)
        assert whole_times(wreck / name) == (*found[-1], 9)
    assert list(dict.fromkeys(found)) == history


def meets_a_full_disk_at(number, write, *arguments):
    """Only on the first rank, which makes the most calls."""
    rank, met = mw.Nodes().rank, []

    def fill(k):
        if k == number and rank == 0:
            met.append(k)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    try:
        with before_each_change(fill):
            write(*arguments)
    except OSError as error:
        assert error.errno == errno.ENOSPC
    return mw.bcast(bool(met))


@pytest.mark.mpi_ranks(2)
def test_a_disk_that_is_full_at_each_step_of_a_save(folder):
    found = []
    for number in count():
        saving(1)(folder)
        if not meets_a_full_disk_at(number, saving(2), folder):
            break
        found.append(whole_step(folder))
    assert set(found) == {1, 2}


@pytest.mark.mpi_ranks(1)
@pytest.mark.parametrize("name", ["run.zarr", "run.pvd"])
@pytest.mark.parametrize("earlier", [(), (1,)])
def test_a_disk_that_is_full_at_each_step_of_an_append(folder, name, earlier):
    u = mw.zeros(4)

    def append(time):
        u.local = time
        series.append(time, u=u, v=u)

    for number in count():
        appending(name, "w", *earlier)(folder)
        series = mw.Series(folder / name, dims=["x"], mode="a", spacing=1)
        if not meets_a_full_disk_at(number, append, 2):
            break
        assert whole_times(folder / name) in (earlier, (*earlier, 2))
        append(3)
        assert whole_times(folder / name) in ((*earlier, 3), (*earlier, 2, 3))
    assert number > 8


@pytest.mark.mpi_ranks(2)
def test_an_error_of_a_flush_beside_the_writes_is_raised(folder, monkeypatch):
    saving(1)(folder)
    calls, rank = count(), mw.Nodes().rank

    def fail_once(_):
        if next(calls) == 0 and rank == 1:
            raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    monkeypatch.setattr("middleware.files.stretches.LEAST_BYTES_PER_FLUSH", 1)
    monkeypatch.setattr(os, "fsync", fail_once)
    with pytest.raises(OSError, match="quota"):
        saving(2)(folder)
    assert whole_step(folder) == 1


@pytest.mark.mpi_ranks(1)
@pytest.mark.parametrize("write", [saving(1), appending("run.zarr", None, 1), appending("run.pvd", None, 1)])
def test_every_file_is_flushed_after_its_last_write(folder, monkeypatch, write):
    flushed = set()

    def note(descriptor):
        if (path := Path(f"/proc/self/fd/{descriptor}")).is_file():
            flushed.add((path.stat().st_ino, path.read_bytes()))

    monkeypatch.setattr(os, "fsync", note)
    write(folder)
    files = {(path.stat().st_ino, path.read_bytes()) for path in folder.rglob("*") if path.is_file()}
    assert len(files) > 3 and files <= flushed


def test_the_pvd_grows_by_writes_within_one_sector(tmp_path, monkeypatch):
    index, writes, write_at = pvd.Collection(str(tmp_path / "a.pvd"), "a.steps"), [], pvd.write_at
    monkeypatch.setattr(pvd, "write_at", lambda *call: writes.append(call[1:]) or write_at(*call))
    entries = [pvd.DataSet(k / 7, k) for k in range(2000)]
    for entry in entries:
        index.append(entry)
    assert index.read() == entries and len(writes) > 1980
    assert all(start // 512 == (start + len(line) - 1) // 512 for start, line in writes)
