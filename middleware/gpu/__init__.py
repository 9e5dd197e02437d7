"""Arrays on a GPU: the CUDA kernel, and the order of streams. No MPI."""
