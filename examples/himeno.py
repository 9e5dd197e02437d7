"""The Himeno benchmark, size S: Jacobi sweeps for a pressure field with fixed boundaries.

    mpiexec -n 4 python examples/himeno.py

The benchmark's 19-point stencil has zero diagonal coefficients, so only the six faces appear here.
"""

import sys

import numpy as np

import middleware as mw

SHAPE = (64, 64, 128)
OMEGA = np.float32(0.8)
SWEEPS = 3
PUBLISHED = "3.288628e-03"  # what the original C program reports for its third sweep


def sweep(p, interior, residual):
    p.reflect(orthogonal=True)
    a, mid, lo, hi = p.padded, slice(1, -1), slice(None, -2), slice(2, None)
    faces = (
        a[hi, mid, mid]
        + a[mid, hi, mid]
        + a[mid, mid, hi]
        + a[lo, mid, mid]
        + a[mid, lo, mid]
        + a[mid, mid, lo]
    )
    residual.local = np.where(interior, faces * np.float32(1 / 6) - p.local, 0)
    p.local += OMEGA * residual.local


def main():
    grid = mw.Template(SHAPE, onto=mw.Nodes((-1, -1, -1)))
    p, residual = mw.zeros(grid, np.float32, shadow=1), mw.zeros(grid, np.float32)
    i, j, k = grid.indices()
    p.local = np.float32(i * i) / np.float32((SHAPE[0] - 1) ** 2)
    interior = (i % (SHAPE[0] - 1) > 0) & (j % (SHAPE[1] - 1) > 0) & (k % (SHAPE[2] - 1) > 0)

    for _ in range(SWEEPS):
        sweep(p, interior, residual)
        gosa = mw.reduction(np.sum(residual.local**2, dtype=np.float64))

    # The original adds the squares one by one in float32, and its figure includes that rounding.
    whole = residual.gather(root=0)
    if whole is None:
        return 0
    original = f"{np.cumsum(whole**2)[-1]:.6e}"
    print(f"gosa after {SWEEPS} sweeps on nodes {grid.nodes.shape}: {gosa:.9e}")
    print(f"summed as the original does: {original} (published: {PUBLISHED})")
    return int(original != PUBLISHED)


if __name__ == "__main__":
    sys.exit(main())
