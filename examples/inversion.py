"""2-D acoustic waveform inversion: finds a hidden anomaly from waves that have passed through it.

    mpiexec -n 2 python examples/inversion.py

Only the stencil's adjoint is written by hand; a tape reverses the communication. The gradient is
checked by a Taylor test, the model is fitted by L-BFGS, and inversion.png shows the result.
"""

import argparse
import sys

import numpy as np
from mpi4py import MPI
from tqdm import trange

import middleware as mw

WORLD = MPI.COMM_WORLD
BACKGROUND = 0.25  # the model is the squared speed in cells per step; the scheme is stable up to 0.5
SHOTS, RECEIVERS = 6, 36
NEIGHBOURS = np.s_[:, :-2, 1:-1], np.s_[:, 2:, 1:-1], np.s_[:, 1:-1, :-2], np.s_[:, 1:-1, 2:]


class Survey:
    """Sources and receivers on a ring, inside an absorbing rim. All shots run at once, along axis 0."""

    def __init__(self, size):
        self.size, self.steps = size, int(2.6 * size)
        grid = mw.Template((SHOTS, size, size), ("*", "balanced", "balanced"), mw.Nodes((-1, -1)))
        self.fields = [mw.zeros(grid, shadow=(0, 1, 1)) for _ in range(2)]
        _, i, j = self.fields[0].indices()
        self.i, self.j = i[0], j[0]
        rim = np.maximum(abs(self.i / (size - 1) - 0.5), abs(self.j / (size - 1) - 0.5))
        friction = 0.2 * np.clip((rim - 0.38) / 0.12, 0, 1) ** 2
        self.gain, self.inertia = 1 / (1 + friction), (1 - friction) / (1 + friction)
        self.sources = np.nonzero(self.on_ring(SHOTS))
        self.receivers = (slice(None), *np.nonzero(self.on_ring(RECEIVERS).any(axis=0)))
        phase = (np.pi * (np.arange(self.steps) / (0.4 * size) - 1)) ** 2
        self.pulse = (1 - 2 * phase) * np.exp(-phase)

    def on_ring(self, count):
        """For each of `count` stations, a mask of this rank's cells."""
        angles = 2 * np.pi * np.arange(count).reshape(-1, 1, 1) / count
        i, j = np.rint(self.size * (0.5 + 0.35 * np.array([np.cos(angles), np.sin(angles)])))
        return (self.i == i) & (self.j == j)

    def blob(self, x, y, radius):
        return np.exp(-((np.hypot(self.i / self.size - x, self.j / self.size - y) / radius) ** 2))

    def simulate(self, tape, model):
        """The active traces of this rank's receivers."""
        for field in self.fields:
            field.padded = 0
        now, other = (tape.active(field) for field in self.fields)
        traces = tape.active(np.zeros((self.steps, SHOTS, len(self.receivers[1]))))
        for step in range(self.steps):
            tape.reflect(now, orthogonal=True, wall=0)
            self.advance(tape, model, now, other, step)
            traces.value[step] = other.value.local[self.receivers]
            tape.record(self.inject, other, traces[step])
            now, other = other, now
        return traces

    def advance(self, tape, model, now, other, step):
        """Overwrite `other`, the field one step back, with the field one step ahead."""
        u = now.value
        curvature = sum(u.padded[side] for side in NEIGHBOURS) - 4 * u.local
        ahead = self.gain * (2 * u.local + model.value * curvature) - self.inertia * other.value.local
        ahead[self.sources] += self.pulse[step]
        other.value.local = ahead

        def adjoint():
            pull = self.gain * other.adjoint.local
            model.adjoint += (pull * curvature).sum(axis=0)
            spread = model.value * pull
            now.adjoint.local += 2 * pull - 4 * spread
            for side in NEIGHBOURS:
                now.adjoint.padded[side] += spread
            other.adjoint.local *= -self.inertia

        tape.record(adjoint)

    def inject(self, field, trace):
        field.adjoint.local[self.receivers] += trace.adjoint

    def misfit(self, values, observed, gradient=True):
        """Half the squared residual over all ranks, and its gradient by this rank's cells."""
        tape = mw.Tape(WORLD)
        model = tape.active(values)
        traces = self.simulate(tape, model)
        residual = traces.value - observed
        if gradient:
            traces.adjoint = residual  # each rank seeds its own part of the sum
            tape.reverse()
        tape.clear()  # frees the fields that the recorded functions hold
        return dot(residual, residual) / 2, model.adjoint

    def whole(self, values):
        self.fields[0].local = values
        gathered = self.fields[0].gather()
        return None if gathered is None else gathered[0]


def dot(a, b):
    return WORLD.allreduce(np.vdot(a, b))


def taylor_orders(survey, model, observed):
    """With an exact gradient, halving the step quarters the remainder: order 2."""
    misfit, gradient = survey.misfit(model, observed)
    direction, steps = survey.blob(0.45, 0.55, 0.2), 1e-3 / 2 ** np.arange(4)
    moved = np.array([survey.misfit(model + h * direction, observed, gradient=False)[0] for h in steps])
    remainders = abs(moved - misfit - steps * dot(gradient, direction))
    return np.log2(remainders[:-1] / remainders[1:])


def descent(gradient, pairs):
    """The L-BFGS direction, from recent changes of the model and of the gradient."""
    if not pairs:
        return -gradient * 0.01 / WORLD.allreduce(abs(gradient).max(initial=0), MPI.MAX)
    direction, weights = -gradient, []
    for move, change in reversed(pairs):
        weights.append(dot(move, direction) / dot(move, change))
        direction = direction - weights[-1] * change
    move, change = pairs[-1]
    direction = direction * dot(move, change) / dot(change, change)
    for move, change in pairs:
        direction = direction + (weights.pop() - dot(change, direction) / dot(move, change)) * move
    return direction


def invert(survey, model, observed, iterations):
    inside = survey.blob(0.5, 0.5, 0.3) > np.exp(-1)  # the ground at the stations is known
    misfit, gradient = survey.misfit(model, observed)
    history, pairs = [misfit], []
    bar = trange(iterations, desc=f"{WORLD.size} ranks", disable=WORLD.rank != 0)
    for _ in bar:
        direction = descent(inside * gradient, pairs[-8:])
        for length in 0.5 ** np.arange(10):
            trial = np.clip(model + length * direction, 0.1, 0.45)
            misfit, new_gradient = survey.misfit(trial, observed)
            if misfit < history[-1]:
                break
        move, change = trial - model, inside * (new_gradient - gradient)
        if dot(move, change) > 0:
            pairs.append((move, change))
        model, gradient = trial, new_gradient
        history.append(misfit)
        bar.set_postfix(misfit=f"{misfit / history[0]:.1e}")
    return model, np.array(history) / history[0]


def draw(true, found, history, path):
    from matplotlib.figure import Figure  # slow to load, so only on the rank that draws

    figure = Figure(figsize=(13, 4), layout="constrained")
    *panels, curve = figure.subplots(1, 3)
    for panel, model, title in zip(panels, (true, found), ("True model", "Recovered model"), strict=True):
        image = panel.imshow(np.sqrt(model / BACKGROUND), cmap="RdBu_r", vmin=0.9, vmax=1.1)
        panel.set_title(title)
    figure.colorbar(image, ax=panels, label="speed / background")
    curve.semilogy(history, marker=".")
    curve.set(title="Misfit", xlabel="iteration")
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--size", type=int, default=72, help="cells along each side")
    parser.add_argument("--iterations", type=int, default=25)
    parser.add_argument("--output", default="inversion.png")
    args = parser.parse_args()

    survey = Survey(args.size)
    true = BACKGROUND * (1 + 0.2 * survey.blob(0.42, 0.42, 0.08) - 0.16 * survey.blob(0.6, 0.58, 0.07))
    start, tape = np.full_like(true, BACKGROUND), mw.Tape(WORLD)
    observed = survey.simulate(tape, tape.active(true)).value
    orders = taylor_orders(survey, start, observed)
    found, history = invert(survey, start, observed, args.iterations)
    error = np.sqrt(dot(found - true, found - true) / dot(start - true, start - true))
    true, found = survey.whole(true), survey.whole(found)
    if WORLD.rank != 0:
        return 0
    draw(true, found, history, args.output)
    exact, recovered = all(abs(orders - 2) < 0.1), error < 0.5
    print(f"Taylor test: orders {orders.round(3)}, which is {'' if exact else 'NOT '}second order.")
    print(f"The misfit fell to {history[-1]:.1e} of its first value, and the model's error to {error:.2f}.")
    print(f"The anomaly is {'' if recovered else 'NOT '}recovered. Wrote {args.output}.")
    return int(not (exact and recovered))


if __name__ == "__main__":
    sys.exit(main())
