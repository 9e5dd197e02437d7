"""Poisson's equation on a disc, by linear finite elements on a triangle mesh that METIS partitions.

Run as `mpiexec -n 4 python examples/poisson.py [--rings 16 32 64]`. Each rank assembles a SciPy matrix of its
own triangles, whose corners on other ranks are its ghosts. It checks that the error falls at second order.
"""

import argparse

import numpy as np
import pymetis
from scipy import sparse
from scipy.spatial import Delaunay
from tqdm import tqdm

import middleware as mw

TOLERANCE = 1e-10


def exact(x, y):
    """It is zero on the rim."""
    return (1 - x**2 - y**2) * np.sin(3 * x + 2 * y)


def forcing(x, y):
    """Minus the Laplacian of `exact`."""
    return 13 * exact(x, y) + 4 * np.sin(3 * x + 2 * y) + 4 * (3 * x + 2 * y) * np.cos(3 * x + 2 * y)


def partitioned_mesh(rings, parts):
    """Points, triangles and the size of each part. The points are numbered part after part."""
    ring = np.repeat(np.arange(rings + 1), np.maximum(6 * np.arange(rings + 1), 1))
    turn = (np.arange(len(ring)) + np.sqrt(2) * ring**2) / np.maximum(6 * ring, 1)
    points = ring[:, None] / rings * np.stack([np.cos(2 * np.pi * turn), np.sin(2 * np.pi * turn)], axis=1)
    mesh = Delaunay(points)
    part = np.array(pymetis.part_graph(parts, pymetis.CSRAdjacency(*mesh.vertex_neighbor_vertices))[1])
    order = np.argsort(part, stable=True)
    return points[order], np.argsort(order)[mesh.simplices], np.bincount(part, minlength=parts)


def assemble(points, triangles):
    """The stiffness matrix of these triangles, and each point's share of their area."""
    corners = points[triangles]
    edges = np.roll(corners, 1, axis=1) - np.roll(corners, -1, axis=1)  # each is opposite its corner
    areas = np.abs(np.linalg.det(edges[:, :2])) / 2
    entries = edges @ edges.transpose(0, 2, 1) / (4 * areas[:, None, None])
    places = np.repeat(triangles, 3, axis=1).ravel(), np.tile(triangles, 3).ravel()
    matrix = sparse.csr_array((entries.ravel(), places), shape=(len(points),) * 2)
    return matrix, np.bincount(triangles.ravel(), np.repeat(areas / 3, 3), len(points))


def conjugate_gradients(matrix, is_inside, u, residual, progress):
    direction, image = (mw.zeros(u.template, shadow=u.shadow) for _ in range(2))
    direction.local = residual.local
    square = first = residual.dot(residual)
    while square > TOLERANCE**2 * first:
        direction.reflect()
        image.padded = matrix @ direction.padded  # some of each row's sum lands in a ghost ...
        image.reduce_shadow()  # ... and is added to its owner here
        image.local *= is_inside
        step = square / direction.dot(image)
        u.local += step * direction.local
        residual.local -= step * image.local
        square, earlier = residual.dot(residual), square
        direction.local = residual.local + square / earlier * direction.local
        progress.update()


def solve(points, triangles, sizes, progress):
    """The solution, and the L2 norm of its error."""
    rows = mw.Template(len(points), [mw.GBlock(sizes)])
    mine = triangles[rows.owner((triangles[:, 0],)) == rows.nodes.rank]
    ghosts = mw.Ghosts(rows, np.setdiff1d(mine, rows.indices()[0]))
    u, residual, areas = (mw.zeros(rows, shadow=ghosts) for _ in range(3))

    matrix, areas.padded = assemble(points[u.indices(padded=True)], ghosts.local_index(mine))
    areas.reduce_shadow()
    x, y = points[u.indices()].T
    is_inside = x**2 + y**2 < 1 - 1e-9
    residual.local = is_inside * areas.local * forcing(x, y)
    conjugate_gradients(matrix, is_inside, u, residual, progress)
    return u, np.sqrt(mw.reduction(areas.local @ (u.local - exact(x, y)) ** 2))


def draw(coarse, fine, solution, rings, errors, path):
    from matplotlib.figure import Figure  # slow to load, so only on the rank that draws

    figure = Figure(figsize=(11, 3.6), layout="constrained")
    parts, field, curve = figure.subplots(1, 3)
    points, triangles, sizes = coarse
    owners = np.repeat(np.arange(len(sizes)), sizes)[triangles[:, 0]]
    parts.tripcolor(*points.T, triangles, facecolors=owners, cmap="Set2", vmin=0, vmax=8, edgecolors="white")
    field.tripcolor(*fine[0].T, fine[1], solution, shading="gouraud", cmap="RdBu_r")
    for axes, title in (parts, "Each rank's triangles"), (field, "Solution"):
        axes.set(title=title, aspect="equal")
        axes.set_axis_off()
    curve.loglog(rings, errors, "o-", label="L2 error")
    curve.loglog(rings, errors[0] / 2 * (rings[0] / rings) ** 2, "k:", label="second order")
    curve.set(title="Convergence", xlabel="rings of triangles")
    curve.set_xticks([], minor=True)
    curve.set_xticks(rings, map(str, rings))
    curve.legend()
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rings", type=int, nargs="+", default=[16, 32, 64, 128], help="of each mesh")
    parser.add_argument("--output", default="poisson.png")
    args = parser.parse_args()
    nodes, rings = mw.Nodes(), np.unique(args.rings)
    if len(rings) < 2 or rings[0] < 4:
        parser.error("--rings needs two or more different numbers, each at least 4")

    meshes, errors = [], []
    with tqdm(desc="Conjugate gradients", disable=nodes.rank > 0) as progress:
        for count in rings:
            progress.set_postfix(rings=count)
            meshes.append(mw.bcast(partitioned_mesh(count, nodes.size) if nodes.rank == 0 else None))
            u, error = solve(*meshes[-1], progress)
            errors.append(error)

    solution, order = u.gather(), -np.polyfit(np.log(rings), np.log(errors), 1)[0]
    if solution is not None:
        print(f"L2 errors {', '.join(f'{each:.3e}' for each in errors)}: order {order:.2f}")
        draw(meshes[0], meshes[-1], solution, rings, errors, args.output)
        if not 1.9 < order < 2.1:
            raise SystemExit("the error does not fall at second order")


if __name__ == "__main__":
    main()
