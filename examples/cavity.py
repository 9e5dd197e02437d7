"""The lid-driven cavity at Re 100, on a staggered grid whose fields know their walls.

    mpiexec -n 4 python examples/cavity.py --time 10
    mpiexec -n 3 python examples/cavity.py --restart

It steps to the steady flow by projection, compares that with Ghia, Ghia and Shin (J. Comput. Phys. 48, 1982),
and draws cavity.png. Its sums do not depend on the rank count, so neither does any bit of the result,
also after a restart. On the way it saves its state, and writes cavity.pvd for ParaView.
"""

import argparse
import hashlib
import sys

import numpy as np
from tqdm import trange

import middleware as mw

VISCOSITY = 0.01
PUBLISHED = {0.5: -0.2058, 0.4531: -0.2109}  # u at two heights on the vertical centre line
ALLOWED = 0.005
STEPS_PER_OUTPUT = 100


def near(padded, shape):
    """A function that gives, for each cell of this rank, the value some way off."""
    return lambda di, dj: padded[1 + di :, 1 + dj :][: shape[0], : shape[1]]


def acceleration(along, across, shape, h):
    """Of the velocity `along` the first axis, on the near face of each cell."""
    u, v = near(along, shape), near(across, shape)
    ahead, behind = u(0, 0) + u(1, 0), u(0, 0) + u(-1, 0)
    above, below = (u(0, 0) + u(0, 1)) * (v(0, 1) + v(-1, 1)), (u(0, 0) + u(0, -1)) * (v(0, 0) + v(-1, 0))
    carried = (ahead * ahead - behind * behind + above - below) / (4 * h)
    return VISCOSITY * laplacian(along, shape) / h**2 - carried


def laplacian(padded, shape):
    a = near(padded, shape)
    return a(1, 0) + a(-1, 0) + a(0, 1) + a(0, -1) - 4 * a(0, 0)


def improve_pressure(p, divergence, residual, direction, image):
    """Conjugate gradients from the last step's pressure. What they leave, the next step removes."""
    residual.local = divergence - laplacian(p.padded, p.local_shape)
    direction.local = residual.local
    square = residual.dot(residual)
    enough = max(1e-3 * square, 1e-22)
    while square > enough:
        direction.reflect()
        image.local = laplacian(direction.padded, p.local_shape)
        step = square / direction.dot(image)
        p.local += step * direction.local
        residual.local -= step * image.local
        earlier, square = square, residual.dot(residual)
        direction.local = residual.local + square / earlier * direction.local
    p.reflect()


def solve(size, duration, state, series, restart):
    cells = mw.Template((size, size), onto=mw.Nodes((-1, -1)))
    still, lid = mw.Dirichlet(), mw.Dirichlet(1)
    u = mw.zeros(cells.stagger(0), shadow=1, wall=[still, (still, lid)])
    v = mw.zeros(cells.stagger(1), shadow=1, wall=still)
    p, *scratch = (mw.zeros(cells, shadow=1, wall=mw.Neumann()) for _ in range(4))

    shape, (i, j), h = cells.local_shape, cells.indices(), 1 / size
    dt = min(0.22 * h**2 / VISCOSITY, 1.5 * VISCOSITY)
    u_at, v_at, p_at = (near(each.padded, shape) for each in (u, v, p))
    fields = {"u": u, "v": v, "p": p}
    first = mw.load(state, fields)["step"] if restart else 0
    last = max(first, round(duration / dt))
    p.reflect()

    def write(step):
        """In the background, once the last writes are done."""
        mw.wait_async(1)
        series.append(step * dt, u=u, v=v, async_id=1)
        mw.save(state, fields | {"step": step}, async_id=1)

    for step in trange(first, last, desc=f"{cells.nodes.size} ranks", disable=cells.nodes.rank != 0):
        if step % STEPS_PER_OUTPUT == 0:
            write(step)
        mw.reflect(u, v)
        du = acceleration(u.padded, v.padded, shape, h)
        dv = acceleration(v.padded.T, u.padded.T, shape[::-1], h).T
        u_at(0, 0)[...] += dt * du * (i > 0)  # the points on the walls stay at zero
        v_at(0, 0)[...] += dt * dv * (j > 0)
        mw.reflect(u, v)
        improve_pressure(p, u_at(1, 0) - u_at(0, 0) + v_at(0, 1) - v_at(0, 0), *scratch)
        u_at(0, 0)[...] -= p_at(0, 0) - p_at(-1, 0)
        v_at(0, 0)[...] -= p_at(0, 0) - p_at(0, -1)
    write(last)
    mw.wait_async(1)
    return u.gather(), v.gather()


def draw(u, v, heights, centre_line, path):
    from matplotlib.figure import Figure  # slow to load, so only on the rank that draws

    figure = Figure(figsize=(9, 4.2), layout="constrained")
    flow, profile = figure.subplots(1, 2)
    u, v = (u[1:] + u[:-1]).T / 2, (v[:, 1:] + v[:, :-1]).T / 2
    flow.streamplot(heights, heights, u, v, color=np.hypot(u, v), density=1.3, linewidth=1)
    flow.set(title="Lid-driven cavity, Re 100", xlim=(0, 1), ylim=(0, 1), aspect=1)
    profile.plot(centre_line, heights, label="this run")
    profile.plot(list(PUBLISHED.values()), list(PUBLISHED), "o", label="Ghia, Ghia and Shin")
    profile.set(title="On the vertical centre line", xlabel="u", ylabel="y")
    profile.legend()
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--size", type=int, default=64, help="cells along each side")
    parser.add_argument("--time", type=float, default=20, help="in passes of the lid")
    parser.add_argument("--output", default="cavity.png")
    parser.add_argument("--series", default="cavity.pvd", help="or a .zarr, for xarray")
    parser.add_argument("--state", default="cavity.state", help="the folder to save to")
    parser.add_argument("--restart", action="store_true", help="continue from that folder")
    args = parser.parse_args()

    mode, attrs = "a" if args.restart else "w", {name: {"units": "lid speeds"} for name in "uv"}
    with mw.Series(args.series, dims=("x", "y"), mode=mode, spacing=1 / args.size, attrs=attrs) as series:
        u, v = solve(args.size, args.time, args.state, series, args.restart)
    if u is None:
        return 0
    heights, centre_line = (
        (np.arange(args.size) + 0.5) / args.size,
        (u[args.size // 2] + u[-1 - args.size // 2]) / 2,
    )
    draw(u, v, heights, centre_line, args.output)
    found = np.interp(list(PUBLISHED), heights, centre_line)
    for (y, published), ours in zip(PUBLISHED.items(), found, strict=True):
        print(f"u = {ours:.4f} at y = {y}; published {published}")
    agrees = np.abs(found - list(PUBLISHED.values())).max() < ALLOWED
    checksum = hashlib.sha256(u.tobytes() + v.tobytes()).hexdigest()[:16]
    print(f"{'Within' if agrees else 'NOT within'} {ALLOWED}. Checksum {checksum}. Wrote {args.output}.")
    return int(not agrees)


if __name__ == "__main__":
    sys.exit(main())
