"""Plain `pytest`, which launches the tests marked `mpi_ranks`."""

import pytest


def test_inert_without_markers_or_options(project):
    project.write(
        prelude="import sys, threading\n",
        test_serial="""
        def test_nothing_started():
            assert not {"mpi4py", "numpy"} & set(sys.modules)
            assert threading.active_count() == 1
        """,
    )
    ours, without = project.plain("-q"), project.plain("-q", "-p", "no:middleware")
    assert (ours.status, ours.kinds) == (0, {"test_nothing_started": "passed"})
    assert ours.output.partition(" passed in ")[0] == without.output.partition(" passed in ")[0]


def test_marked_tests_share_one_launch_per_count(project):
    project.write(
        test_counts="""
        def log(name):
            if comm.rank == 0:
                with open("log", "a") as file: print(name, comm.size, os.getpid(), file=file)
        @pytest.mark.mpi_ranks(1, 2)
        def test_first(): log("first")
        def test_serial(): log("serial")
        @pytest.mark.parametrize("x", [pytest.param(7, marks=pytest.mark.mpi_ranks(2))])
        def test_second(x):
            log("second")
            assert comm.rank == 0
        @pytest.mark.mpi_ranks(2)
        @pytest.mark.skipif(comm.size == 1, reason="true only in the launching process")
        def test_third(): log("third")
        @pytest.mark.mpi
        def test_needs_option(): assert False
        """
    )
    run = project.plain()
    assert run.status == 1
    assert run.kinds == {
        "test_serial": "passed",
        "test_needs_option": "skipped",
        "test_first[1rank]": "passed",
        "test_first[2ranks]": "passed",
        "test_second[7-2ranks]": "failure",
        "test_third[2ranks]": "passed",
    }
    assert run.cases["test_second[7-2ranks]"][1].startswith("rank 1: assert 1 == 0")
    names, sizes, processes = zip(
        *map(str.split, (project.folder / "log").read_text().splitlines()), strict=True
    )
    assert (names, sizes) == (("serial", "first", "first", "second", "third"), ("1", "1", "2", "2", "2"))
    assert len(set(processes)) == 3
    assert project.plain("--last-failed").kinds == {"test_second[7-2ranks]": "failure"}


def test_run_goes_on_after_a_job_dies(project):
    project.write(
        test_deaths="""
        pytestmark = pytest.mark.mpi_ranks(2)
        def test_stuck():
            assert comm.rank == 0
            comm.Barrier()
        def test_crash():
            if comm.rank: os.kill(os.getpid(), 9)
        def test_survivor(): comm.Barrier()
        def test_bad_exit():
            import atexit
            atexit.register(os._exit, 9)
        """
    )
    run = project.plain("--mpi-grace=0.1")
    assert run.kinds == {
        "test_stuck[2ranks]": "failure",
        "test_crash[2ranks]": "failure",
        "test_survivor[2ranks]": "passed",
        "test_bad_exit[2ranks]": "error",
    }
    assert "Stack of rank 0" in run.cases["test_stuck[2ranks]"][2]
    assert "ended with status" in run.cases["test_crash[2ranks]"][1]


FAILS_ON_TWO = """
@pytest.mark.mpi_ranks(2)
def test_two():
    from mpi4py import MPI
    assert MPI.COMM_WORLD.size == 0
"""


def test_launches_from_the_shell_of_an_interactive_job(project, monkeypatch):
    for name, value in {"PMI_RANK": "0", "PMI_SIZE": "1", "PMIX_RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    project.write(prelude="import pytest\n", test_two=FAILS_ON_TWO)
    run = project.plain()
    assert (run.status, run.kinds) == (1, {"test_two[2ranks]": "failure"})
    assert "assert 2 == 0" in run.output


def test_rank_0_launches_under_mpiexec_without_the_option(project):
    project.write(test_two=FAILS_ON_TWO)
    run = project.under_mpiexec(2, "-rs", with_mpi=False)
    assert run.status != 0
    assert "assert 2 == 0" in run.output
    assert "only rank 0 launches it" in run.output


@pytest.mark.parametrize(
    ("launcher", "complaint"),
    [("no-such-launcher", "Cannot launch 2 ranks"), ("false", "ended with status 1")],
)
def test_broken_launcher_fails_every_test(project, monkeypatch, launcher, complaint):
    monkeypatch.setenv("MIDDLEWARE_MPIEXEC", launcher)
    project.write(
        prelude="import pytest\n",
        test_two="pytestmark = pytest.mark.mpi_ranks(2, 3)\ndef test_a(): pass\ndef test_b(): pass",
    )
    run = project.plain("--mpi-ranks=2")
    assert run.kinds == {"test_a[2ranks]": "error", "test_b[2ranks]": "error"}
    assert all(complaint in message for _, message, _ in run.cases.values())


@pytest.mark.parametrize(
    ("marker", "option", "complaint"),
    [
        ("mpi_ranks([1, 2])", "-q", "mpi_ranks([1, 2]) must list positive integers"),
        ("mpi_ranks(2)", "--mpi-timeout=soon", "--mpi-timeout is 'soon'"),
        ("mpi_ranks(2)", "@options", "--mpi-grace is 'some'"),
    ],
)
def test_bad_settings_are_named(project, marker, option, complaint):
    project.write(prelude="import pytest\n", test_bad=f"@pytest.mark.{marker}\ndef test_bad(): pass")
    (project.folder / "options").write_text("--mpi-grace=some")
    run = project.plain(option)
    assert run.status == pytest.ExitCode.USAGE_ERROR
    assert complaint in run.output
