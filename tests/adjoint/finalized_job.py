"""After MPI.Finalize(), files, tapes and tangents raise MPI.Exception. An MPI call would abort the job."""

import os
from functools import partial

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from middleware.adjoint.maps import REVERSE
from support.ndarray_functions import ndarray_functions

RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
LOCAL = {"active", "clear", "comm", "record", "zero_adjoints"}


def calls_of(owner, make):
    """(name, arguments) for every call that communicates, on what `make` makes of plain data."""
    x, y, many = make(np.ones(SIZE)), make(np.ones(SIZE)), make(np.ones(SIZE * SIZE))
    u, v = make(mw.zeros(4, shadow=1)), make(mw.zeros(4))
    calls = [("Barrier", ()), ("Bcast", (x,)), ("Psend_init", (x, 1, 0)), ("Precv_init", (x, 1, 0, 0))]
    calls += [("Sendrecv", (x, RANK, 0, y)), ("Sendrecv_replace", (x, RANK))]
    for mode in "send", "ssend", "bsend", "rsend", "recv":
        calls += [(name, (x, 0)) for name in (mode.capitalize(), f"I{mode}", f"{mode.capitalize()}_init")]
    calls += [(name, (x, y)) for name in ("Reduce", "Allreduce", "Alltoall", "Alltoallv", "Scan", "Exscan")]
    calls += [(name, (x, many)) for name in ("Gather", "Gatherv", "Allgather", "Allgatherv")]
    calls += [(name, (many, x)) for name in ("Scatter", "Scatterv", "Reduce_scatter", "Reduce_scatter_block")]
    calls += [(f"I{name.lower()}", given) for name, given in calls if hasattr(owner, f"I{name.lower()}")]
    calls += [("on", (MPI.COMM_SELF,)), ("gmove_init", (u, v)), ("partitioned_reflect_init", (u, 1))]
    calls += [("reflect_init", (u,)), ("reduce_shadow_init", (u,))]
    calls += [("reverse", ())] * hasattr(owner, "reverse")
    for async_id in None, 1:
        repeated = [("gmove", (u, v, async_id)), ("gmove", (x, 1.0, async_id))]
        repeated += [("reduction", (y, "sum", None, async_id)), ("bcast", (many, 0, None, async_id))]
        repeated += [(name, (u, 1, True, False, async_id)) for name in ("reflect", "reduce_shadow")]
        for name, arguments in repeated:
            getattr(owner, name)(*arguments)
            mw.wait_async(1)
        calls += [*repeated, ("gmove", (u[:2], v[2:], async_id)), ("reflect", (u, 1, False, True, async_id))]
    assert {name for name, _ in calls} == {name for name in dir(owner) if name[0] != "_"} - LOCAL
    requests = [owner.Send_init(x, RANK), owner.Recv_init(y, RANK)]
    requests += [owner.Psend_init(x, 1, RANK), owner.Precv_init(y, 1, RANK, 0)]
    requests += [owner.reflect_init(u), owner.gmove_init(u, v)]
    return [
        *(partial(getattr(owner, name), *arguments) for name, arguments in calls),
        *(method for request in requests for method in (request.Start, request.Wait, request.Free)),
        partial(requests[2].Pready, 0),
        partial(requests[3].Parrived, 0),
    ]


def framework_calls():
    """A framework may keep a call's map, and apply it or its transpose long after."""
    maps, like, x = [], mw.zeros(4), np.ones(4 // SIZE)
    functions = ndarray_functions(maps)
    calls = [partial(functions.reflect, x, like), partial(functions.reduce_shadow, x, like)]
    calls += [partial(functions.gmove, x, x, like, like), partial(functions.allreduce, x)]
    calls += [partial(functions.sendrecv, x, RANK, RANK)]
    for call in calls:
        call()
    return calls + [partial(each, [x] * len(each.takes)) for map in maps for each in (map, map.then(REVERSE))]


owners = [mw.Tape(), mw.Tangent(), mw.Tangent(mode="shadow")]
calls = [call for owner in owners for make in (owner.active, lambda x: x) for call in calls_of(owner, make)]
calls += [mw.Tape().reverse, *framework_calls()]
calls += [partial(kind, comm) for kind in (mw.Tape, mw.Tangent) for comm in (None, owners[0].comm)]
for nodes in mw.Nodes(), mw.Nodes()[:1]:
    array = mw.zeros(mw.Template(4, onto=nodes))
    array.save("before.npy")
    calls += [partial(array.save, "after.npy"), partial(array.load, "before.npy")]
MPI.Finalize()

for call in calls:
    print(call, flush=True)
    with pytest.raises(MPI.Exception, match=r"after MPI\.Finalize\(\)"):
        call()
assert os.listdir() == ["before.npy"]
for owner in owners:
    owner.active(array)
owners[0].zero_adjoints()
owners[0].clear()
