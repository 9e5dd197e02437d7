"""Particles in a periodic box deposit their mass on a grid, and drift down the gradient of that density.

    mpiexec -n 4 python examples/particles.py --steps 10
    mpiexec -n 3 python examples/particles.py --steps 20 --restart

The first run leaves a checkpoint, which the second continues on another number of ranks.
Each checks itself against a serial run from the very start.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

import middleware as mw

SIZE, COUNT, MOBILITY = 48, 4000, 0.05
CORNERS = [(0, 0), (0, 1), (1, 0), (1, 1)]
STATE = np.dtype([("position", float, (2,)), ("step", np.int64)])


def initial(numbers):
    """A spiral cloud in the corner of the box, so that it wraps around both axes."""
    radius, angle = 12 * np.sqrt(numbers / COUNT), 2.4 * numbers
    return (3.3 + np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=-1)) % SIZE


def cell_and_fraction(positions):
    whole = np.floor(positions)
    return whole.astype(int).T % SIZE, (positions - whole).T


def deposit(density, cell, fraction):
    """Share each particle's mass among the four grid points around it."""
    (i, j), (x, y) = cell, fraction
    for di, dj in CORNERS:
        np.add.at(density, (i + di, j + dj), (x if di else 1 - x) * (y if dj else 1 - y))


def drift(density, cell, fraction):
    """Each particle's move: down the gradient of the density that is interpolated in its cell."""
    (i, j), (x, y) = cell, fraction
    a, b, c, d = (density[i + di, j + dj] for di, dj in CORNERS)
    return -MOBILITY * np.stack([(c - a) * (1 - y) + (d - b) * y, (b - a) * (1 - x) + (d - c) * x], axis=-1)


def advance(positions, density):
    """One step. Every rank knows all positions, and works on the particles in its own block of the grid."""
    cell, fraction = cell_and_fraction(positions)
    i, j = (indices.ravel() for indices in density.indices())
    mine = np.isin(cell[0], i) & np.isin(cell[1], j)
    cell, fraction = (
        np.array([i.searchsorted(cell[0, mine]), j.searchsorted(cell[1, mine])]),
        fraction[:, mine],
    )

    density.padded = 0
    deposit(density.padded, cell, fraction)  # some mass lands in the shadows ...
    density.reduce_shadow(periodic=True)  # ... and is added to its owners here
    density.reflect(periodic=True)

    moves = np.zeros_like(positions)
    moves[mine] = drift(density.padded, cell, fraction)
    return (positions + mw.reduction(moves)) % SIZE


def run_serially(steps):
    positions, density = initial(np.arange(COUNT)), np.zeros((SIZE, SIZE))
    for _ in range(steps):
        wide, place = np.zeros((SIZE + 1, SIZE + 1)), cell_and_fraction(positions)
        deposit(wide, *place)
        wide[0] += wide[-1]
        wide[:, 0] += wide[:, -1]
        density = wide[:-1, :-1]
        positions = (positions + drift(np.pad(density, (0, 1), "wrap"), *place)) % SIZE
    return density


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=10, help="the step to stop at")
    parser.add_argument("--restart", action="store_true", help="continue from the checkpoint")
    parser.add_argument("--checkpoint", type=Path, default="particles.npy")
    args = parser.parse_args()

    # All of the state is in one file, so that a job killed while saving leaves a consistent checkpoint.
    state = mw.zeros(COUNT, STATE)
    (numbers,) = state.indices()
    if args.restart:
        state.load(args.checkpoint)
    else:
        state.local["position"] = initial(numbers)
    everyone = state.gather(root=None)
    positions, first = everyone["position"], everyone["step"][0]
    if args.steps <= first:
        parser.error(f"--steps must be above {first}, the step to start from")

    nodes = mw.Nodes((-1, -1))
    density = mw.zeros(mw.Template((SIZE, SIZE), onto=nodes), shadow=[(0, 1), (0, 1)])
    for _ in range(first, args.steps):
        positions = advance(positions, density)
    state.local["position"], state.local["step"] = positions[numbers], args.steps
    state.save(args.checkpoint)

    mass = mw.reduction(density.local.sum())
    error = mw.reduction(
        abs(density.local - run_serially(args.steps)[density.indices()]).max(initial=0), "max"
    )
    verdict = "matches" if error < 1e-9 else "DIFFERS from"
    if nodes.rank == 0:
        print(f"Steps {first} to {args.steps} on nodes {nodes.shape}: total mass {mass:.3f} of {COUNT}.")
        print(f"The density {verdict} the serial solution (largest difference {error:.1e}).")
    return int(verdict != "matches")


if __name__ == "__main__":
    sys.exit(main())
