"""Kernels in C, C++ and Fortran that start and wait for a request."""

import ctypes
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from support.interrupts import interrupting

pytestmark = pytest.mark.mpi_ranks(2)
HERE, INCLUDE = Path(__file__).parent, Path(mw.get_include())
COMMANDS = {
    "C": ["gcc", "-std=c99", "-pedantic", HERE / "kernel.c"],
    "C++": ["g++", "-x", "c++", HERE / "kernel.c"],
    "Fortran": ["gfortran", "-std=f2008", INCLUDE / "middleware.f90", HERE / "kernel.f90"],
}


def built(language, folder, library=ctypes.CDLL):
    if not shutil.which(compiler := COMMANDS[language][0]):
        pytest.skip(f"needs {compiler}")
    options = "-O3", "-Wall", "-Werror", "-shared", "-fPIC", f"-I{INCLUDE}", "-o", folder / "kernel.so"
    subprocess.run([*COMMANDS[language], *options], check=True, cwd=folder, timeout=60)
    shift = library(folder / "kernel.so").shift
    shift.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int, ctypes.c_int
    return lambda handle, u, steps: shift(handle, u.padded.ctypes.data, u.local.size, steps)


@pytest.mark.parametrize(
    ("language", "library"), [*((each, ctypes.CDLL) for each in COMMANDS), ("C", ctypes.PyDLL)]
)
def test_a_kernel_runs_a_whole_time_loop(language, library, tmp_path):
    shift, u = built(language, tmp_path, library), mw.zeros(10, shadow=1, periodic=True)
    u.local = u.indices()[0]
    with mw.reflect_init(u) as halo:
        with mw.c_handle(halo) as handle:
            assert shift(handle, u, 7) == 7
        with mw.c_handle(halo):
            assert shift(handle, u, 7) == 0
    np.testing.assert_array_equal(u.gather(None), np.roll(np.arange(10), 7))


def test_an_error_stops_the_kernel_and_is_raised_in_python(tmp_path):
    shift, u, steps = built("C", tmp_path), mw.zeros(10, shadow=1, periodic=True), []
    halo = mw.reflect_init(u)
    if MPI.COMM_WORLD.rank == 0:
        with pytest.raises(KeyboardInterrupt), interrupting(KeyboardInterrupt), mw.c_handle(halo) as handle:
            steps += shift(handle, u, 3), shift(handle, u, 3)
        assert steps == [0, 0]
    MPI.COMM_WORLD.Barrier()
    if MPI.COMM_WORLD.rank == 1:
        halo.Start()
    halo.Wait()
    halo.Free()
    with pytest.raises(MPI.Exception, match="null or freed"), mw.c_handle(halo) as handle:
        shift(handle, u, 3)
    with pytest.raises(TypeError, match="request is of type Array"), mw.c_handle(u):
        pass
