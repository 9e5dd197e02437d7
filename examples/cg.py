"""Conjugate gradients for -laplace(u) + u = f in a periodic cube, with the whole loop compiled by Numba.

Run as `mpiexec -n 4 python examples/cg.py [--size 48]`. It checks itself against a solution by FFT, and plots
the convergence. Its sums do not depend on the rank count, so neither does any bit of the result.
"""

import argparse
import hashlib

import numba
import numpy as np

import middleware as mw

TOLERANCE = 1e-10


@numba.njit
def apply_operator(padded, result, scale):
    for i, j, k in np.ndindex(result.shape):
        centre = padded[i + 1, j + 1, k + 1]
        around = padded[i, j + 1, k + 1] + padded[i + 2, j + 1, k + 1] + padded[i + 1, j, k + 1]
        around += padded[i + 1, j + 2, k + 1] + padded[i + 1, j + 1, k] + padded[i + 1, j + 1, k + 2]
        result[i, j, k] = centre + scale * (6 * centre - around)


@numba.njit
def combine(result, a, first, b, second):
    for cell in np.ndindex(result.shape):
        result[cell] = a * first[cell] + b * second[cell]


@numba.njit
def solve(u, residual, direction, image, scale, most_iterations):
    """On entry `u` is zero and `residual` is f. Returns the norm of the residual at each iteration."""
    squares = [residual.dot(residual)]
    combine(direction.local, 1.0, residual.local, 0.0, residual.local)
    while squares[-1] > TOLERANCE**2 * squares[0] and len(squares) <= most_iterations:
        direction.reflect()
        apply_operator(direction.padded, image.local, scale)
        step = squares[-1] / direction.dot(image)
        combine(u.local, 1.0, u.local, step, direction.local)
        combine(residual.local, 1.0, residual.local, -step, image.local)
        squares.append(residual.dot(residual))
        combine(direction.local, 1.0, residual.local, squares[-1] / squares[-2], direction.local)
    return np.sqrt(np.array(squares))


def forcing(i, j, k, size):
    """A ball, in arithmetic that rounds alike wherever it is done."""
    return 1.0 * ((3 * i - size) ** 2 + (3 * j - 2 * size) ** 2 + (3 * k - size) ** 2 < size**2 // 2)


def solve_by_fft(size):
    indices = np.ix_(*[np.arange(size)] * 3)
    eigenvalues = 1 + sum((2 * size * np.sin(np.pi * each / size)) ** 2 for each in indices)
    return np.fft.ifftn(np.fft.fftn(forcing(*indices, size)) / eigenvalues).real


def draw(norms, path):
    from matplotlib.figure import Figure  # slow to load, so only on the rank that draws

    figure = Figure(figsize=(6, 4), layout="constrained")
    curve = figure.subplots()
    curve.semilogy(norms / norms[0])
    curve.set(title="Conjugate gradients", xlabel="iteration", ylabel="relative residual")
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=48, help="cells along each side")
    parser.add_argument("--output", default="cg.png")
    args = parser.parse_args()

    cube = mw.Template((args.size,) * 3)
    u, residual, direction, image = (mw.zeros(cube, shadow=1, periodic=True) for _ in range(4))
    residual.local = forcing(*cube.indices(), args.size)
    norms = solve(u, residual, direction, image, float(args.size**2), 20 * args.size)

    found = u.gather()
    if found is not None:
        error, checksum = (
            np.abs(found - solve_by_fft(args.size)).max(),
            hashlib.sha256(found).hexdigest()[:16],
        )
        print(f"{len(norms) - 1} iterations, {error:.1e} from the solution by FFT, checksum {checksum}")
        draw(norms, args.output)
        if not error < 1e-9:
            raise SystemExit("conjugate gradients differ from the solution by FFT")


if __name__ == "__main__":
    main()
