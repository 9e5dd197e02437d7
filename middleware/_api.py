"""Where each public name lives. Loading this starts MPI."""
