"""Threads fill the partitions of a buffer unevenly, and the receiver works on those that come early.

    mpiexec -n 2 python examples/partitioned.py

Rank 0 computes the Mandelbrot set in bands of rows, of which the middle ones take much longer. Rank 1 shades
each band as it arrives. The picture is a timeline of both ranks, beside the result.
"""

import argparse
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from threading import current_thread

import numpy as np
from mpi4py import MPI

import middleware as mw

BANDS, THREADS, MOST_STEPS = 16, 3, 200


def escape_steps(band, size):
    rows = np.array_split(np.linspace(-1.3, 1.3, size), BANDS)[band]
    c = (np.linspace(-2.1, 0.7, size) + 1j * rows[:, None]).ravel()
    z, alive, steps = np.zeros_like(c), np.arange(c.size), np.zeros(c.size)
    for _ in range(MOST_STEPS):
        z = z * z + c[alive]
        near = abs(z) < 2
        z, alive = z[near], alive[near]
        steps[alive] += 1
    return steps.reshape(-1, size)


def shade(steps):
    """Smooths each row by many small steps of diffusion."""
    light = np.log1p(steps)
    for _ in range(100):
        light[:, 1:-1] += 0.01 * np.diff(light, 2)
    return light


def timed(events, began, who, band, work):
    start = time.perf_counter() - began
    work()
    events.append((who, band, start, time.perf_counter() - began))


def produce(comm, size):
    bands, events = np.empty((BANDS, size // BANDS, size)), []

    def fill(band):
        who = f"rank 0, {current_thread().name}"
        timed(events, began, who, band, lambda: np.copyto(bands[band], escape_steps(band, size)))
        send.Pready(band)

    with comm.Psend_init(bands, BANDS, dest=1, tag=0) as send, ThreadPoolExecutor(THREADS, "thread") as pool:
        comm.Barrier()
        began = time.perf_counter()
        send.Start()
        list(pool.map(fill, range(BANDS)))
        send.Wait()
    return events


def consume(comm, size):
    bands, events = np.empty((BANDS, size // BANDS, size)), []
    image = np.empty_like(bands)
    with comm.Precv_init(bands, BANDS, source=0, tag=0) as receive:
        comm.Barrier()
        began = time.perf_counter()
        receive.Start()
        for band in receive.arrivals():
            timed(events, began, "rank 1", band, lambda k=band: np.copyto(image[k], shade(bands[k])))
        receive.Wait()
    return image, events


def draw(image, events, path):
    import matplotlib

    matplotlib.use("Agg")
    import matplotlib.pyplot as plt

    figure, (timeline, picture) = plt.subplots(
        1, 2, figsize=(11, 3), width_ratios=(3, 1), layout="constrained"
    )
    for who, band, start, end in sorted(events):
        colour = plt.cm.turbo(0.1 + 0.8 * band / BANDS)
        timeline.barh(
            who, 1e3 * (end - start), left=1e3 * start, color=colour, edgecolor="black", linewidth=0.4
        )
        if who != "rank 1":
            timeline.text(500 * (start + end), who, band, ha="center", va="center", fontsize=7)
    timeline.invert_yaxis()
    timeline.set(xlabel="milliseconds", title="Each band is shaded as soon as it is computed")
    picture.imshow(image.reshape(-1, image.shape[-1]), cmap="magma")
    picture.set_axis_off()
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--size", type=int, default=1024, help=f"pixels along each side, a multiple of {BANDS}"
    )
    parser.add_argument("--output", default="partitioned.png")
    args = parser.parse_args()
    comm = mw.Comm(MPI.COMM_WORLD)
    if comm.size != 2 or args.size < 1 or args.size % BANDS:
        parser.error(f"run on 2 ranks, with a size that is a multiple of {BANDS}")

    if comm.rank == 0:
        comm.send(produce(comm, args.size), dest=1)
        return 0
    image, shaded = consume(comm, args.size)
    filled = comm.recv(source=0)
    last_ready = max(end for *_, end in filled)
    early = sum(end < last_ready for *_, end in shaded)
    draw(image, filled + shaded, args.output)
    right = np.allclose(image, [shade(escape_steps(band, args.size)) for band in range(BANDS)])
    print(f"{early} of {BANDS} bands were shaded before the last was computed.")
    print(f"The image {'matches' if right else 'DIFFERS from'} the serial one. Wrote {args.output}.")
    return int(not right)


if __name__ == "__main__":
    sys.exit(main())
