"""Runs the samples of docs/existing-codes.md, and has their problem as a dense matrix."""

from types import SimpleNamespace

import numpy as np

from support.manual import blocks

PAGE = "existing-codes.md"
# The manual's own; blocks of one or two cells; ranks that own nothing.
SHAPES = [(24, 17), (3, 4), (1, 2)]


def run_sample(heading, shape=SHAPES[0]):
    (set_up,), (sample,) = (
        blocks(PAGE, "PETSc, SciPy and Fortran", "python"),
        blocks(PAGE, heading, "py|python"),
    )
    names = {}
    exec(set_up.replace(str(SHAPES[0]), str(shape)) + sample, names)
    return SimpleNamespace(**names)


def matrix(shape):
    rows, columns = (2 * np.eye(size) - np.eye(size, k=1) - np.eye(size, k=-1) for size in shape)
    return np.kron(rows, np.eye(shape[1])) + np.kron(np.eye(shape[0]), columns)


def solved(f):
    return np.linalg.solve(matrix(f.shape), f.gather(None).ravel()).reshape(f.shape)
