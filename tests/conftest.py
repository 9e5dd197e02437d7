import gc

import pytest

from middleware.testing.launcher import run_python

pytest.register_assert_rewrite("support")


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(config, items):
    for item in items:  # a test with only pytest-mpi's marker must not go unrun
        if item.get_closest_marker("mpi") and not item.get_closest_marker("mpi_ranks"):
            item.add_marker(pytest.mark.mpi_ranks(1, 2, 3, 4))
        if {"mpiexec", "pytester"} & set(item.fixturenames) and item.path.parent.name != "examples":
            item.add_marker(pytest.mark.job)
    # Serial tests stay out of MPI jobs: they would run once per rank, and some start jobs of their own.
    if config.getoption("with_mpi"):
        config.hook.pytest_deselected(items=[item for item in items if not item.get_closest_marker("mpi")])
        items[:] = [item for item in items if item.get_closest_marker("mpi")]


@pytest.fixture(scope="session")
def mpiexec():
    """`mpiexec(2, script, *args)` runs `python script *args` as a job of its own."""

    def run(ranks, *arguments, env=None, timeout=60, cwd=None):
        env = {"PYTHONUNBUFFERED": "", **(env or {})}  # unbuffered, the words of two ranks' lines mix
        return run_python(ranks, [str(argument) for argument in arguments], env, timeout, cwd)

    return run


@pytest.fixture
def comm():
    """A wrapped communicator of all ranks, which no message of another test can reach."""
    from mpi4py import MPI

    import middleware as mw

    made = mw.Comm(MPI.COMM_WORLD.Dup())
    yield made
    made.free()


def pytest_collection_finish():
    gc.freeze()  # or each gc.collect(), and each list of what is pending, walks the whole suite
