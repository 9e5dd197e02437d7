"""A suite that finishes without the plugin keeps its outcomes with it."""

import pytest

WITHOUT = ("-p", "no:middleware")
RANK_IN_IDS = """
def pytest_collection_modifyitems(items):
    for item in items:
        nodeid = f"{item.nodeid}@{comm.rank}"
        if hasattr(item, "_nodeid"): item._nodeid = nodeid
        else: item._id = item._id.parse(nodeid)
"""
FILE_PER_RANK = """
def pytest_cmdline_main(config):
    if not config.pluginmanager.has_plugin("middleware"):
        config.option.xmlpath = f"rank{comm.rank}.xml"
"""


def without_rank(by_name):
    return {name.partition("@")[0]: value for name, value in by_name.items()}


def test_project_that_uses_all_our_names(project):
    project.configure("""
        addopts = --strict-markers --strict-config
        mpi_timeout = 5 minutes
        markers =
            mpi_ranks: the project's
            mpi_timeout: the project's too
        """)
    project.write(
        prelude="import pytest\n",
        middleware="NAME = 'theirs'",
        conftest="""
        def pytest_addoption(parser):
            parser.addoption("--mpi-timeout", default="never")
            parser.addoption("--mpi-orders", action="store_true")
            parser.addoption("--grace", dest="mpi_grace", default="plenty")
            parser.addini("mpi_timeout", "theirs", type="args")
        @pytest.fixture
        def mpi_ranks(request): return request.node.get_closest_marker("mpi_ranks").args
        """,
        test_names="""
        import middleware
        def test_module(): assert middleware.NAME == "theirs"
        def test_settings(pytestconfig):
            assert pytestconfig.getoption("--mpi-timeout") == "soon"
            assert pytestconfig.getoption("mpi_orders") is True
            assert pytestconfig.getoption("mpi_grace") == "plenty"
            assert pytestconfig.getini("mpi_timeout") == ["5", "minutes"]
        @pytest.mark.mpi_ranks(3)
        @pytest.mark.mpi_timeout("1h")
        def test_markers(mpi_ranks): assert mpi_ranks == (3,)
        """,
        **{
            "deep/conftest": "def pytest_addoption(parser): parser.addoption('--mpi-ranks', default='all')",
            "deep/test_late": "def test_late(pytestconfig): assert pytestconfig.option.mpi_ranks == 'all'",
        },
    )
    options = ("--mpi-timeout", "soon", "--mpi-orders")
    expected = dict.fromkeys(["test_module", "test_settings", "test_markers", "test_late"], "passed")
    for run in project.plain(*options, *WITHOUT), project.plain(*options), project.under_mpiexec(2, *options):
        assert (run.status, run.kinds) == (0, expected)
    assert "mpi_ranks is this project's own marker" in run.output


@pytest.mark.parametrize("asks_by_name", [False, True])
def test_project_that_declares_our_marker(project, monkeypatch, asks_by_name):
    project.configure("markers = mpi_ranks: for --strict-markers\ntestpaths = checks")
    project.write(
        prelude="import pytest\n",
        **{
            "checks/conftest": "def pytest_addoption(parser): parser.addoption('--own', action='store_true')",
            "checks/test_ours": "@pytest.mark.mpi_ranks(2, 3)\ndef test_ours(): pass",
        },
    )
    if asks_by_name:
        monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
        project.write(prelude="", conftest="MARKER = 'mpi_ranks'")
    by_name = ["-p", "middleware.testing"] * asks_by_name
    run = project.plain(*by_name, "--mpi-ranks", "3", "--own", "--collect-only", "-q")
    assert run.output.startswith("checks/test_ours.py::test_ours[3ranks]\n\n1/2 tests collected")


def test_tests_that_run_on_some_ranks_or_have_the_rank_in_their_id(project):
    project.write(
        conftest=RANK_IN_IDS + FILE_PER_RANK,
        test_ranks="""
        @pytest.fixture(scope="module")
        def shared():
            yield comm.allreduce(1)
            comm.Barrier()
        def test_together(shared): assert shared == 2
        @pytest.mark.parametrize("mine", [comm.rank, comm.rank + 1])
        def test_rank_in_id(mine): assert comm.allreduce(mine - comm.rank) in (0, 2)
        @pytest.mark.skipif(comm.rank != 0, reason="rank 0 only")
        def test_fails_on_0(): assert False
        @pytest.mark.skipif(comm.rank != 1, reason="rank 1 only")
        def test_fails_on_1(): assert False
        @pytest.mark.xfail(comm.rank == 1, run=False, reason="crashes")
        def test_not_run_on_1(): assert False
        @pytest.fixture
        def device():
            if comm.rank == 0: pytest.skip("no device")
        def test_fixture_skips_on_0(device): assert comm.rank == 1
        if comm.rank == 0:
            def test_only_on_0(): pass
        def test_together_again(): comm.Barrier()
        if comm.rank == 1:
            def test_only_on_1(): assert False
        """,
        test_skipped_on_0="""
        if comm.rank == 0: pytest.skip("no device", allow_module_level=True)
        def test_in_skipped_module(): assert False
        """,
    )
    project.under_mpiexec(2, *WITHOUT)
    alone = [project.read_cases(f"rank{rank}.xml") for rank in (0, 1)]
    seen = [(name, kind) for cases in alone for name, (kind, _, _) in without_rank(cases).items()]
    expected = {name: kind for worst in ("passed", "failure") for name, kind in seen if kind == worst}
    del expected["test_rank_in_id[2]"]  # it is reported under rank 0's id
    run = project.under_mpiexec(2)
    assert run.status == 1
    assert without_rank(run.kinds) == expected
    assert list(expected.values()).count("failure") == 5


@pytest.mark.parametrize("skipper", [0, 1])
def test_ranks_that_meet_across_tests(project, skipper):
    project.write(
        test_across=f"""
        @pytest.fixture(scope="module")
        def own(): return comm.Dup()
        @pytest.mark.skipif(comm.rank == {skipper}, reason="not here")
        def test_first_use(own, tmp_path): pass
        def test_second_use(own): own.Barrier()
        if comm.rank == 0:
            def test_send(): comm.ssend(1, 1)
        else:
            def test_receive(): comm.recv()
        """
    )
    run = project.under_mpiexec(2, "--mpi-grace=0.1")
    assert run.kinds == dict.fromkeys(
        ["test_first_use", "test_second_use", "test_send + test_receive"], "passed"
    )


def test_launched_tests_with_the_rank_in_their_id(project):
    project.write(
        conftest=RANK_IN_IDS,
        test_ranks="""
        pytestmark = pytest.mark.mpi_ranks(2)
        @pytest.mark.parametrize("rank", [comm.rank])
        def test_mine(rank): assert comm.allgather(rank) == [0, 1]
        @pytest.mark.skipif(comm.rank == 0, reason="not here")
        def test_fails_on_1(): assert False
        if comm.size == 1:
            def test_not_in_the_job(): pass
        """,
    )
    assert without_rank(project.plain().kinds) == {
        "test_mine[0-2ranks]": "passed",
        "test_fails_on_1[2ranks]": "failure",
        "test_not_in_the_job[2ranks]": "error",
    }


def test_project_that_starts_mpi_itself(project):
    project.write(
        prelude="import mpi4py, pytest\nmpi4py.rc(initialize=False, finalize=True)\nfrom mpi4py import MPI\n",
        conftest="""
        @pytest.fixture(scope="session", autouse=True)
        def mpi():
            MPI.Init()
        """,
        test_own="def test_any(): pass\n@pytest.mark.mpi_ranks(2)\ndef test_two(): pass",
    )
    run = project.under_mpiexec(1)
    assert (run.status, run.kinds) == (0, {"test_any": "passed", "test_two": "skipped"})
