"""pytest-cov, pytest-xdist and Hypothesis, across ranks and rank counts."""

import re

COVERED = """
def branch():
    if comm.size == 1:
        return "alone"
    elif comm.rank == 0:
        return "first"
    return "second"
"""
COVERING = """
import solver
@pytest.mark.mpi_ranks(1, 2)
def test_branch(): solver.branch()
"""


def totals(run):
    return re.findall(r"^TOTAL .* (\d+)%$", run.output, re.MULTILINE)


def test_coverage_of_all_rank_counts(project):
    project.plugins = {"pytest_cov"}
    project.write(solver=COVERED, test_solver=COVERING)
    run = project.plain("--cov=solver", "--cov-branch", "--cov-fail-under=100")
    assert (run.status, totals(run)) == (0, ["100"])
    assert [path.name for path in project.folder.glob(".coverage*")] == [".coverage"]


def test_run_that_stops_early_leaves_no_coverage_for_the_next(project):
    project.plugins = {"pytest_cov"}
    project.write(solver=COVERED, test_solver=COVERING + "@pytest.mark.mpi_ranks(2)\ndef test_bad(): 1 / 0")
    assert project.plain("--cov=solver", "-x").status == 1
    assert not list(project.folder.glob(".coverage.*"))


def test_xdist_workers_launch_jobs_and_share_coverage(project):
    project.plugins = {"pytest_cov", "xdist"}
    project.write(solver=COVERED, test_solver=COVERING + "@pytest.mark.mpi_ranks(1)\ndef test_bad(): 1 / 0")
    run = project.plain("-n2", "--cov=solver")
    assert (run.status, totals(run)) == (1, ["100"])
    assert run.kinds == {
        "test_branch[1rank]": "passed",
        "test_branch[2ranks]": "passed",
        "test_bad[1rank]": "failure",
    }


def test_under_mpiexec_coverage_is_of_all_ranks_and_xdist_starts_no_workers(project):
    project.plugins = {"pytest_cov", "xdist"}
    project.write(solver=COVERED, test_solver=COVERING)
    run = project.under_mpiexec(2, "-n2", "--cov=solver", "--cov-fail-under=90")
    assert (run.status, totals(run), run.kinds) == (0, ["90"], {"test_branch": "passed"})


def test_xdist_controller_stays_out_of_mpi(project):
    project.plugins = {"xdist"}
    project.write(
        prelude="import pytest, sys\n",
        conftest="""
        def pytest_xdist_setupnodes(): assert "mpi4py.MPI" not in sys.modules
        """,
        test_mpi="@pytest.mark.mpi\ndef test_good(): pass\n@pytest.mark.mpi\ndef test_bad(): assert False",
    )
    run = project.plain("--with-mpi", "-n1")
    assert (run.status, run.kinds) == (1, {"test_good": "passed", "test_bad": "failure"})


def test_hypothesis_tries_the_same_examples_on_every_rank(project):
    project.plugins = {"hypothesispytest"}
    project.configure("filterwarnings = error::hypothesis.errors.HypothesisWarning")
    project.write(
        test_examples="""
        from hypothesis import HealthCheck, assume, given, settings, stateful, strategies as st
        settings.register_profile(
            "few", max_examples=20, deadline=None, derandomize=False, suppress_health_check=list(HealthCheck)
        )
        settings.load_profile("few")
        def check_same(x): assert comm.allgather(x) == [x, x]

        @given(st.lists(st.integers()))
        def test_unmarked(x): check_same(x)
        @settings(derandomize=True)
        @given(st.integers())
        def test_derandomized(x): check_same(x)
        class Machine(stateful.RuleBasedStateMachine):
            @stateful.rule(x=st.integers())
            def step(self, x): check_same(x)
        TestMachine = Machine.TestCase

        @pytest.mark.mpi_ranks(2)
        class TestMarked:
            @given(st.integers())
            def test_assume(self, x):
                assume(x % 2)
                check_same(x)
            @given(st.integers(0, 10**6))
            def test_shrinks(self, x):
                check_same(x)
                assert comm.rank == 0 or x < 17, f"too large: {x}"
            @settings(deadline=1)
            @given(st.booleans())
            def test_slow_rank(self, x): time.sleep(0.01 * comm.rank)
            @pytest.mark.skipif(comm.rank == 0, reason="not here")
            @given(st.integers())
            def test_on_one_rank(self, x): pass
        """
    )
    run = project.under_mpiexec(2)
    assert len(run.kinds) == 7
    assert {name for name, kind in run.kinds.items() if kind != "passed"} == {"test_shrinks"}
    assert re.search(r"failed on rank 1:.*too large: 17\n", run.cases["test_shrinks"][2], re.DOTALL)
    assert "--hypothesis-seed=" in run.output
