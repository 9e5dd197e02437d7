"""Multigrid V-cycles for -laplace(u) = f on the unit square, with u = 0 on its edge.

Every level has its own distribution; strided gmoves carry values between levels.
Run as `mpiexec -n 4 python examples/multigrid.py [--levels 8]`. It checks itself against a direct solver.
"""

import argparse

import numpy as np

import middleware as mw

DAMPING = 0.8
SWEEPS = 3


class Level:
    """A grid of 2**depth + 1 points a side, and all the coarser ones."""

    def __init__(self, depth: int, nodes: mw.Nodes) -> None:
        self.h = 0.5**depth
        template = mw.Template((2**depth + 1,) * 2, onto=nodes)
        self.u, self.f, self.work = (mw.zeros(template, shadow=1) for _ in range(3))
        self.interior = self.u.loop(slice(1, -1), slice(1, -1)).boxes
        self.coarser = Level(depth - 1, nodes) if depth > 1 else None

    def cycle(self) -> None:
        self.smooth()
        if self.coarser:
            self.restrict(self.coarser)
            self.coarser.cycle()
            self.correct(self.coarser)
        self.smooth()

    def smooth(self) -> None:
        for _ in range(SWEEPS):
            self.find_residual()
            self.u.local[...] += DAMPING * self.h**2 / 4 * self.work.local

    def find_residual(self) -> None:
        self.u.reflect()
        u = self.u.padded
        for box in self.interior:
            around = u[box.at(-1, 0)] + u[box.at(1, 0)] + u[box.at(0, -1)] + u[box.at(0, 1)]
            self.work.padded[box.at()] = self.f.padded[box.at()] + (around - 4 * u[box.at()]) / self.h**2

    def restrict(self, coarse: "Level") -> None:
        self.find_residual()
        self.blur()
        mw.gmove(coarse.f, self.work[::2, ::2])
        coarse.u.local[...] = 0

    def correct(self, coarse: "Level") -> None:
        self.work.local[...] = 0
        mw.gmove(self.work[::2, ::2], coarse.u)
        self.blur()
        self.u.local[...] += 4 * self.work.local

    def blur(self) -> None:
        """Weights 1/4, 1/2, 1/4 along both axes: full weighting going down, bilinear going up."""
        self.work.reflect()
        work, weights = self.work.padded, {-1: 0.25, 0: 0.5, 1: 0.25}
        for box in self.interior:
            work[box.at()] = sum(
                weights[i] * weights[j] * work[box.at(i, j)] for i in weights for j in weights
            )


def forcing(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return 100 * np.exp(-((x - 0.3) ** 2 + (y - 0.6) ** 2) / 0.02) - 10 * x * y


def solve_directly(cells: int) -> np.ndarray:
    """The same discrete problem on one rank, in the sine basis that makes it diagonal."""
    k = np.arange(1, cells)
    sines = np.sqrt(2 / cells) * np.sin(np.pi * np.outer(k, k) / cells)
    eigenvalues = (2 * cells * np.sin(np.pi * k / (2 * cells))) ** 2
    spectrum = sines @ forcing(k[:, None] / cells, k / cells) @ sines
    return np.pad(sines @ (spectrum / np.add.outer(eigenvalues, eigenvalues)) @ sines, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--levels", type=int, default=8, help="the finest grid has 2**levels cells a side")
    levels = parser.parse_args().levels

    nodes = mw.Nodes((-1, -1))
    finest = Level(levels, nodes)
    i, j = finest.f.indices()
    finest.f.local[...] = forcing(i * finest.h, j * finest.h)
    for cycle in range(1, 13):
        finest.cycle()
        finest.find_residual()
        residual = nodes.comm.allreduce(np.sum(finest.work.local**2)) ** 0.5 * finest.h
        if nodes.rank == 0:
            print(f"cycle {cycle:2}: residual {residual:.2e}")

    found = finest.u.gather()
    if nodes.rank == 0:
        error = np.abs(found - solve_directly(2**levels)).max()
        print(f"{found.shape} on {nodes.shape} nodes: {error:.1e} from the direct solution")
        if not error < 1e-8:
            raise SystemExit("multigrid differs from the direct solution")


if __name__ == "__main__":
    main()
