"""Communication as pure functions of some arrays, with their derivatives: what a framework binds."""

import logging
import sys
import threading
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from importlib.util import find_spec
from math import prod
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from ..binding import _core
from ..compat.world import world
from ..requests.errors import Error
from ..requests.lifetime import require_mpi, require_mpi_for

Shape = tuple[int, ...]
Arrays = Sequence[NDArray[Any]]

DIFFERENTIATED, TANGENT, REVERSE = "dtr"
"""The steps that lead from a call to a map. DIFFERENTIATED changes only its signature."""

_USER_DEFINED = 2
EVERY_RANK = (
    "Every rank must also differentiate and checkpoint the same calls. If a call's input is constant on some "
    "rank, pass join(input, parameters) there; if a rank's loss lacks a call's result, use join(loss, result)"
)


class Form(NamedTuple):
    """What is known of a tensor before it has values."""

    shape: Shape
    dtype: np.dtype[Any]

    @property
    def is_inexact(self) -> bool:
        return known_to_numpy(self.dtype).kind in "fc"

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


def known_to_numpy(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """float32 for bfloat16 and the other floats of ml_dtypes, which NumPy does not take for numbers."""
    return np.dtype(np.float32) if dtype.isbuiltin == _USER_DEFINED else dtype


class Communication(ABC):
    """One checked call. Its first `in_place` outputs are its first inputs, with some cells changed."""

    name: str
    inputs: list[Form]
    outputs: list[Form]
    in_place: int
    is_linear = True
    """Up to a constant. Otherwise the derivative first multiplies by the `weights`."""
    has_smooth_weights = False
    """Otherwise their own derivative is zero."""
    nbytes = 0
    """That its runners keep."""

    @abstractmethod
    def runner(self, map: "Map") -> "Runner": ...

    @cached_property
    def parts(self) -> list["Communication"]:
        """The calls that `weights` makes."""
        return []

    def weights(self, point: Any, run: Callable[[int, Any], Any], framework: Any) -> Any:
        """The derivative by this rank's cells. `run(k, tensor)` makes part k; `framework` is as NumPy."""
        raise NotImplementedError

    def changed(self) -> list[list[tuple[slice, ...]]] | None:
        """For each output, boxes of its last axes outside which it equals its input; None if unknown."""
        return None


class Map:
    """A communication, or what the `steps` derive from it. `vmap` adds the `stacked` axes in front.

    A derivative leaves integers out, and takes the number that its call gave.
    """

    def __init__(self, communication: Communication, steps: str = "", stacked: Shape = ()) -> None:
        self.communication, self.steps, self.stacked = communication, steps, stacked
        self.nbytes = communication.nbytes
        self.is_derivative = TANGENT in steps or REVERSE in steps
        self.is_reverse = steps.count(REVERSE) % 2 == 1
        self.needs_weights = not (communication.is_linear or self.is_derivative)
        forms = [self._kept(each) for each in (communication.inputs, communication.outputs)]
        self.takes, self.gives = forms[::-1] if self.is_reverse else forms
        self.in_place = len(self._kept(communication.inputs[: communication.in_place]))
        self._derived: dict[object, Map] = {}

    def _kept(self, forms: list[Form]) -> list[Form]:
        kept = [form for form in forms if form.is_inexact or not self.is_derivative]
        return [Form((*self.stacked, *shape), dtype) for shape, dtype in kept]

    def then(self, step: str) -> "Map":
        return self._derive(self.steps + step, self.stacked)

    def stacking(self, count: int) -> "Map":
        return self._derive(self.steps, (count, *self.stacked))

    def _derive(self, *key: Any) -> "Map":
        if key not in self._derived:
            self._derived[key] = Map(self.communication, *key)
        return self._derived[key]

    @cached_property
    def suits_gpu(self) -> bool:
        """Whether its runner can take buffers on a GPU. Otherwise they go through the host."""
        has_cupy = sys.modules.get("cupy") or find_spec("cupy")
        return bool(has_cupy) and all(dtype == known_to_numpy(dtype) for _, dtype in self.takes)

    @cached_property
    def parts(self) -> list["Map"]:
        return [Map(part, "", self.stacked) for part in self.communication.parts]

    @cached_property
    def runner(self) -> "Runner":
        return self.communication.runner(self)

    def __call__(self, arrays: Arrays, number: int = 0) -> tuple[list[NDArray[Any]], int]:
        """New arrays, and the number of the call."""
        inputs = [np.array(each, order="C") for each in arrays]
        outputs = inputs[: self.in_place] + [np.empty(*form) for form in self.gives[self.in_place :]]
        buffers = inputs + outputs
        return outputs, self.runner.run_at([each.ctypes.data for each in buffers], number, buffers)

    def __repr__(self) -> str:
        words = {DIFFERENTIATED: "differentiated ", TANGENT: "tangent of ", REVERSE: "reverse of "}
        return "".join(words[step] for step in self.steps[::-1]) + self.communication.name


class Runner(_core.Runner):
    """Runs one map. It must not keep that, whose buffers would then wait for the garbage collector."""

    def __init__(self, map: Map) -> None:
        sizes = tuple(form.nbytes for form in map.gives)
        super().__init__(len(map.takes), sizes, map.in_place, map.is_derivative)
        self.name, self.is_derivative, self._forms = repr(map), map.is_derivative, [*map.takes, *map.gives]
        self._has_steps = bool(map.steps)

    def run(self, buffers: Arrays, number: int) -> int:
        """As `run_at`, with outputs that have their first values. They may be on a GPU."""
        require_mpi(self.name)
        if world.thread_level() < MPI.THREAD_SERIALIZED and not world.is_main_thread():
            raise Error(
                MPI.ERR_OTHER,
                f"{self.name} runs on another thread, as JAX's programs and PyTorch's backward passes on a "
                "GPU may, but MPI was started below THREAD_SERIALIZED; set mpi4py.rc.thread_level to "
                "'multiple'",
            )
        try:
            return self._run(buffers, number) % _core.CALL_NUMBERS
        except Exception as error:
            self._advise(error)
            raise

    def _run(self, buffers: Arrays, number: int) -> int:
        raise NotImplementedError

    def _hold(self, buffers: Arrays, number: int, exchange: Any, error: BaseException) -> None:
        """After `error` has ended the wait for a round that C has started."""

    def _advise(self, error: BaseException) -> None:
        """For ranks that differ in their calls, or wait in vain."""
        if type(error) is ValueError and len(error.args) == 1:
            error.args = (f"{error}. {EVERY_RANK}",)
        elif self._has_steps and isinstance(error, TimeoutError | MPI.Exception):
            error.add_note(EVERY_RANK)

    def _run_at(
        self, addresses: list[int], number: int, owner: object, exchange: Any, error: BaseException | None
    ) -> int:
        buffers = [_array_at(*each, owner) for each in zip(addresses, self._forms, strict=True)]
        try:
            if error is None:
                return self.run(buffers, number)
            self._hold(buffers, number, exchange, error)
            self._advise(error)
            raise error
        except BaseException as raised:
            if owner is None and hasattr(raised, "request"):  # the buffers are about to go
                raised.request.Free()
                raised.add_note("But a compiled program cannot resume, so this rank has gone on without it.")
            raise

    def _spell_out(self, error: BaseException) -> str:
        text = "".join(traceback.format_exception_only(error))
        if sys._getframe().f_back is None:  # on a thread of XLA's, so the program may never see it
            logging.getLogger("middleware").error(text)
        return text


def checked_comm(comm: object) -> MPI.Intracomm:
    comm = MPI.COMM_WORLD if comm is None else comm
    if isinstance(comm, MPI.Intercomm) and comm:
        raise TypeError(f"comm={comm!r} is an intercommunicator: pass comm.Merge() instead")
    if not (isinstance(comm, MPI.Intracomm) and comm):
        raise TypeError(f"comm={comm!r}: pass a live intracommunicator, or None for MPI.COMM_WORLD")
    require_mpi_for(comm, "use of a communicator")
    return comm


def only_thread() -> int:
    """The one that may call MPI, which has just done so; or 0 for any."""
    return threading.get_ident() if world.thread_level() < MPI.THREAD_SERIALIZED else 0


def _array_at(address: int, form: Form, owner: object) -> NDArray[Any]:
    if 0 in form.shape:
        return np.empty(*form)
    typestr = f"|V{form.dtype.itemsize}"
    interface = {"version": 3, "data": (address, False), "typestr": typestr, "shape": form.shape}
    return np.asarray(SimpleNamespace(__array_interface__=interface, base=owner)).view(form.dtype)
