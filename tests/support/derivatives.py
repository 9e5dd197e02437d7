"""The dot-product test: a program's tangents and adjoints against each other and against its values."""

import numpy as np
from mpi4py import MPI

import middleware as mw

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
LEFT, RIGHT = (RANK - 1) % SIZE, (RANK + 1) % SIZE


def memory(data):
    return getattr(data, "padded", data)


def noise(rng, like):
    real, imaginary = rng.standard_normal((2, *like.shape))
    return (real + 1j * imaginary if like.dtype.kind == "c" else real).astype(like.dtype)


def dot(these, those):
    return WORLD.allreduce(sum(np.vdot(a, b).real for a, b in zip(these, those, strict=True)))


class Plain:
    """Runs a program with no derivatives, on mpi4py and the plain array calls."""

    def __init__(self, comm=WORLD):
        self.comm = mw.Comm(comm)

    def on(self, comm):
        return Plain(comm)

    def bcast(self, *args, **kwargs):
        return mw.bcast(*args, **kwargs)

    def __getattr__(self, name):
        return getattr(self.comm, name, None) or getattr(mw, name, None) or getattr(mw.Array, name)


def mix(calls, target, source, factor=0.5):
    """Local work, `target = factor * target + source`, on two ndarrays that do not overlap."""
    if isinstance(calls, Plain):
        target[...] = factor * target + source
        return
    target.value = factor * target.value + source.value
    if isinstance(calls, mw.Tangent):
        target.tangent = factor * target.tangent + source.tangent
        return

    def adjoint():
        source.adjoint += target.adjoint
        target.adjoint *= factor

    calls.record(adjoint)


# It neither commutes nor associates.
SKEW = mw.Operator(lambda a, b: a * np.sin(b) + b * b, lambda a, b: (np.sin(b), a * np.cos(b) + 2 * b))


def started(calls, name):
    """The nonblocking form of a collective, and its wait."""
    return lambda *args, **kwargs: getattr(calls, f"I{name.lower()}")(*args, **kwargs).Wait()


class Nonblocking:
    """Makes each collective of a program by its nonblocking form."""

    def __init__(self, calls):
        self.calls = calls

    def __getattr__(self, name):
        return started(self.calls, name)


def check_smooth(program, model, count, dtype=float, seed=0):
    """`program(calls, x, y)`, on arrays of `count` cells, against the serial `model(xs, ys)`.

    That takes and gives tables with a row for each rank. It is holomorphic, so a mean over a small circle
    gives its derivative to 12 digits.
    """
    rng, like = np.random.default_rng(seed), np.zeros((2, SIZE, count), dtype)
    start, direction, seeds = (noise(rng, like) / 2 for _ in range(3))
    end, circle = np.array(model(*start.copy())), 0.01 * np.exp(2j * np.pi * np.arange(16) / 16)
    change = np.mean([np.array(model(*(start + step * direction))) / step for step in circle], axis=0)
    for calls in mw.Tangent(WORLD), mw.Tangent(WORLD, "shadow"), mw.Tape(WORLD):
        is_tape = isinstance(calls, mw.Tape)
        beside = seeds if is_tape else direction
        actives = [calls.active(start[k, RANK].copy(), beside[k, RANK].copy()) for k in range(2)]
        program(calls, *actives)
        np.testing.assert_allclose([each.value for each in actives], end[:, RANK], atol=1e-12)
        if not is_tape:
            np.testing.assert_allclose([each.tangent for each in actives], change[:, RANK], atol=1e-9)
            continue
        calls.reverse()
        backward = dot([each.adjoint for each in actives], direction[:, RANK])
        assert abs(backward - np.vdot(seeds, change).real) < 1e-9 * (1 + abs(backward))


def check(program, arrays, seed=0, model=None):
    """`program(calls, *arrays)` must be affine. `model(*arrays)` does the same where mpi4py cannot."""
    rng, memories = np.random.default_rng([seed, RANK]), [memory(array) for array in arrays]
    start, direction = ([noise(rng, each) for each in memories] for _ in range(2))
    single = WORLD.allreduce(any(each.dtype.char in "fF" for each in memories), MPI.LOR)
    tolerance = 1e-4 if single else 1e-11

    def run(function, values):
        for each, value in zip(memories, values, strict=True):
            each[...] = value
        function()
        return [each.copy() for each in memories]

    def compare(found, expected):
        for one, other in zip(found, expected, strict=True):
            np.testing.assert_allclose(one, other, rtol=tolerance, atol=tolerance)

    plain = (lambda: model(*arrays)) if model else lambda: program(Plain(), *arrays)
    end = run(plain, start)
    moved = run(plain, [x + dx for x, dx in zip(start, direction, strict=True)])
    change = [after - before for after, before in zip(moved, end, strict=True)]

    for mode in "bundled", "shadow":
        tangent = mw.Tangent(WORLD, mode)
        actives = [tangent.active(array) for array in arrays]
        for active, dx in zip(actives, direction, strict=True):
            active.tangent = dx
        compare(run(lambda: program(tangent, *actives), start), end)  # noqa: B023
        compare([memory(active.tangent) for active in actives], change)

    tape = mw.Tape(WORLD)
    actives = [tape.active(array) for array in arrays]
    compare(run(lambda: program(tape, *actives), start), end)
    for _ in range(2):
        seeds = [noise(rng, each) for each in memories]
        for active, each in zip(actives, seeds, strict=True):
            active.adjoint = each
        tape.reverse()
        forward, backward = dot(seeds, change), dot([memory(x.adjoint) for x in actives], direction)
        assert abs(forward - backward) <= tolerance * (1 + np.sqrt(dot(seeds, seeds) * dot(change, change)))
    compare(memories, end)
