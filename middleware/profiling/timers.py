"""Puts timers round the public calls that communicate, which without a profile have none."""

import inspect
import re
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import wraps
from math import prod
from typing import Any

import numpy as np
from mpi4py import MPI

from ..adjoint.active import value_of
from ..adjoint.exchange_runner import ExchangeRunner
from ..adjoint.maps import Runner
from ..adjoint.resuming import is_ours
from ..arrays.sections import ArraySection
from ..binding import _core
from ..onesided.coarrays import Image
from ..p2p.comm import Intercomm
from ..requests.list_calls import ListCalls
from ..requests.tracked import Tracked
from ..transfer.sparse_exchange import SparseExchange
from .recording import BytesOf, Function, Recorder

_LOCAL_FUNCTIONS = {"c_handle", "task", "when_all", "join_async", "Attach_buffer"}
_SIZED_FUNCTIONS = {"reduction", "bcast"}
_METHODS = {
    "Array": "__init__|from_local|expose|reflect|reduce_shadow|gather|scatter|take|put|"
    "sum|dot|min|max|save|load",
    "Coarray": "__init__|free",
    "Ghosts": "__init__",
    "Nodes": "__init__",
    "Series": "__init__|append|close",
    "Tangent": "__init__|on",
    "Tape": "__init__|on",
}
_MESSAGES = "(?i)(?!_).*(send|recv|probe|barrier|bcast|gather|scatter|alltoall|reduc|scan|flush).*"
_MAKERS_OF_COMMS = "__init__|Clone|Dup.*|Idup.*|Split.*|Sub|Merge|Create(_group|_cart|_intercomm|.*graph.*)?"
_WITH_DERIVATIVES = f"{_MESSAGES}|reflect.*|gmove.*|reverse"
_OTHER_CALLS_OF_REQUESTS = "(?i)(wait|test|get_status|pready|parrived).*"


def add_timers(recorder: Recorder, api: dict[str, Any]) -> None:
    """Replace the functions in `api`, which is a module's globals, and the methods of its classes."""
    for name, function in list(api.items()):
        home = str(getattr(function, "__module__", ""))
        is_public = inspect.isroutine(function) and home.startswith("middleware.") and name[0] != "_"
        if is_public and name not in _LOCAL_FUNCTIONS:
            api[name] = recorder.timed(function, name, _value_bytes if name in _SIZED_FUNCTIONS else None)
            setattr(sys.modules[home], name, api[name])  # where pickle and Numba look for it
    for name, methods in _METHODS.items():
        _time_methods(recorder, [api[name]], methods, name)
    _time_methods(recorder, [ArraySection], "gather|save|load", "ArraySection")
    _time_methods(recorder, [Image], "__[gs]etitem__", "Image", _selected_bytes)
    _time_methods(recorder, [Image], "atomic_.*|lock|unlock", "Image")
    comms = [*_family(api["Comm"]), Intercomm]
    _time_methods(recorder, comms, _MAKERS_OF_COMMS, "Comm")
    _time_methods(recorder, comms, _MESSAGES, "Comm", _first_buffer)
    for name in "Tape", "Tangent":
        _time_methods(recorder, [api[name]], _WITH_DERIVATIVES, name, _first_buffer)
    requests = {ListCalls, *_family(_core.Request), *_family(Tracked)}
    _time_methods(recorder, requests, "Start(all)?", "Request", _started_bytes, only_own=True)
    _time_methods(recorder, requests, _OTHER_CALLS_OF_REQUESTS, "Request", only_own=True)
    for name in "run_at", "run":  # on the host, also from binding/xla.c, and on a GPU
        setattr(Runner, name, recorder.timed(getattr(Runner, name), _name_of_map, _sent_bytes))
    record, run = api["Tape"].record, SparseExchange.run

    @wraps(record)
    def record_untimed(self: Any, function: Any, /, *args: Any, **kwargs: Any) -> None:
        is_users = callable(function) and not is_ours(function)
        record(self, recorder.untimed(function) if is_users else function, *args, **kwargs)

    def run_metered(self: SparseExchange, call: Any, packets: Any) -> Any:
        _core.add_to_meter(0.0, sum(map(len, packets.values())))
        return run(self, call, packets)

    api["Tape"].record = record_untimed
    setattr(SparseExchange, "run", run_metered)  # noqa: B010


def _family(cls: type) -> Iterator[type]:
    yield cls
    children: list[type] = type.__subclasses__(cls)
    for child in children:
        yield from _family(child)


def _time_methods(
    recorder: Recorder,
    classes: Iterable[type],
    pattern: str,
    owner: str,
    bytes_of: BytesOf | None = None,
    only_own: bool = False,
) -> None:
    members = [
        (cls, name, inspect.getattr_static(cls, name))
        for cls in classes
        for name in (vars(cls) if only_own else dir(cls))
        if re.fullmatch(pattern, name)
    ]
    for cls, name, member in members:
        is_unbound = isinstance(member, classmethod | staticmethod)
        function, measure = member.__func__ if is_unbound else member, bytes_of
        if not callable(function):
            continue
        if getattr(function, "__module__", None) == MPI.__name__:
            function = _all_waiting(function)
        if bytes_of is _first_buffer and name.endswith("_init"):
            measure = _note_bytes_of_partitions if name[0] == "P" else _note_bytes
        timed: Any = recorder.timed(function, owner if name == "__init__" else f"{owner}.{name}", measure)
        if is_unbound:
            timed = type(member)(timed)
        elif not hasattr(member, "__get__"):  # a compiled function, which takes no `self`
            timed = staticmethod(timed)
        setattr(cls, name, timed)


def _all_waiting(function: Function) -> Function:
    """MPI does not say how its own blocking calls spend their time."""

    @wraps(function)
    def waiting(*args: Any, **kwargs: Any) -> Any:
        began = time.perf_counter()
        try:
            return function(*args, **kwargs)
        finally:
            _core.add_to_meter(time.perf_counter() - began, 0)

    return waiting


def _has_count(buffer: object) -> bool:
    return isinstance(buffer, list | tuple) and len(buffer) > 1 and isinstance(buffer[1], int | np.integer)


def _size_of(given: Any) -> int:
    """Of a buffer as mpi4py takes it; else 0."""
    if isinstance(given, list | tuple) and given:
        if _has_count(given):
            datatype = given[-1]
            is_typed = isinstance(datatype, MPI.Datatype) and datatype
            return int(given[1]) * (datatype.size if is_typed else getattr(value_of(given[0]), "itemsize", 1))
        given = given[0]
    given = value_of(given)
    if isinstance(given, bytes | bytearray):
        return len(given)
    nbytes = getattr(given, "nbytes", 0)
    return nbytes if isinstance(nbytes, int) else 0


def _first_buffer(args: tuple[Any, ...], kwargs: dict[str, Any], _: object) -> int:
    return next(filter(None, map(_size_of, (*args, *kwargs.values()))), 0)


def _value_bytes(args: tuple[Any, ...], kwargs: dict[str, Any], _: object) -> int:
    value = args[0] if args else kwargs.get("value")
    parts = value if isinstance(value, tuple) else [value]
    return sum(
        _size_of(np.asarray(each) if isinstance(each, int | float | complex) else each) for each in parts
    )


def _name_of_map(runner: Runner) -> str:
    """The same in both frameworks, though JAX makes a reverse from a tangent."""
    return runner.name.replace("differentiated ", "").replace("reverse of tangent", "reverse")


def _sent_bytes(args: tuple[Any, ...], *_: object) -> int:
    runner: Runner = args[0]
    return 0 if isinstance(runner, ExchangeRunner) else runner._forms[0].nbytes


def _selected_bytes(args: tuple[Any, ...], *_: object) -> int:
    image: Image = args[0]
    return prod(image._select(args[1]).shape) * image._coarray.dtype.itemsize


def _note_bytes(args: tuple[Any, ...], kwargs: dict[str, Any], request: Any, times: int = 1) -> int:
    """An init moves nothing; each start does."""
    with suppress(AttributeError):  # one of mpi4py's own requests
        request._bytes_in_profile = times * _first_buffer(args, kwargs, None)
    return 0


def _note_bytes_of_partitions(args: tuple[Any, ...], kwargs: dict[str, Any], request: Any) -> int:
    """A count among its arguments is that of one partition."""
    given = {**dict(zip(("self", "buf", "partitions"), args, strict=False)), **kwargs}
    return _note_bytes(args, kwargs, request, given["partitions"] if _has_count(given["buf"]) else 1)


def _started_bytes(args: tuple[Any, ...], kwargs: dict[str, Any], _: object) -> int:
    given = next((each for each in (*args, *kwargs.values()) if not isinstance(each, type)), None)
    requests = given if isinstance(given, list | tuple) else [given]
    return sum(getattr(each, "_bytes_in_profile", 0) for each in requests)
