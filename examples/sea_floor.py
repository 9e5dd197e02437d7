"""Recover the sea floor of a shallow-water model from its waves, with JAX.

    mpiexec -n 4 python examples/sea_floor.py

The gradient comes through a checkpointed time loop. It is first compared with that of a serial run, which
uses no MPI. The picture goes to sea_floor.png.
"""

import argparse
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import trange

import middleware as mw
import middleware.jax as mj

jax.config.update("jax_enable_x64", True)
COURANT, STEPS_PER_SURVEY = 0.4, 8
DROPS = [(0.2, 0.25), (0.8, 0.3), (0.45, 0.85)]  # each starts an experiment; they are the batch


def bump(x, y, centre, width):
    return np.exp(-((x - centre[0]) ** 2 + (y - centre[1]) ** 2) / width**2)


def setting(i, j, size):
    """The true depth, and the first surface of each experiment, at these indices."""
    x, y = (i + 0.5) / size, (j + 0.5) / size
    depth = 1 - 0.4 * bump(x, y, (0.35, 0.55), 0.14) + 0.3 * bump(x, y, (0.7, 0.65), 0.12)
    return depth, np.stack([0.05 * bump(x, y, drop, 0.08) for drop in DROPS])


def surveys(halo, depth, surface, count):
    """The surface after every few steps, in a periodic sea. `halo` pads a pytree of fields with shadows."""

    def step(state, _):
        surface, u, v = state
        ahead, water = halo((surface, depth + surface))
        u -= COURANT * (ahead[:, 2:, 1:-1] - surface)
        v -= COURANT * (ahead[:, 1:-1, 2:] - surface)
        here = water[:, 1:-1, 1:-1]
        east, north = halo((u * (here + water[:, 2:, 1:-1]) / 2, v * (here + water[:, 1:-1, 2:]) / 2))
        outflow = east[:, 1:-1, 1:-1] - east[:, :-2, 1:-1] + north[:, 1:-1, 1:-1] - north[:, 1:-1, :-2]
        return (surface - COURANT * outflow, u, v), None

    @jax.checkpoint  # the steps between two surveys are computed again for the gradient, not stored
    def until_survey(state, _):
        state = jax.lax.scan(step, state, length=STEPS_PER_SURVEY)[0]
        return state, state[0]

    return jax.lax.scan(until_survey, (surface, 0 * surface, 0 * surface), length=count)[1]


def padded(fields, mode="constant"):
    return jax.tree.map(lambda field: jnp.pad(field, [(0, 0), (1, 1), (1, 1)], mode), fields)


def misfit_and_gradient(halo, indices, size):
    """A function of the depth. Each rank has the misfit of its own cells, and the gradient of their sum."""
    truth, surface = setting(*indices, size)
    run = partial(surveys, halo, surface=surface, count=size // 4)
    observed = jax.jit(run)(truth)
    return jax.jit(jax.value_and_grad(lambda depth: ((run(depth) - observed) ** 2).sum()))


def recover(misfit, depth, iterations, is_quiet):
    """By Adam, whose steps are cell by cell, so they need no communication."""
    mean = square = 0
    history = []
    for k in (bar := trange(1, iterations + 1, disable=is_quiet)):
        share, gradient = misfit(depth)
        history.append(mw.reduction(float(share)))
        mean, square = 0.9 * mean + 0.1 * gradient, 0.99 * square + 0.01 * gradient**2
        depth -= 0.02 * mean / (1 - 0.9**k) / (jnp.sqrt(square / (1 - 0.99**k)) + 1e-5)
        bar.set_postfix(misfit=history[-1])
    return depth, history


def draw(truth, found, history, path):
    from matplotlib.figure import Figure  # slow to load, so only on the rank that draws

    figure = Figure(figsize=(11, 3.4), layout="constrained")
    *maps, curve = figure.subplots(1, 3)
    for axes, depth, title in zip(maps, (truth, found), ("True depth", "From the waves"), strict=True):
        image = axes.imshow(depth.T, origin="lower", extent=(0, 1, 0, 1), cmap="YlGnBu", vmin=0.6, vmax=1.3)
        axes.set_title(title)
    figure.colorbar(image, ax=maps)
    curve.semilogy(history)
    curve.set(title="Misfit", xlabel="iteration")
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--size", type=int, default=48, help="cells along each side")
    parser.add_argument("--iterations", type=int, default=100)
    parser.add_argument("--output", default="sea_floor.png")
    args = parser.parse_args()

    size, everywhere = args.size, np.indices((args.size, args.size))
    sea = mw.zeros(mw.Template((size, size), onto=mw.Nodes((-1, -1))), shadow=1, periodic=True)
    misfit = misfit_and_gradient(lambda f: mj.reflect(padded(f), sea, orthogonal=True), sea.indices(), size)
    flat = jnp.ones(sea.local_shape)
    sea.local = np.asarray(misfit(flat)[1])
    gradient = sea.gather()
    depth, history = recover(misfit, flat, args.iterations, is_quiet=gradient is None)
    sea.local = np.asarray(depth)
    if (found := sea.gather()) is None:
        return 0

    expected = misfit_and_gradient(partial(padded, mode="wrap"), everywhere, size)(jnp.ones((size, size)))[1]
    agrees, truth = np.allclose(gradient, expected, rtol=1e-9, atol=1e-14), setting(*everywhere, size)[0]
    draw(truth, found, history, args.output)
    print(f"The gradient {'matches' if agrees else 'DIFFERS from'} the serial one.")
    before, after = np.std(1 - truth), np.std(found - truth)
    print(f"The depth's error fell from {before:.4f} to {after:.4f}. Wrote {args.output}.")
    return int(not agrees)


if __name__ == "__main__":
    sys.exit(main())
