"""The two-stream instability of two cold electron beams, by particle in cell.

Run as `mpiexec -n 4 python examples/two_stream.py [--cells 128]`. Each rank has the particles of its own
cells, and `migrate` passes on those that leave. It checks that none is lost, and the growth rate against
linear theory. Times are in units of one over the plasma frequency, and the beams have speed 1.
"""

import argparse

import numpy as np
from tqdm import trange

import middleware as mw

WAVENUMBER, THEORY = np.sqrt(3 / 8), np.sqrt(1 / 8)  # of the fastest mode, and its growth rate
LENGTH, STEP, STEPS, SEED = 2 * np.pi / WAVENUMBER, 0.1, 520, 1e-6
LINEAR_PHASE = 1e-4, 1e-2  # amplitudes of the field: the start has died away, and nothing is trapped yet


def initial(numbers, count):
    """The beams take turns, evenly spaced but for a slight ripple."""
    x = (numbers + 0.5) * LENGTH / count
    return x + SEED * np.sin(WAVENUMBER * x), np.where(numbers % 2, 1.0, -1.0)


def solve_field(density, field, point, fraction, per_cell):
    """Gauss's law on the grid's points. A particle lies `fraction` of the way from `point` to the next."""
    size = len(density.padded)
    density.padded = (
        np.bincount(point, 1 - fraction, size) + np.bincount(point + 1, fraction, size)
    ) / per_cell
    density.reduce_shadow()
    charge = (1 - density.local) * LENGTH / density.shape[0]
    before = density.nodes.comm.exscan(charge.sum()) or 0
    field.local = before + np.cumsum(charge) - charge / 2
    field.local -= field.sum() / field.shape[0]
    field.reflect()


def simulate(cells, per_cell):
    """This rank's particles at the end, and the amplitude of the field's first mode at each step."""
    grid, count = mw.Template(cells), cells * per_cell
    density, field = (mw.zeros(grid, shadow=[(0, 1)], periodic=True) for _ in range(2))
    (points,), (numbers,) = grid.indices(), mw.Template(count).indices()
    (x, v), amplitudes = initial(numbers, count), []
    for _ in trange(STEPS, desc="Two streams", disable=grid.nodes.rank > 0):
        cell = np.floor(x * cells / LENGTH).astype(int) % cells
        x, v, numbers, cell = mw.migrate(grid.owner((cell,)), x, v, numbers, cell)
        (point,), fraction = grid.local_index((cell,)), x * cells / LENGTH % 1
        solve_field(density, field, point, fraction, per_cell)
        v -= STEP * ((1 - fraction) * field.padded[point] + fraction * field.padded[point + 1])
        x += STEP * v
        amplitudes.append(2 / cells * abs(mw.reduction(field.local @ np.exp(2j * np.pi * points / cells))))
    return (x % LENGTH, v, numbers), np.array(amplitudes)


def draw(x, v, numbers, times, amplitudes, fit, path):
    from matplotlib.figure import Figure  # slow to load, so only on the rank that draws

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    phase, growth = figure.subplots(1, 2)
    phase.scatter(x, v, 1, numbers % 2, cmap="coolwarm", linewidths=0)
    phase.set(title=f"Phase space at time {times[-1]:.0f}", xlabel="position", ylabel="velocity")
    growth.semilogy(times, amplitudes)
    growth.semilogy(times[fit], 3 * amplitudes[fit][0] * np.exp(THEORY * (times - times[fit][0]))[fit], "k:")
    growth.set(title="The field's first mode", xlabel="time")
    growth.legend(["simulation", "slope of linear theory"])
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, default=128)
    parser.add_argument("--pairs", type=int, default=200, help="particles of each beam in a cell")
    parser.add_argument("--output", default="two_stream.png")
    args = parser.parse_args()

    particles, amplitudes = simulate(args.cells, 2 * args.pairs)
    x, v, numbers = mw.migrate(np.zeros(len(particles[0]), int), *particles)  # all to rank 0, to be drawn
    if mw.Nodes().rank == 0:
        times, count = STEP * np.arange(STEPS), 2 * args.pairs * args.cells
        fit = slice(*(np.argmax(amplitudes > limit) for limit in LINEAR_PHASE))
        rate = np.polyfit(times[fit], np.log(amplitudes[fit]), 1)[0]
        print(
            f"{len(numbers)} of {count} particles; growth rate {rate:.4f}, and {THEORY:.4f} in linear theory"
        )
        draw(x, v, numbers, times, amplitudes, fit, args.output)
        if not np.array_equal(np.sort(numbers), np.arange(count)):
            raise SystemExit("particles were lost or doubled")
        if not abs(rate / THEORY - 1) < 0.1:
            raise SystemExit("the growth rate is not within 10% of linear theory")


if __name__ == "__main__":
    main()
