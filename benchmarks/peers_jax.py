"""Time a periodic 2-D halo exchange in a jitted loop, with mpi4jax and with middleware.

    mpiexec -n 2 python peers_jax.py [--geomean X] [--worst Y]

mpi4jax sends a face at a time, one axis after the other, which also fills the corners. Along an axis that is
not split, the baseline copies instead of sending to itself.
"""

import os
import sys
from functools import partial
from typing import Any

from timing import WORLD, race, repeat, show, verdict

cores = sorted(os.sched_getaffinity(0))
os.sched_setaffinity(0, {cores[WORLD.rank % len(cores)]})  # or the ranks' thread pools fight

import jax  # noqa: E402
import mpi4jax  # noqa: E402
import numpy as np  # noqa: E402

import middleware as mw  # noqa: E402
import middleware.jax as mj  # noqa: E402

EXCHANGES = {64: 1000, 256: 1000, 1024: 20}  # in one program, so that starting it counts for little
jax.config.update("jax_enable_x64", True)


def by_mpi4jax(split: int, block: Any) -> Any:
    for axis in range(2):
        for sent, filled, step in (-2, 0, 1), (1, -1, -1):
            face = block[(slice(None),) * axis + (sent,)]
            if axis == split:
                dest, source = ((WORLD.rank + k) % WORLD.size for k in (step, -step))
                face = mpi4jax.sendrecv(face, face, source=source, dest=dest)
            block = block.at[(slice(None),) * axis + (filled,)].set(face)
    return block


def main() -> int:
    speedups = []
    show("us/exchange", "split axis", "mpi4jax", "middleware", "x mpi4jax")
    for n, count in EXCHANGES.items():
        for split in 0, 1:
            shape, kinds = [n, n], ["*", "*"]
            shape[split], kinds[split] = n * WORLD.size, "block"
            u = mw.zeros(mw.Template(tuple(shape), kinds), shadow=1, periodic=True)
            x, runs = jax.numpy.asarray(np.random.default_rng(WORLD.rank).random(u.padded.shape)), {}
            for name, halo in ("mpi4jax", partial(by_mpi4jax, split)), ("ours", partial(mj.reflect, like=u)):
                loop = jax.jit(partial(jax.lax.fori_loop, 0, count, lambda _, x, halo=halo: halo(x)))
                runs[name] = lambda loop=loop, x=x: loop(x).block_until_ready()
            np.testing.assert_array_equal(runs["ours"](), runs["mpi4jax"]())
            micros = race({name: repeat(run) for name, run in runs.items()}, batches=5)
            speedups.append(micros["mpi4jax"] / micros["ours"])
            show(f"{n}^2", split, *(each / count for each in micros.values()), speedups[-1])
    return verdict("halo exchange in JAX", "mpi4jax", speedups)


if __name__ == "__main__":
    sys.exit(main())
