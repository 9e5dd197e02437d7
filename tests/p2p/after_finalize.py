"""A job that makes every call of ours on a communicator or a request after `MPI.Finalize()`."""

import inspect
import sys

from mpi4py import MPI

import middleware as mw

subjects = [mw.Request(), mw.Prequest(), mw.Grequest(), mw.Comm()]
natives = [MPI.Prequest(), MPI.Grequest()]
if sys.argv[1] == "used":
    comm = mw.Comm(MPI.COMM_WORLD)
    subjects += [comm, comm.Create_cart([1], [True]), comm.Recv_init(bytearray(1)), mw.Grequest.Start()]
    subjects += [
        comm.Psend_init(b"a", 1, 0),
        comm.Precv_init(bytearray(1), 1, 0, 0),
        comm.Improbe(MPI.PROC_NULL),
    ]
    subjects += [comm.Isend(b"", MPI.PROC_NULL), comm.Bsend_init(b"", 0), mw.when_all([])]
    mw.Attach_buffer(MPI.BUFFER_AUTOMATIC)
MPI.Finalize()

HARMLESS = "free", "fromhandle", "from_future"
VALUES = {"requests": natives[:1], "callback": print, "info": MPI.INFO_ENV}
calls = [(name, getattr(mw, name), []) for name in dir(mw) if name.endswith("_buffer")]
for subject in subjects:
    calls += [
        (name, getattr(subject, name), [])
        for name in dir(subject)
        if callable(getattr(type(subject), name, 0))
    ]
for cls, native in zip((mw.Prequest, mw.Grequest), natives, strict=True):
    calls += [
        (name, call, [native])
        for name, call in inspect.getmembers(cls, inspect.isfunction)
        if name in dir(native)
    ]
for name, call, first in calls:
    code = getattr(call, "__code__", None)
    if name[0] == "_" or name in HARMLESS or (code and code.co_filename.endswith(".pyx")):
        continue
    needed = [
        p.name for p in inspect.signature(call).parameters.values() if p.default is p.empty and p.kind < 2
    ]
    VALUES["partitions"] = [0] if name == "Pready_list" else 1
    print(call, flush=True)
    try:
        call(*[first[0] if each == "self" else VALUES.get(each, 0) for each in needed])
    except MPI.Exception as error:
        assert "after MPI.Finalize()" in str(error), error
    else:
        raise AssertionError(f"{name} did not raise")
for subject in subjects:
    subject.free()
