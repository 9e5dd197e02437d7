"""A strict stand-in for the parts of CuPy that the library uses. It runs on the CPU."""
