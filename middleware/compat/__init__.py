"""Private hooks of mpi4py, and workarounds for the faults of single MPI libraries."""
