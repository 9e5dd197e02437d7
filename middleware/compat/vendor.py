"""Which MPI library this is, for the few places where they must be treated differently."""

import ctypes

from mpi4py import MPI

from ..kernels import _core

IS_OPEN_MPI = MPI.get_vendor()[0] == "Open MPI"


def _address_of(function: str) -> int:
    """Looks where the linker did for mpi4py: at preloaded tools first, then at its own MPI."""
    found = getattr(ctypes.CDLL(None), function, None) or getattr(ctypes.CDLL(MPI.__file__), function)
    return ctypes.cast(found, ctypes.c_void_p).value or 0


_core.use_mpi(_address_of("MPI_Start"), _address_of("MPI_Test"), MPI.Exception)
