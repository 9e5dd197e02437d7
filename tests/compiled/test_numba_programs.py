"""What only a new process shows: the order of imports, Numba's cache, and a loop that never has to wait."""

import subprocess
import sys

import pytest

CACHED = """
{imports}

@numba.njit(cache=True)
def count():
    return mw.reduction(1)

@numba.njit(cache=True)
def total(u):
    u.reflect()
    return u.sum() + u.padded[0]

ranks = count()
u = mw.zeros(4, shadow=1, periodic=True)
u.local = 1
print(ranks, total(u), len(count.stats.cache_hits) + len(total.stats.cache_hits))
"""

ENDLESS = """
import signal, numba, middleware as mw

@numba.njit("()", nogil=True)
def spin():
    while mw.reduction(1.0):
        pass

signal.signal(signal.SIGALRM, signal.default_int_handler)
signal.setitimer(signal.ITIMER_REAL, 0.05)
try:
    spin()
except KeyboardInterrupt:
    print("interrupted")
"""


@pytest.fixture(autouse=True)
def _needs_numba():
    pytest.importorskip("numba")


@pytest.mark.parametrize(
    "imports", ["import numba, middleware as mw", "import middleware as mw; mw.Nodes; import numba"]
)
def test_a_cached_function_runs_in_the_next_job(imports, mpiexec, tmp_path):
    (program := tmp_path / "cached.py").write_text(CACHED.format(imports=imports))
    assert mpiexec(1, program).stdout == "1 5.0 0\n"
    assert mpiexec(1, program).stdout == "1 5.0 2\n"


def test_ctrl_c_ends_a_loop_that_never_waits(mpiexec):
    assert mpiexec(1, "-c", ENDLESS).stdout == "interrupted\n"


@pytest.mark.parametrize(
    "program",
    [
        "import numba; numba.njit(lambda: 1)(); assert {'numba_middleware'} == {*sys.modules} & NAMES",
        "import middleware; middleware.get_include(); assert {'middleware'} == {*sys.modules} & NAMES",
        "import middleware; middleware.zeros; assert 'numba' not in sys.modules",
    ],
)
def test_neither_loads_the_other(program):
    names = "import sys; NAMES = {'numba_middleware', 'middleware', 'mpi4py.MPI'}; "
    subprocess.run([sys.executable, "-c", names + program], check=True, timeout=60)
