"""Which MPI library this is, for the few places where they must be treated differently."""

import ctypes

from mpi4py import MPI

from ..binding._core import engine

IS_OPEN_MPI = MPI.get_vendor()[0] == "Open MPI"
IS_INTEL_MPI = MPI.get_vendor()[0] == "Intel MPI"


def means_no_communicator_left(error: MPI.Exception) -> bool:
    """For the error of a call that makes one. MPICH's class is only `ERR_OTHER`, so we read the text.

    A failed `Idup` loses the reason, and names just the schedule that ran it.
    """
    signs = "Too many communicators", "Cannot allocate context ID", "MPIDU_Sched_progress"
    return any(sign in str(error) for sign in signs)


def is_cuda_aware() -> bool | None:
    """None if the library does not say."""
    library, answer, cuda = ctypes.CDLL(MPI.__file__), ctypes.c_int(), 0
    if hasattr(library, "MPIX_GPU_query_support"):  # in MPICH 3.4, the other call aborts
        return None if library.MPIX_GPU_query_support(cuda, ctypes.byref(answer)) else bool(answer.value)
    return bool(library.MPIX_Query_cuda_support()) if hasattr(library, "MPIX_Query_cuda_support") else None


def address_of_function(function: str) -> int:
    """Looks where the linker did for mpi4py: at preloaded tools first, then at its own MPI."""
    found = getattr(ctypes.CDLL(None), function, None) or getattr(ctypes.CDLL(MPI.__file__), function)
    return ctypes.cast(found, ctypes.c_void_p).value or 0


engine.mpi_start = address_of_function("MPI_Start")
engine.mpi_test = address_of_function("MPI_Test")
engine.mpi_get_count = address_of_function("MPI_Get_count")
engine.mpi_isend = address_of_function("MPI_Isend")
engine.mpi_irecv = address_of_function("MPI_Irecv")
engine.mpi_byte = MPI.BYTE.handle
engine.mpi_type_get_name = address_of_function("MPI_Type_get_name")
engine.mpi_reduce_local = address_of_function("MPI_Reduce_local")
engine.mpi_exception = MPI.Exception
