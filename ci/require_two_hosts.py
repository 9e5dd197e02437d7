"""Exits non-zero unless the ranks of this job lie evenly on two hosts that share no memory."""

import os
import sys

from mpi4py import MPI

world = MPI.COMM_WORLD
host = world.Split_type(MPI.COMM_TYPE_SHARED)
seen = world.allgather((MPI.Get_processor_name(), os.stat("/dev/shm").st_dev, host.size))
host.Free()
names, devices, sizes = zip(*seen, strict=True)
if (len(set(names)), len(set(devices)), sizes) != (2, 2, (world.size // 2,) * world.size):
    sys.exit(f"Expected two hosts with half the ranks each; (name, /dev/shm, ranks there) are {seen}")
if world.rank == 0:
    print("The ranks are on", ", ".join(names))
