"""Each member of mpi4py's request classes, called in the same way on mpi4py's and on ours."""

import copy
import inspect
import pickle
from functools import partial
from itertools import product

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from support.requests import HAS_PERSISTENT_COLLECTIVES, envelope, outcome, raises_mpi

pytestmark = pytest.mark.mpi_ranks(1)

CLASSES = "Request", "Prequest", "Grequest"
MEMBERS = [(kind, name) for kind in CLASSES for name in dir(getattr(MPI, kind)) if name[0] != "_"]


def receive(library, comm):
    request = comm.Irecv(np.zeros(2), 0, 1)
    return request, lambda: comm.Ssend(np.ones(2), 0, 1)


def receive_of_an_object(library, comm):
    return comm.irecv(source=0, tag=2), lambda: comm.ssend("object", 0, 2)


def plain_receive(library, comm):
    return receive_of_an_object(library, MPI.Intracomm(comm))


def persistent(library, comm):
    request = comm.Recv_init(np.zeros(2), 0, 3)
    request.Start()
    return request, lambda: comm.Ssend(np.ones(2), 0, 3)


def plain_persistent(library, comm):
    return persistent(library, MPI.Intracomm(comm))


def generalized(library, comm):
    def query(status):
        status.source, status.tag = 0, 4

    request = library.Grequest.Start(query)
    return request, lambda: library.Grequest.Complete(request)


def plain_generalized(library, comm):
    return generalized(MPI, comm)


MAKERS = {
    "Request": [receive, receive_of_an_object, plain_receive],
    "Prequest": [persistent, plain_persistent],
    "Grequest": [generalized, plain_generalized],
}
MAKERS["Request"] += MAKERS["Prequest"] + MAKERS["Grequest"]


def bound(cls, request):
    return request, lambda name: getattr(request, name)


def unbound(cls, request):
    def member(name):
        found = getattr(cls, name)
        is_method = callable(found) and "self" in inspect.signature(found).parameters
        return (lambda *args, **kwargs: found(request, *args, **kwargs)) if is_method else found

    return request, member


def of_a_copy(cls, request):
    return bound(cls, cls(request=request))


def of_a_subclass(cls, request):
    class Theirs(cls):
        def __init__(self, request=None):
            self.waits = 0

        def Wait(self, status=None):
            self.waits += 1
            return cls.Wait(self, status)

    return bound(cls, Theirs(request))


# A case gets the member, the request, what makes that over, and its class. It returns what a program sees.


def one(member, request, end, cls):
    end()
    return member(status=(status := MPI.Status())), envelope(status)


def any_of(member, request, end, cls):
    end()
    return member(requests=[cls(), request, cls()], status=(status := MPI.Status())), envelope(status)


def several(member, request, end, cls):
    end()
    return member(requests=[request], statuses=(statuses := [])), envelope(statuses[0])


def free(member, request, end, cls):
    end()
    return member(), bool(request)


def cancel(member, request, end, cls):
    result, status = member(), MPI.Status()
    if "generalized" in end.__qualname__:
        end()
    return result, request.Wait(status), status.cancelled


def start(member, request, end, cls, *lists):
    if cls.__name__ == "Grequest":
        end()
        made = member(query_fn=None, free_fn=(log := []).append, cancel_fn=None, args=("freed",), kwargs={})
        return isinstance(made, cls), made.Test(), made.Complete(), made.Wait(), log
    end()
    return request.Wait(), member(*lists), request.Test(), end(), request.Wait()


def complete(member, request, end, cls):
    return request.Test(), member(), request.wait()


def round_trip(export, restore):
    def case(member, request, end, cls):
        """A generalized request of ours has no handle, so `test_handles` has that."""
        end()
        if not hasattr(request, "handle"):
            return True, True, True
        value = getattr(request, export)
        native = getattr(cls, restore)(value() if callable(value) else value)
        return isinstance(native, cls), native.handle == request.handle, native.Get_status()

    return case


CASES = {
    **dict.fromkeys(["wait", "test", "get_status"], one),
    **dict.fromkeys(["waitany", "testany", "get_status_any"], any_of),
    **dict.fromkeys(["waitall", "testall", "get_status_all"], several),
    **dict.fromkeys(["waitsome", "testsome", "get_status_some"], several),
    **dict.fromkeys(["handle", "fromhandle"], round_trip("handle", "fromhandle")),
    **dict.fromkeys(["py2f", "f2py"], round_trip("py2f", "f2py")),
    **dict.fromkeys(["toint", "fromint"], round_trip("toint", "fromint")),
    "free": free,
    "cancel": cancel,
    "start": start,
    "startall": lambda member, request, end, cls: start(member, request, end, cls, [request]),
    "complete": complete,
}
PARTITIONED = {"Pready": [1], "Pready_range": [1, 1], "Pready_list": [[1]], "Parrived": [1]}


def run(library, comm, kind, name, make, reach):
    cls = getattr(library, kind)
    request, end = make(library, comm)
    assert isinstance(request, cls)
    held, member = reach(cls, request)
    seen = CASES[name.lower()](None if name == "handle" else member(name), held, end, cls), bool(held)
    held.Wait()
    held.free()
    return seen


@pytest.mark.parametrize(("kind", "name"), [each for each in MEMBERS if each[1] not in PARTITIONED])
def test_a_member_behaves_as_in_mpi4py(comm, kind, name):
    # Open MPI lacks the list forms of Get_status, which are then held to what the tests give.
    is_list_peek = name.lower().startswith("get_status_")
    lacking = is_list_peek and outcome(MPI.Request.Get_status_all, []) == "NotImplementedError"
    for make in MAKERS[kind]:
        for reach in bound, unbound, of_a_copy, of_a_subclass:
            if make.__name__.startswith("plain") and reach is bound:
                continue  # nothing of ours takes part
            model = "Test" + name[len("get_status_") :] if lacking else name
            expected = run(MPI, MPI.Intracomm(comm), kind, model, make, reach)
            seen = run(mw, comm, kind, name, make, reach)
            assert seen == ((expected[0], True) if lacking else expected), (make.__name__, reach.__name__)


@pytest.mark.parametrize(("kind", "name"), MEMBERS)
def test_a_member_takes_the_arguments_of_mpi4py(kind, name):
    theirs, ours = (getattr(getattr(library, kind), name) for library in (MPI, mw))
    if callable(theirs):
        expected, seen = ([*inspect.signature(each).parameters.values()] for each in (theirs, ours))
        assert [(p.name, p.default) for p in seen[: len(expected)]] == [(p.name, p.default) for p in expected]


@pytest.mark.parametrize("name", PARTITIONED)
@pytest.mark.parametrize("reach", [bound, unbound, of_a_copy, of_a_subclass])
def test_partitions(comm, name, reach):
    """No MPI is an oracle for these."""
    received = np.zeros(2)
    with comm.Psend_init(np.ones(2), 2, 0) as send, comm.Precv_init(received, 2, 0, 0) as receive:
        mw.Prequest.Startall([receive, send])
        send.Pready(0)
        member = reach(mw.Prequest, receive if name == "Parrived" else send)[1](name)
        assert not member(*PARTITIONED[name])
        if name == "Parrived":
            send.Pready(1)
            while not member(1):
                pass
        mw.Request.Waitall([receive, send])
    assert received.all()


@pytest.mark.parametrize("kind", CLASSES)
def test_null_requests_and_the_special_methods(comm, kind):
    def observe(library, comm):
        cls = getattr(library, kind)
        null, (live, end) = cls(), MAKERS[kind][0](library, comm)
        calls = ["Wait", "wait", "Test", "test", "Get_status", "free", "Free", "Cancel", "py2f"]
        seen = [outcome(getattr(null, name)) for name in calls] + [null.handle]
        for each in null, live, cls(live), cls(None), cls(MPI.REQUEST_NULL), MPI.REQUEST_NULL:
            seen += [bool(each), each == live, live == each, each != live, each == null, each != null]
            seen += [each == 0, outcome(lambda: each < live)]  # noqa: B023
        for each in null, live:
            seen += [outcome(lambda: bool(pickle.loads(pickle.dumps(each))))]  # noqa: B023
            seen += [outcome(lambda: copy.copy(each) == each)]  # noqa: B023
        seen += [outcome(cls, 3), outcome(cls.Wait, live, 3)]
        for other in CLASSES:
            seen += [isinstance(live, getattr(library, other)), issubclass(cls, getattr(library, other))]
            seen += [outcome(lambda: bool(getattr(library, other)(live)))]  # noqa: B023
        end()
        live.Wait()
        live.free()
        return seen

    assert observe(mw, comm) == observe(MPI, MPI.Intracomm(comm))


def test_every_request_is_an_instance_and_takes_unbound_calls(comm):
    u = mw.zeros(4, shadow=1)
    once = [comm.Isend(b"", MPI.PROC_NULL), comm.Ibarrier(), comm.Iflush_buffer(), mw.when_all([])]
    repeated = [mw.reflect_init(u, periodic=True), comm.Bsend_init(b"", MPI.PROC_NULL)]
    repeated += [comm.Barrier_init()] if HAS_PERSISTENT_COLLECTIVES else []
    for request in once + repeated:
        assert isinstance(request, mw.Request) and not isinstance(request, mw.Grequest)
        assert isinstance(request, mw.Prequest) == any(request is each for each in repeated)
    for request in repeated:
        mw.Prequest.Start(request)
        assert mw.Request.Wait(request)
    repeated[-1].Startall(repeated)
    once[0].Waitall(once + repeated)
    for request in repeated:
        mw.Request.Free(request)
    assert not any(once + repeated)
    with pytest.raises(TypeError, match="self=3"):
        mw.Request.Wait(3)


def test_a_copy_serves_where_its_original_does(comm):
    original, log = mw.Grequest.Start(), []
    second = mw.Request(original)
    second.add_done_callback(log.append)
    mw.join_async(3, second)
    assert {second, original} == {original} and "Grequest" in str(second) and not mw.test_async(3)
    original.complete("value")
    assert mw.when_all([second]).wait() == ["value"] and log[0] is second and not second
    mw.wait_async(3)


def test_handles(comm):
    received = np.zeros(1)
    with comm.Recv_init(received, MPI.ANY_SOURCE) as request:
        native = MPI.Prequest.fromhandle(request.handle)
        waits = native.Wait, request.Wait, partial(mw.Request.Waitany, [request])
        for round, (starter, wait) in enumerate(product([native, request], waits)):
            starter.Start()
            assert round % 2 or not request.Test()
            comm.Send(np.full(1, float(round)), 0, round)
            wait(status := MPI.Status())
            assert envelope(status) == (0, round, 8) and received == round
            assert request.Wait() and request.handle == native.handle
    assert request.handle == MPI.REQUEST_NULL.handle
    unknown_to_mpi = mw.Grequest.Start()
    with raises_mpi(MPI.ERR_REQUEST, "MPI does not know"):
        unknown_to_mpi.py2f()
    assert not hasattr(unknown_to_mpi, "handle")
    unknown_to_mpi.Complete()
    unknown_to_mpi.Wait()
