"""What only a job of its own can show: timeouts, signals, exits and aborts."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.fixture
def job(mpiexec):
    """Run a scenario of jobs.py on two ranks."""
    return lambda name, **env: mpiexec(2, HERE / "jobs.py", name, env={"MIDDLEWARE_CHECK": "0", **env})


def assert_quiet_success(result):
    assert (result.returncode, result.stderr) == (0, ""), result.stdout


def test_timeouts_name_what_is_awaited_and_spoil_nothing(job):
    assert_quiet_success(job("timeouts", MIDDLEWARE_TIMEOUT="20"))


def test_signals_reach_a_rank_wherever_it_is(job):
    result = job("signals")
    assert result.returncode == 0, result.stderr
    reports = [text for text in result.stderr.split("middleware: ") if text.startswith("rank 0")]
    assert len(reports) == 3, result.stderr
    for report, place in zip(reports, ["in_our_wait", "in_a_plain_call", "computing"], strict=True):
        assert "Recv_init with tag 7 waiting for rank 1" in report and f"in {place}" in report
        assert "Irecv with tag 8 waiting for rank 1" in report
        assert ("in a wait: Waitall" in report) == (place == "in_our_wait")


def test_a_program_that_frees_nothing_ends_in_silence(job):
    assert_quiet_success(job("untidy"))


@pytest.mark.parametrize("scenario", ["early_exit", "early_exit_of_a_local_wrapper"])
def test_a_rank_that_exits_first_still_delivers_and_leaves_nothing_unread(job, scenario):
    as_between_hosts = {"MPIR_CVAR_NOLOCAL": "1", "UCX_TLS": "sm,self"}  # for MPICH
    result = job(scenario, **as_between_hosts)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_check_mode_lists_requests_left_active_and_later_use_raises(job):
    result = job("finalize", MIDDLEWARE_CHECK="1")
    assert result.returncode == 0, result.stderr
    assert re.findall(r"rank (\d): requests left active at exit: 2", result.stderr) == ["0"]
    assert "Recv_init with tag 7 waiting for rank 1" in result.stderr and "Grequest" in result.stderr


@pytest.mark.parametrize("scenario", ["exception", "exception_beside_a_thread"])
def test_an_exception_on_one_rank_ends_the_job(job, scenario):
    result = job(scenario)
    assert result.returncode != 0 and "KeyError: 'only on rank 1'" in result.stderr


def test_a_c_program_is_a_peer(job, mpiexec, tmp_path):
    compiler = shutil.which("mpicc", path=Path(sys.executable).parent) or shutil.which("mpicc")
    build = [compiler or "false", HERE / "peer.c", "-o", tmp_path / "peer"]
    if subprocess.run(build, capture_output=True).returncode:
        pytest.skip("no working mpicc")
    assert_quiet_success(mpiexec(1, HERE / "jobs.py", "beside_c", ":", "-n", 1, tmp_path / "peer"))


@pytest.mark.skipif(
    os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 6 << 30, reason="needs 6 GB of memory"
)
def test_a_persistent_message_of_more_than_two_gigabytes(job):
    assert_quiet_success(job("huge"))
