"""The table and the trace with which a profiled job ends."""

import json
import re
from collections import Counter
from pathlib import Path

import pytest

HERE = Path(__file__).parent
LINES = {
    line.partition("  # ")[2]: number
    for number, line in enumerate((HERE / "profiled.py").read_text().splitlines(), 1)
}


def tables_in(output):
    """Each as its rows, by call and site. The columns are aligned to the right."""
    tables = []
    for text in output.split("middleware: profile of ")[1:]:
        title, heads, *lines = text.splitlines()
        names = re.split(" {2,}", heads)
        rows = {"title": title}
        for line in lines:
            if line.startswith("middleware: outside"):
                rows["rest"] = line
            elif not line.startswith("middleware:"):
                cells = re.split(" {2,}", line.replace("All calls", "All calls  -"))
                rows[cells[0], cells[1]] = dict(zip(names, [*cells, ""], strict=False))
        tables.append(rows)
    return tables


def extremes(cell):
    numbers = [float(each.replace(",", "")) for each in cell.split("..")]
    return numbers[0], numbers[-1]


@pytest.fixture(scope="module")
def run(mpiexec, tmp_path_factory):
    trace = tmp_path_factory.mktemp("profile") / "trace.json"
    job = mpiexec(3, "profiled.py", "compiled", env={"MIDDLEWARE_TRACE": str(trace)}, cwd=HERE)
    assert job.returncode == 0, job.stderr
    (table,) = tables_in(job.stderr)
    assert job.stderr.endswith(f"middleware: the trace is in {trace}\n")
    assert table["title"].startswith("3 ranks")
    return lambda call, label: table[call, f"profiled.py:{LINES[label]}"], table, trace


def test_each_site_has_its_count_and_bytes(run):
    row, *_ = run
    for call, label, ranks, count, nbytes in [
        ("Array.reflect", "halo", "3", "3", "480"),
        ("reduction", "number", "3", "3", "24"),
        ("reflect", "open ends", "3", "1", "80..160"),
        ("Comm.Send_init", "inits", "3", "1", "0"),
        ("Request.Startall", "starts", "3", "2", "160"),
        ("Request.Waitall", "waits", "3", "2", "0"),
        ("Comm.Allreduce", "native", "3", "1", "24"),
        ("Comm.Bcast", "counted", "3", "1", "16"),
        ("Comm.Iprobe", "alone", "1", "1", "0"),
        ("ArraySection.gather", "section", "3", "1", "64"),
        ("Image.__setitem__", "write", "3", "1", "8"),
        ("Image.__getitem__", "read", "3", "1", "8"),
        ("Tape.reverse", "reverse", "3", "1", "160"),
        ("barrier", "nested", "3", "1", "0"),
        ("Array.reflect", "kernel", "3", "7", "560..1,120"),
        ("reflect", "kernel", "3", "7", "560..1,120"),
    ]:
        assert [row(call, label)[name] for name in ("Ranks", "Count", "Bytes")] == [ranks, count, nbytes], (
            label
        )
    assert 800 <= extremes(row("migrate", "rows")["Bytes"])[0] < 900


def test_a_row_is_named_after_the_programs_call_that_communicates(run):
    rows = [key for key in run[1] if key not in ("title", "rest")]
    for label, calls in {
        "lock": {"Image.lock", "Image.unlock"},
        "split": {"Comm.Split"},
        "tape": {"Tape"},
    }.items():
        assert {call for call, site in rows if site == f"profiled.py:{LINES[label]}"} == calls
    assert not [call for call, _ in rows if "__reduce" in call]


def test_the_rank_that_sleeps_is_late_and_the_others_wait(run):
    row, *_ = run
    assert row("Array.reflect", "halo")["Late"] == "rank 1"
    assert row("Comm.Allreduce", "native")["Late"] == "rank 0"
    assert row("Comm.Iprobe", "alone")["Late"] == ""
    halo = row("Array.reflect", "halo")
    assert extremes(halo["Waiting (ms)"])[1] > max(100, extremes(halo["Moving (ms)"])[1])


def test_the_time_outside_the_calls_is_the_rest(run):
    table = run[1]
    whole = 1e3 * float(re.search("over (.*) s;", table["title"])[1])
    least, most = (extremes(each)[0] for each in re.findall(r"([\d,.]+) ms on rank", table["rest"]))
    assert 100 < most < whole  # a rank sleeps
    assert least <= min(most, whole + 1 - extremes(table["All calls", "-"]["Waiting (ms)"])[1])


def test_the_programs_own_adjoints_are_no_part_of_a_reverse(run):
    row = run[0]("Tape.reverse", "reverse")
    assert extremes(row["Moving (ms)"])[0] + extremes(row["Waiting (ms)"])[0] < 1000


def test_the_trace_has_every_call_and_its_slices_nest(run):
    _, table, trace = run
    events = json.loads(trace.read_text())["traceEvents"]
    names = {event["pid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    assert sorted(names.values()) == ["rank 0", "rank 1", "rank 2"]
    calls = [event for event in events if event["ph"] == "X"]
    counts = Counter(event["pid"] for event in calls)
    assert (min(counts.values()), max(counts.values())) == extremes(table["All calls", "-"]["Count"])
    for thread in {(event["pid"], event["tid"]) for event in calls}:
        open_until = []
        for event in sorted((e for e in calls if (e["pid"], e["tid"]) == thread), key=lambda e: e["ts"]):
            open_until = [end for end in open_until if end > event["ts"]]
            open_until.append(event["ts"] + event["dur"])
            assert open_until == sorted(open_until, reverse=True)
    assert list(trace.parent.iterdir()) == [trace]


APART = """
import os
from mpi4py import MPI
import middleware as mw

rank = MPI.COMM_WORLD.rank
os.environ["MIDDLEWARE_PROFILE"] = str(int(rank != 1))
part = MPI.COMM_WORLD.Split(rank // 3)
if rank < 3:
    mw.barrier(on=mw.Nodes(comm=part))
else:
    mw.Comm(part, local=True).Barrier()
MPI.Finalize()
"""


def test_ranks_without_the_setting_or_a_common_communicator_hold_nobody_up(mpiexec):
    job = mpiexec(4, "-c", APART)
    assert job.returncode == 0, job.stderr
    assert sorted(table["title"].partition(" over")[0] for table in tables_in(job.stderr)) == [
        "2 ranks",
        "rank 3",
    ]


UNTIDY = """
import os, sys, tempfile
import middleware as mw

mw.barrier()
with tempfile.TemporaryDirectory() as folder, open(os.devnull, "w") as sys.stdout:
    os.chdir(folder)
"""


def test_a_program_may_remove_its_folder_and_close_its_output(mpiexec, tmp_path):
    job = mpiexec(1, "-c", UNTIDY, env={"MIDDLEWARE_TRACE": "trace.json"}, cwd=tmp_path)
    assert job.returncode == 0, job.stderr
    assert ("barrier", "<string>:5") in tables_in(job.stderr)[0]
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]


BAD_SETTINGS = """
import os, sys
import middleware as mw

for name, value in [("PROFILE", "yes"), ("TRACE", "1"), ("TRACE", "no such folder/trace.json")]:
    os.environ[f"MIDDLEWARE_{name}"] = value
    try:
        mw.zeros
    except ValueError as error:
        print(error)
    del os.environ[f"MIDDLEWARE_{name}"]
mw.zeros(4, shadow=1).reflect()
assert "middleware.profiling" not in sys.modules
"""


def test_a_bad_setting_is_named_and_without_one_nothing_is_loaded(mpiexec):
    job = mpiexec(1, "-c", BAD_SETTINGS)
    assert (job.returncode, job.stderr) == (0, "")
    assert [line.partition(":")[0] for line in job.stdout.splitlines()] == [
        "MIDDLEWARE_PROFILE='yes'",
        "MIDDLEWARE_TRACE='1'",
        "MIDDLEWARE_TRACE='no such folder/trace.json'",
    ]
