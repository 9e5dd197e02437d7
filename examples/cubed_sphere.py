"""A cosine bell carried once round a cubed sphere, whose six faces are one array joined by seams.

    mpiexec -n 4 python examples/cubed_sphere.py

The finite volumes on both sides of a seam see the same flux, so the mass is conserved to rounding. It checks
that, and draws cubed_sphere.png.
"""

import argparse
import sys
from itertools import product

import numpy as np
from tqdm import trange

import middleware as mw

DEPTH, PICTURES, BELL_RADIUS = 2, 6, 1 / 3
X, Y, Z = np.eye(3)
# For each face: its outward normal, and the directions of the array's axes 1 and 2.
FRAMES = np.array([(X, Y, Z), (Y, -X, Z), (-X, -Y, Z), (-Y, X, Z), (Z, Y, -X), (-Z, Y, X)])
SPIN = (Z - X) / np.sqrt(2)  # tilted, so that the bell passes near the corners of the cube


def seams_of(cube):
    """Both ends of each seam are turned so that they run away from the edge, and then along it."""
    for face, axis, way in product(range(6), (1, 2), (-1, 1)):
        normal, along = FRAMES[face, 0], FRAMES[face, 3 - axis]
        other = np.argmax(FRAMES[:, 0] @ (way * FRAMES[face, axis]))
        its_axis = 1 + np.argmax(abs(FRAMES[other, 1:] @ normal))
        ghosts = cube.beyond(axis, "hi" if way > 0 else "lo")[face].transpose(axis - 1, 2 - axis)[::way]
        cells = cube[other].transpose(its_axis - 1, 2 - its_axis)
        inwards, onwards = -int(FRAMES[other, its_axis] @ normal), int(FRAMES[other, 3 - its_axis] @ along)
        yield mw.Seam(ghosts, cells[::inwards, ::onwards][:DEPTH])


def tangent(index, size):
    return np.tan((index / size - 0.5) * np.pi / 2)


def point(face, i, j, size):
    """On the unit sphere, with the three components last. Cell (i, j) reaches to (i + 1, j + 1)."""
    on_cube = sum(
        FRAMES[face, k] * each[..., None]
        for k, each in enumerate((face * 0 + 1, tangent(i, size), tangent(j, size)))
    )
    return on_cube / np.linalg.norm(on_cube, axis=-1, keepdims=True)


def bell(points):
    distance = np.arccos(np.clip(points @ Y, -1, 1)) / BELL_RADIUS
    return np.where(distance < 1, (1 + np.cos(np.pi * distance)) / 2, 0)


def carried(a, flow):
    """The flux along axis 1 of `a`, which has ghosts along that axis. Third order, biased upwind."""
    far, behind, ahead, beyond = (a[:, k : k + flow.shape[1]] for k in range(4))
    centred, jump = 7 * (behind + ahead) - (far + beyond), 3 * (behind - ahead) + (beyond - far)
    return (flow * centred + abs(flow) * jump) / 12


def solve(size):
    template = mw.Template((6, size, size), ["*", "balanced", "balanced"])
    height, mass = mw.zeros(template, shadow=(0, DEPTH, DEPTH)), mw.zeros(template)
    seams, own = list(seams_of(height)), slice(DEPTH, -DEPTH)

    face, i, j = height.indices(padded=True)
    i, j = i[:, DEPTH : 1 - DEPTH], j[..., DEPTH : 1 - DEPTH]  # the corners of this rank's cells
    stream, x, y = point(face, i, j, size) @ SPIN, tangent(i, size), tangent(j, size)
    area = np.diff(np.diff(np.arctan(x * y / np.sqrt(1 + x * x + y * y)), axis=1), axis=2)
    flow_1, flow_2 = np.diff(stream, axis=2), -np.diff(stream, axis=1).swapaxes(1, 2)

    def tendency():
        height.reflect(orthogonal=True, seams=seams)
        first, second = (
            carried(height.padded[..., own], flow_1),
            carried(height.padded[:, own].swapaxes(1, 2), flow_2),
        )
        return -(np.diff(first, axis=1) + np.diff(second, axis=1).swapaxes(1, 2)) / area

    def total():
        mass.local = height.local * area
        return mass.sum()

    height.local = bell(point(face, i[:, :-1] + 0.5, j[..., :-1] + 0.5, size))
    steps, before, pictures = 2 * PICTURES * size, total(), []
    for step in trange(steps, desc=f"{template.nodes.size} ranks", disable=template.nodes.rank != 0):
        if step % (steps // PICTURES) == 0:
            pictures.append(height.gather())
        start = height.local.copy()
        for fraction in 1 / 3, 1 / 2, 1:
            height.local = start + fraction * 2 * np.pi / steps * tendency()
    return [*pictures, height.gather()], total() / before - 1


def draw(pictures, path):
    from matplotlib.figure import Figure  # slow to load, so only on the rank that draws

    size = pictures[0].shape[1]
    face, i, j = np.indices(pictures[0].shape)
    x, y, z = np.moveaxis(point(face, i + 0.5, j + 0.5, size), -1, 0)
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    globe = figure.add_subplot(projection="hammer")
    places, heights = (np.arctan2(y, x), np.arcsin(z)), np.max(pictures[1:], axis=0)
    dots = globe.scatter(*places, c=heights, s=(260 / size) ** 2, cmap="Blues", vmin=0, vmax=1, linewidths=0)
    at_seam = (np.minimum(i, j) == 0) | (np.maximum(i, j) == size - 1)
    globe.scatter(*(each[at_seam] for each in places), color="grey", s=0.5)
    globe.set(title="The bell at each sixth of its way round", xticks=[], yticks=[])
    figure.colorbar(dots, shrink=0.7)
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--size", type=int, default=64, help="cells along each edge of a face")
    parser.add_argument("--output", default="cubed_sphere.png")
    args = parser.parse_args()

    pictures, drift = solve(args.size)
    if pictures[0] is not None:
        error = np.linalg.norm(pictures[-1] - pictures[0]) / np.linalg.norm(pictures[0])
        draw(pictures, args.output)
        print(
            f"The mass changed by {drift:.1e} of itself, and the shape by {error:.3f}. Wrote {args.output}."
        )
    return int(not abs(drift) < 1e-13)


if __name__ == "__main__":
    sys.exit(main())
