"""Write checkpoints in a thread, and wait for them in the same call as for messages.

mpiexec -n 4 python examples/background_write.py
"""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from mpi4py import MPI

import middleware as mw

LENGTH, LAPS = 100_000, 3

comm = mw.Comm(MPI.COMM_WORLD)
left, right = (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size
block, incoming = np.full(LENGTH, float(comm.rank)), np.empty(LENGTH)
steps = LAPS * comm.size

with (
    TemporaryDirectory() as folder,
    ThreadPoolExecutor(1) as writer,
    comm.Send_init(block, dest=right) as send,
    comm.Recv_init(incoming, source=left) as receive,
):
    for step in range(steps):
        # The write and the send both read `block`, so it changes only after both are complete.
        write = mw.Grequest.from_future(writer.submit(np.save, Path(folder, f"{step}.npy"), block))
        mw.Prequest.Startall([receive, send])
        mw.Request.Waitall([receive, send, write])
        block[:] = incoming

    right_so_far = all(
        (np.load(Path(folder, f"{step}.npy")) == (comm.rank - step) % comm.size).all()
        for step in range(steps)
    )

if not comm.allreduce(right_so_far, MPI.LAND):
    raise SystemExit("a checkpoint holds the wrong block")
if comm.rank == 0:
    print(f"{comm.size} ranks each wrote {steps} checkpoints while their blocks went round the ring")
