"""Who holds which index, and what must move where. No MPI."""
