"""What the request engine costs: `mpiexec -n 2 python benchmarks/requests.py`."""

import resource

import numpy as np
from mpi4py import MPI
from timing import WORLD, Runner, race, repeat

import middleware as mw

COMM = mw.Comm(WORLD)
PEER = 1 - WORLD.rank
MILLION = 1_000_000


def ping_pong(comm: MPI.Intracomm) -> Runner:
    """One round trip of 8 bytes by persistent requests."""
    sent, received = np.full(1, WORLD.rank + 1.0), np.zeros(1)
    send, receive = comm.Send_init(sent, PEER), comm.Recv_init(received, PEER)
    first, second = (send, receive) if WORLD.rank == 0 else (receive, send)
    KEPT.extend([send, receive])

    def run(times: int) -> None:
        received[0] = 0
        for _ in range(times):
            first.Start()
            first.Wait()
            second.Start()
            second.Wait()
        check(received[0] == PEER + 1)

    return run


def exchange(module, comm: MPI.Intracomm, requests: int) -> Runner:
    """Startall and Waitall over sends and receives of 8 bytes."""
    sent, received = np.arange(requests / 2)[:, None], np.zeros((requests // 2, 1))
    both = [comm.Recv_init(row, PEER) for row in received] + [comm.Send_init(row, PEER) for row in sent]
    KEPT.extend(both)

    def run(times: int) -> None:
        received[-1] = -1
        for _ in range(times):
            module.Prequest.Startall(both)
            module.Request.Waitall(both)
        check(received[-1] == sent[-1])

    return run


def waitall_each(requests: int, rounds: int) -> float:
    """Median microseconds a request, for Waitall alone: the messages have arrived before it is called."""
    sent, received, seconds = np.ones(1), np.zeros((requests, 1)), []
    receives = [COMM.Recv_init(row, PEER) for row in received]
    for _ in range(rounds):
        received[:] = 0
        mw.Prequest.Startall(receives)
        WORLD.Barrier()
        for _ in range(requests):
            WORLD.Send(sent, PEER)
        WORLD.Sendrecv(b"", PEER, 1, bytearray(), PEER, 1)
        began = MPI.Wtime()
        mw.Request.Waitall(receives)
        seconds.append(MPI.Wtime() - began)
        check(bool(received.all()))
    for request in receives:
        request.Free()
    return WORLD.allreduce(float(np.median(seconds)), MPI.MAX) / requests * 1e6


def nonblocking(module, comm: MPI.Intracomm) -> Runner:
    sent, received = np.ones(1), np.zeros(1)
    return repeat(lambda: module.Request.Waitall([comm.Irecv(received, PEER), comm.Isend(sent, PEER)]))


def among_inactive(run: Runner) -> Runner:
    """The same, while 1,000 more requests exist. They are made in the untimed first call."""

    def crowded(times: int) -> None:
        if not CROWD:
            CROWD.extend(COMM.Recv_init(np.zeros(1), PEER, 1) for _ in range(1000))
        run(times)

    return crowded


def check(right: bool) -> None:
    if not right:
        raise RuntimeError("wrong data arrived")


def peak_kilobytes() -> int:
    return WORLD.allreduce(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, MPI.MAX)


def row(name: str, *cells: float | str) -> None:
    if WORLD.rank == 0:
        text = "".join(f"{cell:>10}" if isinstance(cell, str) else f"{cell:>10.2f}" for cell in cells)
        print(f"{name:<48}{text}", flush=True)


def compare(name: str, ours: float, baseline: float, target: str = "") -> None:
    row(name, ours, baseline, baseline / ours, target)


KEPT: list = []
CROWD: list = []

if WORLD.size != 2:
    raise SystemExit("run this on 2 ranks")
row("microseconds", "this", "baseline", "speed-up", "target")
ours, native = ping_pong(COMM), ping_pong(WORLD)
alone = race({"ours": ours, "native": native})
compare("8-byte ping-pong, against mpi4py", *alone.values(), ">= 0.8")

# The machine's speed drifts between two races, so each is measured against mpi4py in the same race.
crowded = race({"ours": among_inactive(ours), "native": native})
steady = crowded["ours"] * alone["native"] / crowded["native"]
compare("the same among 1,000 inactive, against none", steady, alone["ours"], "about 1")

before = peak_kilobytes()
ours(MILLION)
growth = peak_kilobytes() - before

pair = race({"ours": exchange(mw, COMM, 2), "native": exchange(MPI, WORLD, 2)})
compare("Startall and Waitall of 2, against mpi4py", *pair.values())
pair = race({"ours": nonblocking(mw, COMM), "native": nonblocking(MPI, WORLD)})
compare("Irecv, Isend and Waitall, against mpi4py", *pair.values())

pair = race({"ours": exchange(mw, COMM, 10_000), "native": exchange(MPI, WORLD, 10_000)}, batches=5)
compare("Startall and Waitall of 10,000, against mpi4py", *pair.values())
# In turns, since the machine's speed drifts.
turns = [(waitall_each(10_000, 5), waitall_each(100, 33)) for _ in range(5)]
compare("each of 10,000 in Waitall, against each of 100", *np.median(turns, axis=0), ">= 0.5")
row("kB of growth over a million round trips", str(growth), "", "", "level")
for request in KEPT + CROWD:
    request.Free()
