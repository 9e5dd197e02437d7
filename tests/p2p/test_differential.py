"""Random legal programs give the same results through `mw` as through plain mpi4py."""

from random import Random
from typing import NamedTuple

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from support.requests import payload

pytestmark = pytest.mark.mpi_ranks(1, 2, 3)

ROUNDS = 3


class Message(NamedTuple):
    source: int
    dest: int
    tag: int
    length: int
    send: str
    receive: str
    any_source: bool


def random_messages(rng, ranks):
    """A tag belongs to one pair of ranks, so that MPI's ordering fixes every match, also of a wildcard."""
    pairs = [(rng.randrange(ranks), rng.randrange(ranks)) for _ in range(4)]
    sends = ["Send_init", "Ssend_init", "Rsend_init", "Bsend_init", "Isend", "Issend", "Ibsend"]
    return [
        Message(
            *pairs[tag],
            tag,
            rng.choice([0, 1, 7, 3000]),
            rng.choice(sends),
            rng.choice(["Recv_init", "Irecv"]),
            rng.random() < 0.3,
        )
        for tag in rng.choices(range(4), k=rng.randrange(12))
    ]


def complete(module, way, requests):
    """The status of each request that `way` reports, by index."""
    calls, statuses, found = module.Request, [], {}
    if way.endswith("all"):
        while not getattr(calls, way)(requests, statuses):
            pass
        return dict(enumerate(statuses))
    while True:
        if way == "Waitany":
            index, over = calls.Waitany(requests, status := MPI.Status()), True
        elif way == "Testany":
            index, over = calls.Testany(requests, status := MPI.Status())
        if way.endswith("any"):
            indices, statuses = ([index] if index != MPI.UNDEFINED else None) if over else [], [status]
        else:
            indices = getattr(calls, way)(requests, statuses := [])
        if indices is None:
            return found
        assert not found.keys() & indices
        found |= dict(zip(indices, statuses, strict=False))


def run(module, comm, seed):
    rng, log, persistent = Random(seed), [], {}
    messages = random_messages(rng, comm.size)
    buffers = {(k, side): np.zeros(m.length + 2 * side) for k, m in enumerate(messages) for side in (0, 1)}

    def post(k, side, active):
        m = messages[k]
        call, peer = (m.receive, MPI.ANY_SOURCE if m.any_source else m.source) if side else (m.send, m.dest)
        arguments = buffers[k, side], peer, m.tag
        if not call.endswith("_init"):
            return getattr(comm, call)(*arguments) if active else MPI.REQUEST_NULL
        if (k, side) not in persistent:
            persistent[k, side] = getattr(comm, call)(*arguments)
        if active:
            persistent[k, side].Start()
        return persistent[k, side]

    for round in range(ROUNDS):
        active = [rng.random() < 0.8 for _ in messages]
        way = rng.choice(["Waitall", "Testall", "Waitany", "Testany", "Waitsome", "Testsome"])
        entries = [((k, 1), post(k, 1, active[k])) for k, m in enumerate(messages) if m.dest == comm.rank]
        comm.Barrier()
        for k, m in enumerate(messages):
            if m.source == comm.rank:
                buffers[k, 0][:] = payload(k, m.length, round)
                entries.append(((k, 0), post(k, 0, active[k])))
        generalized = module.Grequest.Start(lambda status, tag: status.Set_tag(tag), args=(round,))
        generalized.Complete()
        entries.append(((-1, 1), generalized))
        Random(rng.random()).shuffle(entries)
        for index, status in sorted(complete(module, way, [request for _, request in entries]).items()):
            (k, side), request = entries[index]
            log.append((index, bool(request), status.cancelled))
            if side:
                log.append((status.source, status.tag, status.count, k >= 0 and buffers[k, side].tolist()))
    for request in persistent.values():
        request.Free()
    return log


@pytest.mark.skipif(
    MPI.get_vendor()[0] == "Open MPI" and MPI.get_vendor()[1] < (5,),
    reason="Open MPI 4 is no oracle: through plain mpi4py, some of these messages arrive as zeros",
)
@pytest.mark.parametrize("seeds", [range(k, k + 20) for k in (0, 20, 40)], ids=str)
def test_random_programs(comm, seeds):
    MPI.Attach_buffer(bytearray(1 << 22))
    for seed in seeds:
        assert run(mw, comm, seed) == run(MPI, MPI.Intracomm(comm), seed), seed
    MPI.Detach_buffer()
