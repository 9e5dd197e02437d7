"""The Python types over the C core, and the one wait loop. No MPI."""
