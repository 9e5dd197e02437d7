"""The compiled core and the kernels that copy and add sections. No MPI."""
