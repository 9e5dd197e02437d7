"""The 2-D heat equation on a periodic plate, computing inner cells while the halos travel.

    mpiexec -n 2 python examples/heat.py

Checks itself against a serial solution and draws heat.png.
"""

import argparse
import sys

import numpy as np
from tqdm import trange

import middleware as mw

DIFFUSION = 0.2  # in cells squared per step; the scheme is stable up to 0.25


def initial(i, j, size):
    """A hot ring, and a hot square so near the edge that its heat wraps around."""
    x, y = i / size, j / size
    ring = abs(np.hypot(x - 0.55, y - 0.55) - 0.25) < 0.04
    return 1.0 * (ring | ((abs(x - 0.12) < 0.1) & (abs(y - 0.12) < 0.1)))


def diffused(a, box=(slice(None), slice(None))):
    """The next temperatures in `box` of the cells inside the padded array `a`."""
    north, south, west, east = a[:-2, 1:-1][box], a[2:, 1:-1][box], a[1:-1, :-2][box], a[1:-1, 2:][box]
    centre = a[1:-1, 1:-1][box]
    return centre + DIFFUSION * (north + south + west + east - 4 * centre)


def solve(plate, steps):
    u, new = mw.zeros(plate, shadow=1), mw.zeros(plate, shadow=1)
    u.local = initial(*u.indices(), plate.shape[0])
    inner, boundary = u.inner(), u.boundary()
    for _ in trange(steps, desc=f"{plate.nodes.size} ranks", disable=plate.nodes.rank != 0):
        u.reflect(periodic=True, orthogonal=True, async_id=0)
        new.local[inner] = diffused(u.padded, inner)
        mw.wait_async(0)
        for box in boundary:
            new.local[box] = diffused(u.padded, box)
        u, new = new, u
    return u


def solve_serially(start, steps):
    temperature = start
    for _ in trange(steps, desc="serial check"):
        temperature = diffused(np.pad(temperature, 1, "wrap"))
    return temperature


def draw(start, end, steps, path):
    from matplotlib.figure import Figure  # slow to load, so only on the rank that draws

    figure = Figure(figsize=(9, 4), layout="constrained")
    panels = figure.subplots(1, 2)
    for panel, field, title in zip(panels, (start, end), ("Start", f"After {steps} steps"), strict=True):
        image = panel.imshow(field, cmap="inferno", vmin=0, vmax=1)
        panel.set_title(title)
    figure.colorbar(image, ax=panels, label="temperature")
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--size", type=int, default=384, help="cells along each side")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--output", default="heat.png")
    args = parser.parse_args()

    plate = mw.Template((args.size, args.size), onto=mw.Nodes((-1, -1)))
    end = solve(plate, args.steps).gather(root=0)
    if end is None:
        return 0
    start = initial(*np.indices(plate.shape), args.size)
    error = abs(end - solve_serially(start, args.steps)).max()
    draw(start, end, args.steps, args.output)
    verdict = "matches" if error < 1e-12 else "DIFFERS from"
    print(f"The result {verdict} the serial solution (largest difference {error:.1e}). Wrote {args.output}.")
    return int(verdict != "matches")


if __name__ == "__main__":
    sys.exit(main())
