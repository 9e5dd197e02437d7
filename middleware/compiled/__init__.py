"""Calls from compiled code: Numba, and kernels in C, C++ or Fortran."""
