"""Every flag of the public API takes the same spellings, and is never just tested for truth."""

import inspect
from functools import partial

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from middleware.adjoint.functions import Functions
from middleware.onesided.coarrays import Image
from support.ndarray_functions import ndarray_functions

pytestmark = pytest.mark.mpi_ranks(1)
TRUE = [True, 1, np.True_, np.uint8(1), np.array(True)]
FALSE = [False, 0, np.False_, np.int64(0), np.array(False), None]
UNCLEAR = ["False", "", 2, -1, 0.5, {}, {False}, np.array(3), print]
UNCLEAR_SEQUENCES = [(), (False,), (False,) * 3, ("no", "no"), [(False, False)] * 2]


@pytest.fixture
def calls():
    """For each (owner, function, flag), a call that takes the flag and shows its effect."""
    u, lock, frameworks = mw.zeros((4, 4), shadow=1), mw.Coarray((), int), ndarray_functions()
    start = np.arange(36.0).reshape(6, 6)

    def halo(call):
        def run(**flag):
            u.padded = start
            if request := call(**{"periodic": True} | flag):
                with request:
                    request.Start()
                    if hasattr(request, "slabs"):
                        request.Pready(0)
                    request.Wait()
            return u.padded.tolist()

        return run

    def framework(call):
        return lambda **flag: call(start, u, **{"periodic": True} | flag).tolist()

    def try_lock(**flag):
        lock[0].lock(**flag)
        lock[0].unlock()

    on_several = "reflect", "reduce_shadow", "reflect_init", "reduce_shadow_init"
    halos = {
        **{(None, name): halo(partial(getattr(mw, name), u)) for name in on_several},
        (None, "partitioned_reflect_init"): halo(lambda **flag: mw.partitioned_reflect_init(u, 1, **flag)),
    }
    for name in "reflect", "reduce_shadow":
        halos["Array", name] = halo(getattr(u, name))
        halos["Functions", name] = framework(getattr(frameworks, name))
    for owner in mw.Tape(), mw.Tangent():
        kind, x = type(owner).__name__, owner.active(u)
        halos |= {(kind, name): halo(partial(getattr(owner, name), x)) for name in on_several}
        halos[kind, "partitioned_reflect_init"] = halo(partial(owner.partitioned_reflect_init, x, 1))
    found = {(*key, flag): call for key, call in halos.items() for flag in ("periodic", "orthogonal")}
    for owner in u, u.template:
        found[type(owner).__name__, "neighbors", "periodic"] = partial(owner.neighbors, 1)
        found[type(owner).__name__, "loop", "unbound"] = lambda o=owner, **flag: [*o.loop(expand=1, **flag)]
    for key, make in {
        (None, "zeros"): partial(mw.zeros, u.template),
        (None, "Array"): partial(mw.Array, u.template),
        ("Array", "from_local"): partial(mw.Array.from_local, start, 1),
    }.items():
        found[(*key, "periodic")] = lambda make=make, **flag: make(**flag).neighbors(1)
    found["Array", "from_local", "outer_shadow"] = lambda **flag: mw.Array.from_local(start, 1, **flag).shape
    found["Array", "indices", "padded"] = lambda **flag: u.indices(**flag)[0].size
    found["Template", "indices", "padded"] = found["Array", "indices", "padded"]
    found["Image", "lock", "blocking"] = try_lock
    found[None, "Comm", "local"] = lambda **flag: mw.Comm(MPI.COMM_SELF, **flag)._local
    yield found
    lock.free()


def flags_of(owner, name, function):
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return set()
    flags = [each for each in parameters if isinstance(each.default, bool) or each.name == "periodic"]
    return {(owner, name, each.name) for each in flags}


def test_no_flag_is_left_out(calls):
    found = set()
    for name, thing in {
        **{n: getattr(mw, n) for n in mw.__all__},
        "Image": Image,
        "Functions": Functions,
    }.items():
        found |= flags_of(None, name, thing)
        for method in dir(thing) if inspect.isclass(thing) else ():
            if not method.startswith("_") and not hasattr(MPI.Intracomm, method):  # those are as in mpi4py
                found |= flags_of(name, method, getattr(thing, method))
    between_ranks = {(owner, "reduction", "descending") for owner in (None, "Tape", "Tangent")}
    assert found == {*calls, *between_ranks}


def test_clear_spellings_agree_and_others_are_refused(calls):
    for key, call in calls.items():
        flag = key[-1]
        on, off = call(**{flag: True}), call(**{flag: False})
        assert on != off or flag == "blocking", key
        assert all(call(**{flag: value}) == on for value in TRUE), key
        assert all(call(**{flag: value}) == off for value in FALSE), key
        refused = UNCLEAR + UNCLEAR_SEQUENCES
        if flag in ("periodic", "unbound", "outer_shadow"):
            assert (call(**{flag: [1, 1]}), call(**{flag: np.zeros(2, bool)})) == (on, off), key
        else:
            refused += [(False, False)]
        for value in refused:
            with pytest.raises(
                (TypeError, ValueError), match=f"{flag}.*(True or False|one per axis)"
            ) as caught:
                call(**{flag: value})
            is_listed = key[0] == "Functions" and isinstance(value, np.ndarray)  # as a compiler sees it
            assert repr(value.tolist() if is_listed else value) in str(caught.value)


def test_each_axis_has_its_own_flag():
    t = mw.Template((4, 5, 6))
    assert [t.neighbors(axis, (False, True, False))[0] for axis in (0, 1)] == [MPI.PROC_NULL, 0]
    (box,) = t.loop(expand=1, unbound=(False, True, False)).boxes
    assert box.indices == (range(4), range(-1, 6), range(6))
    for unbound in (False, True), (False, False, True):  # for each range, or each axis
        (box,) = t.loop(2, range(5), range(6), expand=1, unbound=unbound).boxes
        assert box.indices == (range(2, 3), range(5), range(-1, 7))
