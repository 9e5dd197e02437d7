"""Prints on one line which MPI, Python and libraries this environment loads."""

import platform
import sysconfig
from contextlib import suppress

import mpi4py
import numpy as np

mpi4py.rc.initialize = False
from mpi4py import MPI  # noqa: E402

vendor, release = MPI.get_vendor()
threading = " free-threaded" if sysconfig.get_config_var("Py_GIL_DISABLED") else ""
found = [
    f"{vendor} {'.'.join(map(str, release))}",
    f"Python {platform.python_version()}{threading}",
    f"NumPy {np.__version__}",
    f"mpi4py {mpi4py.__version__}",
]
with suppress(ImportError):
    import petsc4py

    found.append(f"PETSc {petsc4py.__version__}")
print(", ".join(found))
