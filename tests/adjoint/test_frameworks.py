from importlib.util import find_spec
from pathlib import Path

import pytest

from support.quick_compilers import quick_settings


@pytest.mark.frameworks
def test_derivatives_equal_those_of_serial_autograd(mpiexec):
    if not (find_spec("torch") and find_spec("jax")):  # importing them here too would take seconds
        pytest.skip("needs PyTorch and JAX")
    done = mpiexec(2, Path(__file__).with_name("frameworks_job.py"), env=quick_settings("jax"), timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("all agree") == 2


def test_the_frameworks_are_not_loaded_unless_asked_for(mpiexec):
    script = "import sys, middleware as mw; mw.Tape(); print({'torch', 'jax'} & set(sys.modules))"
    assert mpiexec(1, "-c", script).stdout.strip() == "set()"
