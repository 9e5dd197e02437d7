"""Each member of mpi4py's communicators is either its own code, or does here what it does there."""

import inspect
import pickle
from contextlib import contextmanager

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from support.requests import envelope, outcome, payload, ring

pytestmark = pytest.mark.mpi_ranks(1, 3)

KINDS = {
    "Intracomm": lambda comm: comm.Dup(),
    "Cartcomm": lambda comm: comm.Create_cart([comm.size]),
    "Graphcomm": lambda comm: comm.Create_graph(range(1, comm.size + 1), range(comm.size)),
    "Distgraphcomm": lambda comm: comm.Create_dist_graph_adjacent(*([each] for each in ring(comm))),
}

# These give what is no intracommunicator of our ranks, or what cannot be wrapped without the other ranks.
UNWRAPPED = {"Create_intercomm", "Spawn", "Spawn_multiple", "Accept", "Connect", "Get_parent", "Join"}
UNWRAPPED |= {"Ishrink", "fromhandle", "f2py", "fromint"}


def finish(request):
    """What a program sees of one round."""
    if request is None:
        return None
    if is_persistent := isinstance(request, mw.Prequest):
        request.Start()
    seen = isinstance(request, mw.Request), is_persistent, request.wait(), bool(request)
    request.free()
    return seen


@contextmanager
def attached(comm):
    library = mw if isinstance(comm, mw.Comm) else MPI
    library.Attach_buffer(bytearray(1 << 16))
    yield
    library.Detach_buffer()


def send(call, name, comm):
    left, right = ring(comm)
    plain, received = MPI.Intracomm(comm), np.zeros(2)
    request = plain.irecv(source=left, tag=5) if name.islower() else plain.Irecv(received, left, 5)
    comm.Barrier()
    with attached(comm):
        data = {"obj" if name.islower() else "buf": payload(comm.rank, 2)}
        return finish(call(**data, dest=right, tag=5)), str(request.wait()), received.tolist()


def receive(call, name, comm):
    left, right = ring(comm)
    plain, received, status = MPI.Intracomm(comm), np.zeros(2), MPI.Status()
    request = (plain.isend if name.islower() else plain.Isend)(payload(comm.rank, 2), right, 5)
    if "probe" in name:
        comm.Probe(left, 5)
        message = call(source=left, tag=5, status=status)
        seen = finish(message.irecv() if name.islower() else message.Irecv(buf=received))
    else:
        seen = finish(call(buf=None if name.islower() else received, source=left, tag=5))
    return str(seen), request.Wait(), received.tolist(), envelope(status)


def swap(call, name, comm):
    left, right = ring(comm)
    sent, received = payload(comm.rank, 2), np.zeros(2)
    buffers = {"buf": sent} if "replace" in name else {"sendbuf": sent, "recvbuf": received}
    seen = finish(call(**buffers, dest=right, sendtag=1, source=left, recvtag=1))
    return seen, sent.tolist(), received.tolist()


def collective(call, name, comm):
    word = name.lower().removesuffix("_init").removeprefix("i")
    sources, targets = comm.degrees if "neighbor" in word else (comm.size, comm.size)
    sent = payload(comm.rank, targets if "scatter" in word or "alltoall" in word else 1)
    received = np.zeros(sources if "gather" in word or "alltoall" in word else 1)
    if name.islower():
        return tuple(call(sendobj=sent.tolist()))
    buffers = {"sendbuf": sent, "recvbuf": received}
    if word.endswith("w"):
        buffers = {
            key: [a, [1] * len(a), range(0, a.nbytes, 8), [MPI.DOUBLE] * len(a)] for key, a in buffers.items()
        }
    flag = np.array([comm.rank | 4], "i")
    special = {"barrier": {}, "bcast": {"buf": sent}, "agree": {"flag": flag}}
    special["reduce_scatter"] = {**buffers, "recvcounts": [1] * comm.size}
    seen = finish(call(**special.get(word, buffers)))
    return seen, sent.tolist(), None if "exscan" in word and not comm.rank else received.tolist(), flag[0]


def make(call, name, comm):
    size, ends = comm.size, [[each] for each in ring(comm)]
    arguments = {
        **dict.fromkeys(["Dup_with_info", "Idup_with_info"], (MPI.INFO_ENV,)),
        **dict.fromkeys(["Create", "Create_group", "Create_from_group"], (comm.group,)),
        "Split": (comm.rank % 2, -comm.rank),
        "Split_type": (MPI.COMM_TYPE_SHARED,),
        "Create_cart": ([size], [True]),
        "Create_graph": (range(1, size + 1), range(size)),
        "Create_dist_graph": ([comm.rank], [1], ends[1]),
        "Create_dist_graph_adjacent": ends,
        "Sub": ([False],),
    }
    made, request = call(*arguments.get(name, ())), None
    if name.startswith("Idup"):
        made, request = made
    seen = finish(request), made.rank, made.size, made.topology, made.allreduce(1)
    assert isinstance(made, mw.Comm) or not isinstance(comm, mw.Comm)
    made.Free()
    arguments["Create"][0].Free()
    return seen


def free(call, name, comm):
    return call(), bool(comm)


def buffer_call(call, name, comm):
    room = bytearray(1000)
    seen = [call(buf=room) if name == "Attach_buffer" else comm.Attach_buffer(room)]
    comm.Bsend(b"a", comm.rank)
    comm.Recv(bytearray(1), comm.rank)
    if "lush" in name:
        seen.append(finish(call()))
    return seen, (call if name == "Detach_buffer" else comm.Detach_buffer)() is room


def partitioned(call, name, comm):
    """No MPI is an oracle for their data."""
    request = call(
        buf=np.zeros(2), partitions=2, tag=1, **{"dest" if "send" in name else "source": comm.rank}
    )
    other = (comm.Precv_init if "send" in name else comm.Psend_init)(np.zeros(2), 2, comm.rank, 1)
    sender = request if "send" in name else other
    mw.Prequest.Startall([request, other])
    sender.Pready_list([0, 1])
    return mw.Request.Waitall([request, other]), request.Free(), other.Free()


COLLECTIVES = "barrier", "bcast", "gather", "scatter", "alltoall", "reduce", "scan", "agree"
CASES = [
    (("psend_init", "precv_init"), partitioned),
    (("sendrecv",), swap),
    (("send",), send),
    (("recv", "probe"), receive),
    (("_buffer",), buffer_call),
    (COLLECTIVES, collective),
    (("dup", "clone", "split", "create", "sub", "shrink"), make),
    (("free", "disconnect"), free),
]


def is_inherited(ours, theirs, name):
    return inspect.getattr_static(ours, name) is inspect.getattr_static(theirs, name)


def members(kind):
    """Those of `Intracomm` are tried once, except where a topology changes the result."""
    names = [name for name in dir(getattr(MPI, kind)) if name[0] != "_"]
    if kind == "Intracomm":
        return names
    return [name for name in names if not hasattr(MPI.Intracomm, name) or name in ("Dup", "Idup", "Clone")]


@pytest.mark.parametrize("kind", KINDS)
def test_every_member_behaves_as_in_mpi4py(comm, kind):
    plain, wrapped = KINDS[kind](MPI.Intracomm(comm)), KINDS[kind](comm)
    theirs, ours = type(plain), type(wrapped)
    assert theirs is getattr(MPI, kind) and isinstance(wrapped, theirs)
    for name in members(kind):
        native = getattr(theirs, name)
        if is_inherited(ours, theirs, name):
            result = inspect.signature(native).return_annotation if callable(native) else ""
            gives_ours = any(word in str(result).lower() for word in ("request", "comm", "self", "message"))
            assert gives_ours == (name in UNWRAPPED), f"{name} needs a wrapper"
            continue
        parameters = [list(inspect.signature(each).parameters) for each in (native, getattr(ours, name))]
        assert parameters[0] == parameters[1], name
        case = next(case for words, case in CASES if any(word in name.lower() for word in words))

        def run(cls, on, name=name, case=case):
            target = on.Dup() if case is free else on
            member = getattr(target if cls is None else cls, name)
            first = [target] if "self" in inspect.signature(member).parameters else []
            return outcome(case, lambda *args, **kwargs: member(*first, *args, **kwargs), name, target)

        # MPI's own partitioned calls may hang.
        expected = "NotImplementedError" if case is partitioned else run(None, plain)
        seen = run(None, wrapped)
        assert run(ours, wrapped) == seen, name
        if expected == "NotImplementedError":  # this MPI lacks it; ours may work
            assert seen == expected or isinstance(seen, tuple), name
        else:
            assert isinstance(expected, tuple) and seen == run(ours, plain) == expected, name
    plain.Free()
    wrapped.Free()


def test_the_special_methods():
    world = mw.Comm(MPI.COMM_WORLD)
    assert pickle.loads(pickle.dumps(world)) == world == MPI.COMM_WORLD != mw.Comm()
    assert mw.Comm.fromhandle(world.handle) == mw.Comm.f2py(world.py2f()) == world
    with pytest.raises(TypeError, match="self=3"):
        mw.Comm.Send_init(3, b"", 0)


def test_a_library_that_checks_the_name_of_the_type_takes_an_unwrapped_communicator(comm):
    unwrapped = MPI.Intracomm(comm)
    assert type(unwrapped).__module__ == "mpi4py.MPI" and unwrapped.handle == comm.handle  # as petsc4py does
