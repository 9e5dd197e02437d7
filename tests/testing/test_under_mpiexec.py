"""`mpiexec -n N pytest --with-mpi`."""

import re

import pytest


def summaries(run):
    return re.findall(r"^=+ (.*) in [\d.]+s.*=+$", run.output, re.MULTILINE)


def test_every_rank_reports_into_one_summary_and_one_file(project):
    project.write(
        test_three="""
        pytestmark = pytest.mark.mpi
        def test_before(): comm.Barrier()
        def test_middle():
            print("hello from", comm.rank)
            assert comm.rank != 2
        def test_after(): assert comm.allreduce(1) == 4
        """
    )
    run = project.under_mpiexec(4)
    assert run.status == 1
    assert summaries(run) == ["1 failed, 2 passed"]
    assert run.output.count("test session starts") == 1
    assert run.kinds == {"test_before": "passed", "test_middle": "failure", "test_after": "passed"}
    assert run.cases["test_middle"][1].startswith("rank 2: assert 2 != 2")
    assert "hello from 3" in run.output


@pytest.mark.parametrize("culprit", [0, 1])
def test_failure_while_the_other_rank_is_in_a_barrier(project, culprit):
    project.write(
        test_stuck=f"""
        def test_before(): pass
        def test_stuck():
            if comm.rank == {culprit}:
                raise KeyError("only here")
            comm.Barrier()
        def test_never(): pass
        """
    )
    run = project.under_mpiexec(2, "--mpi-grace=0.1")
    assert run.status == 1
    assert summaries(run) == ["1 failed, 1 passed"]
    assert run.kinds == {"test_before": "passed", "test_stuck": "failure"}
    assert run.cases["test_stuck"][1] == f"rank {culprit}: KeyError: 'only here'"
    assert 'raise KeyError("only here")' in run.output
    assert re.search(rf"Stack of rank {1 - culprit}:\n.*\n.*in test_stuck\n +comm.Barrier", run.output)


@pytest.mark.parametrize(("skipper", "call"), [(0, "comm.Barrier()"), (1, "mw.reduction(1)")])
def test_after_a_skip_the_other_rank_may_work_but_not_block(project, skipper, call):
    project.write(
        test_skips=f"""
        import middleware as mw
        mw.reduction(1)  # later ones are compiled, and have no frame
        pytestmark = pytest.mark.skipif(comm.rank == {skipper}, reason="not here")
        def test_slow(): time.sleep(1.5)
        def test_stuck(): {call}
        """
    )
    run = project.under_mpiexec(2, "--mpi-grace=0.1", "--mpi-timeout=20")
    assert (run.status, run.kinds) == (1, {"test_slow": "passed", "test_stuck": "failure"})
    assert f"rank {skipper} skipped, and the others blocked in MPI" in run.cases["test_stuck"][1]


def test_time_limit_shows_every_stack(project):
    project.write(
        test_hang="""
        def wait_for_message(): comm.recv(source=1)
        def doze(): time.sleep(100)
        @pytest.mark.mpi_timeout(0.5)
        def test_hang():
            doze() if comm.rank else wait_for_message()
        """
    )
    run = project.under_mpiexec(2)
    kind, message, text = run.cases["test_hang"]
    assert (run.status, kind) == (1, "failure")
    assert "time limit of 0.5 s" in message
    assert re.search(r"Stack of rank 0:.*in wait_for_message.*Stack of rank 1:.*in doze", text, re.DOTALL)


def test_outcomes_that_differ_between_ranks(project):
    project.write(
        test_mixed="""
        import unittest
        @pytest.fixture
        def broken(): assert comm.rank == 0
        @pytest.fixture
        def broken_at_end():
            yield
            assert comm.rank == 0

        @pytest.mark.skipif(comm.rank == 1, reason="not here")
        def test_skip_mark(): assert comm.rank == 0
        def test_skip_call():
            if comm.rank == 1: pytest.skip("nor here")
        @pytest.mark.skipif(comm.rank == 0, reason="not here")
        def test_skipped_everywhere(): pytest.skip("nor here")
        def test_setup(broken): comm.Barrier()
        def test_teardown(broken_at_end): pass
        @pytest.mark.xfail(strict=True)
        def test_xfail(): assert comm.rank == 0
        def test_two_places():
            assert comm.rank == 0, "first place"
            raise OSError("second place")
        class TestCase(unittest.TestCase):
            def test_subtest(self):
                for number in range(comm.rank + 1):
                    with self.subTest(number): self.assertEqual(number, 0)
        @pytest.mark.parametrize("letter", "ab" if comm.rank else "ba")
        def test_order(letter): assert len(set(comm.allgather(letter))) == 1
        def test_own_folder(tmp_path): assert len(set(comm.allgather(tmp_path))) == 2
        @pytest.mark.mpi(min_size=3)
        def test_min_size(): assert False
        @pytest.mark.mpi_skip
        def test_mpi_skip(): assert False
        @pytest.mark.mpi_ranks(1, 3)
        def test_other_counts(): assert False
        @pytest.mark.mpi_ranks(2)
        def test_this_count(): pass
        """,
        test_skipped_module="""
        pytest.skip("no device", allow_module_level=True)
        """,
    )
    run = project.under_mpiexec(2, "--basetemp=scratch")
    assert run.status == 1
    assert run.kinds == {
        "test_skipped_module": "skipped",
        "test_skip_mark": "passed",
        "test_skip_call": "passed",
        "test_skipped_everywhere": "skipped",
        "test_setup": "error",
        "test_teardown": "error",
        "test_xfail": "skipped",
        "test_two_places": "failure",
        "test_subtest": "failure",
        "test_order[a]": "passed",
        "test_order[b]": "passed",
        "test_own_folder": "passed",
        "test_min_size": "skipped",
        "test_mpi_skip": "skipped",
        "test_this_count": "passed",
    }
    assert run.cases["test_skipped_everywhere"][1] == "not here (on rank 0)"
    assert re.search("rank 0.*second place.*rank 1.*first place", run.cases["test_two_places"][2], re.DOTALL)


def test_collection_error_on_one_rank(project):
    project.write(
        test_broken="""
        assert comm.rank == 0, "no such file here"
        def test_lost(): pass
        """,
    )
    run = project.under_mpiexec(2)
    assert (run.status, summaries(run)) == (2, ["1 error"])
    assert re.search("rank 1 of 2.*no such file here", run.cases["test_broken"][2], re.DOTALL)
    assert "test_lost" not in run.output


def test_collection_error_while_the_other_rank_is_in_a_barrier(project):
    project.write(test_broken="assert comm.rank == 0, 'no such file here'\ncomm.Barrier()")
    run = project.under_mpiexec(2, "--mpi-grace=0.1")
    assert run.status == 1
    assert "no such file here" in run.cases["test_broken"][2]
    assert "Stack of rank 0" in run.output


def test_conftest_that_fails_on_one_rank(project):
    project.write(conftest="assert comm.rank == 0, 'no settings here'", test_any="def test_any(): pass")
    run = project.under_mpiexec(2)
    assert run.status != 0
    assert "no settings here" in run.output


def test_one_rank_leaves_the_run(project):
    project.write(test_exit="def test_exit():\n if comm.rank: pytest.exit('enough', returncode=0)")
    run = project.under_mpiexec(2)
    assert run.status == 1
    assert re.search("rank 1 left the run on .*enough", run.cases["test_exit"][1])


def test_crash_leaves_a_valid_file(project):
    project.write(test_crash="def test_crash():\n if comm.rank: os.kill(os.getpid(), 9)")
    run = project.under_mpiexec(2)
    assert run.status != 0
    assert run.kinds == {"job": "error"}
    assert "test_crash.py::test_crash" in run.cases["job"][1]
