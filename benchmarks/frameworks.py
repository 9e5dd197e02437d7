"""Time diffusion steps, and their gradient, in JAX and PyTorch, beside the same steps with no communication.

    mpiexec -n 2 python frameworks.py [--geomean X] [--worst Y]

The baseline wraps each rank's block around on itself with the framework's own operations, as a serial
program would. All ranks hold equal blocks, so both give the same numbers. 1.0x means that MPI is free.
Then it times single calls, beside mpi4py on ready ndarrays.
"""

import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from mpi4py import MPI
from timing import WORLD, race, repeat, show, verdict

cores = sorted(os.sched_getaffinity(0))
os.sched_setaffinity(0, {cores[WORLD.rank % len(cores)]})  # or the ranks' thread pools fight

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
import numpy as np  # noqa: E402
import torch  # noqa: E402

import middleware as mw  # noqa: E402
import middleware.jax as mj  # noqa: E402
import middleware.torch as mt  # noqa: E402

STEPS = 10
Case = tuple[str, Callable[[], Any], Callable[[], Any]]
jax.config.update("jax_enable_x64", True)
torch.set_num_threads(1)


def average(a: Any) -> Any:
    return (a[:-2, 1:-1] + a[2:, 1:-1] + a[1:-1, :-2] + a[1:-1, 2:]) / 4


def in_jax(u: mw.Array, start: np.ndarray) -> Iterator[Case]:
    def loss(halo: Callable[[Any], Any], field: Any) -> Any:
        return (jax.lax.scan(lambda a, _: (average(halo(a)), None), field, length=STEPS)[0] ** 2).sum()

    halos = partial(jnp.pad, pad_width=1, mode="wrap"), lambda a: mj.reflect(jnp.pad(a, 1), u, periodic=True)
    x = jnp.asarray(start)
    for name, transform in ("jax", jax.jit), ("jax grad", lambda f: jax.jit(jax.grad(f))):
        serial, ours = (transform(partial(loss, halo)) for halo in halos)
        yield name, lambda f=serial: f(x).block_until_ready(), lambda f=ours: f(x).block_until_ready()
        jax.effects_barrier()


def in_torch(u: mw.Array, start: np.ndarray) -> Iterator[Case]:
    def gradient(halo: Callable[[Any], Any]) -> Any:
        a = x = torch.from_numpy(start).requires_grad_()
        for _ in range(STEPS):
            a = average(halo(a))
        return torch.autograd.grad((a**2).sum(), x)[0]

    pad = partial(torch.nn.functional.pad, pad=(1, 1, 1, 1))
    halos = lambda a: pad(a[None], mode="circular")[0], lambda a: mt.reflect(pad(a), u, periodic=True)
    yield "torch grad", partial(gradient, halos[0]), partial(gradient, halos[1])


def single_calls() -> None:
    """A 64 x 64 block, and one number for the reduction. Compiled calls are timed in a loop of 100."""
    u, peers = mw.zeros((64 * WORLD.size, 64), shadow=1), ((WORLD.rank + k) % WORLD.size for k in (1, -1))
    (dest, source), block, one = peers, np.ones((66, 66)), np.ones(1)

    def halo() -> None:
        WORLD.Sendrecv(block[-2], dest, recvbuf=block[0], source=source)
        WORLD.Sendrecv(block[1], source, recvbuf=block[-1], source=dest)
        block[:, 0], block[:, -1] = block[:, -2], block[:, 1]

    shift = partial(WORLD.Sendrecv, block[1], dest, recvbuf=block[0], source=source)
    cases = {
        "reflect": (halo, block, {"like": u, "periodic": True}),
        "allreduce": (partial(WORLD.Allreduce, MPI.IN_PLACE, 0 * one), 0 * one, {}),
        "sendrecv": (shift, block[1], {"dest": dest, "source": source}),
    }
    show("us/call", "mpi4py", "jax jit", "jax eager", "torch")
    for name, (plain, values, options) in cases.items():
        call, x = partial(getattr(mj, name), **options), jnp.asarray(values)
        loop = jax.jit(partial(jax.lax.fori_loop, 0, 100, lambda _, x, call=call: call(x)))
        runs = plain, lambda loop=loop, x=x: loop(x).block_until_ready(), partial(call, x)
        runs += (partial(getattr(mt, name), torch.tensor(values), **options),)
        micros = race({str(k): repeat(run) for k, run in enumerate(runs)}, batches=11)
        show(name, *(each / count for each, count in zip(micros.values(), (1, 100, 1, 1), strict=True)))


def main() -> int:
    speedups = []
    show("us/step", "block", "serial", "middleware", "x serial")
    for n in 64, 256, 1024:
        u, start = mw.zeros((n * WORLD.size, n), shadow=1), np.random.default_rng(0).random((n, n))
        for cases in in_jax, in_torch:
            for name, serial, ours in cases(u, start):
                np.testing.assert_allclose(ours(), serial())
                micros = race({"serial": repeat(serial), "ours": repeat(ours)}, batches=5)
                speedups.append(micros["serial"] / micros["ours"])
                show(name, f"{n}^2", *(each / STEPS for each in micros.values()), speedups[-1])
    single_calls()
    return verdict("frameworks", "serial", speedups)


if __name__ == "__main__":
    sys.exit(main())
