"""The calls that a function compiled by Numba may make.

Each takes the GIL and calls the very object that Python would, which is compiled itself. So errors, timeouts
and Ctrl-C are as in Python, and the machine code holds no address and can be cached.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.core.registry import cpu_target
from numba.extending import intrinsic, overload, overload_attribute, overload_method

from ..arrays.fields import reduce_shadow, reflect
from ..collectives.operators import LOCATING, LOGICAL, operator_name, require_kind
from ..collectives.reductions import reduction
from .numba_types import ArrayType, ObjectType, RequestType, object_in

_DTYPES = {types.Boolean: "?", types.Integer: "i8", types.Float: "f8", types.Complex: "c16"}
_NO_RESULT = "this rank is none of the array's nodes, so it gets no number; call the function within mw.task"


class _Emitter:
    """Writes the code of one call into Python."""

    def __init__(self, context: Any, builder: Any) -> None:
        self.context, self.builder, self.api = context, builder, context.get_python_api(builder)
        self._gil, self._owned = self.api.gil_ensure(), list[Any]()

    def leave_on_error(self, has_failed: Any) -> None:
        with self.builder.if_then(has_failed, likely=False):
            self.end()
            self.context.call_conv.return_exc(self.builder)

    def end(self) -> None:
        for each in self._owned:
            self.api.decref(each)
        self.api.gil_release(self._gil)

    def own(self, made: Any) -> Any:
        self.leave_on_error(cgutils.is_null(self.builder, made))
        self._owned.append(made)
        return made

    def c_call(self, name: str, returns: Any, *arguments: Any) -> Any:
        kind = ir.FunctionType(returns, [each.type for each in arguments])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, kind, name), arguments)

    def call(self, called: Any, *arguments: Any, is_method: bool = False) -> Any:
        """Of a function; or of the first argument's method, given by name."""
        vector = cgutils.alloca_once_value(self.builder, cgutils.pack_array(self.builder, arguments))
        first, count = (
            self.builder.bitcast(vector, self.api.pyobj.as_pointer()),
            cgutils.intp_t(len(arguments)),
        )
        name = "PyObject_VectorcallMethod" if is_method else "PyObject_Vectorcall"
        return self.own(self.c_call(name, self.api.pyobj, called, first, count, self.api.pyobj(None)))

    def once(self, make: Callable[[], Any]) -> Any:
        """An object that is made at the first call, and kept for good."""
        module = self.builder.module
        place = cgutils.add_global_variable(module, self.api.pyobj, module.get_unique_name("middleware"))
        place.linkage, place.initializer = "internal", self.api.pyobj(None)
        with self.builder.if_then(cgutils.is_null(self.builder, self.builder.load(place)), likely=False):
            self.builder.store(made := make(), place)
            self.leave_on_error(cgutils.is_null(self.builder, made))
        return self.builder.load(place)

    def text(self, text: str) -> Any:
        letters = self.context.insert_const_string(self.builder.module, text)
        return self.once(lambda: self.c_call("PyUnicode_InternFromString", self.api.pyobj, letters))

    def function(self, name: str) -> Any:
        package = self.text("middleware")
        module = self.once(lambda: self.c_call("PyImport_Import", self.api.pyobj, package))
        return self.once(lambda: self.api.object_getattr_string(module, name))

    def see_signals(self) -> None:
        """A compiled loop that never has to wait would otherwise not notice Ctrl-C."""
        self.leave_on_error(
            cgutils.is_not_null(self.builder, self.c_call("PyErr_CheckSignals", cgutils.int32_t))
        )

    def native(self, kind: Any, result: Any) -> Any:
        if kind == types.none:
            return self.context.get_dummy_value()
        with self.builder.if_then(
            self.builder.icmp_unsigned("==", result, self.api.borrow_none()), likely=False
        ):
            self.api.err_set_string("PyExc_TypeError", _NO_RESULT)
            self.leave_on_error(cgutils.true_bit)
        if isinstance(kind, types.BaseTuple):
            entries = [self.native(each, self.api.tuple_getitem(result, k)) for k, each in enumerate(kind)]
            return self.context.make_tuple(self.builder, kind, entries)
        if isinstance(kind, types.Integer):  # Numba's own way would cut off a fraction
            value = (self.api.long_as_longlong if kind.signed else self.api.long_as_ulonglong)(result)
        else:
            value = self.api.to_native_value(kind, result).value
        self.leave_on_error(self.api.c_api_error())
        return value


def _method_call(name: str, result: Any, kinds: Sequence[ObjectType]) -> tuple[Any, Callable[..., Any]]:
    def emit(context: Any, builder: Any, _: object, values: Sequence[Any]) -> Any:
        code = _Emitter(context, builder)
        code.see_signals()
        owner, *others = (object_in(context, builder, *each) for each in zip(kinds, values, strict=True))
        value = code.native(result, code.call(code.text(name), owner, *others, is_method=True))
        code.end()
        return value

    return result(*kinds), emit


def _add_method(owner: type, name: str, result_of: Callable[[Any], Any]) -> None:
    call = intrinsic(lambda _, self: _method_call(name, result_of(self), [self]))
    overload_method(owner, name)(lambda self: lambda self: call(self))


def _add_halo_method(name: str) -> None:
    call = intrinsic(lambda _, self: _method_call(name, types.none, [self]))

    def typed(
        self: Any,
        width: Any = None,
        periodic: Any = None,
        orthogonal: Any = None,
        async_id: Any = None,
        wall: Any = None,
    ) -> Any:
        options = {
            "width": width,
            "periodic": periodic,
            "orthogonal": orthogonal,
            "async_id": async_id,
            "wall": wall,
        }
        if given := [
            key for key, each in options.items() if each is not None and not isinstance(each, types.Omitted)
        ]:
            raise TypingError(
                f"{name}({given[0]}=) cannot be compiled: give periodic= and wall= when you make the array, "
                "or pass a request from mw.reflect_init, and call its Start and Wait"
            )
        return lambda self, width=None, periodic=None, orthogonal=None, async_id=None, wall=None: call(self)

    overload_method(ArrayType, name, strict=False)(typed)


def _add_halo_function(function: Callable[..., None]) -> None:
    def emit(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        code, (kinds,) = _Emitter(context, builder), signature.args
        code.see_signals()
        arrays = zip(kinds, cgutils.unpack_tuple(builder, values[0]), strict=True)
        arguments = [object_in(context, builder, *each) for each in arrays]
        code.call(code.function(function.__name__), *arguments)
        code.end()
        return context.get_dummy_value()

    def typed(*arrays: Any) -> Any:
        if not arrays or not all(isinstance(each, ArrayType) for each in arrays):
            raise TypingError(f"mw.{function.__name__}{arrays} cannot be compiled; pass only mw.Arrays")
        return lambda *arrays: call(arrays)

    call = intrinsic(lambda _, arrays: (types.none(arrays), emit))
    overload(function, strict=False)(typed)


def _widened(*cells: Any) -> Any:
    """The type of a sum of such numbers."""
    for kind, wide in (types.Complex, types.complex128), (types.Float, types.float64):
        if any(isinstance(each, kind) for each in cells):
            return wide
    return types.uint64 if all(each == types.uint64 for each in cells) else types.int64


def _total_of(name: str, *arrays: ArrayType) -> Any:
    cells, is_extreme = [array.views["padded"].dtype for array in arrays], name in ("min", "max")
    allowed = types.Boolean, types.Integer, types.Float, *([] if is_extreme else [types.Complex])
    if not all(isinstance(each, allowed) for each in cells):
        raise TypingError(f"{name} cannot be compiled for cells of {cells}; pass arrays of suitable numbers")
    return types.boolean if is_extreme and cells[0] == types.boolean else _widened(*cells)


@intrinsic
def _dot(_: object, self: ArrayType, other: ArrayType) -> Any:
    return _method_call("dot", _total_of("dot", self, other), [self, other])


def _typed_dot(self: ArrayType, other: Any) -> Any:
    if not isinstance(other, ArrayType):
        raise TypingError(f"dot: other is of type {other}; pass an mw.Array with the same template")
    return lambda self, other: _dot(self, other)


def _typed_local(self: ArrayType) -> Any:
    if "local" not in self.views:
        raise TypingError("local: this array's own cells lie in runs within its full shadow; use padded")
    return lambda self: self._local_view


def _reduced(kind: Any, name: str) -> Any:
    if isinstance(kind, types.BaseTuple) and not any(isinstance(each, types.BaseTuple) for each in kind):
        return types.BaseTuple.from_types([_reduced(each, name) for each in kind])
    code = next((code for family, code in _DTYPES.items() if isinstance(kind, family)), None)
    if code is None:
        raise TypingError(f"mw.reduction of a {kind} cannot be compiled; pass a number or a tuple of them")
    require_kind(name, np.dtype(code))
    return types.boolean if name in LOGICAL or (code == "?" and name in "&|^") else _widened(kind)


def _typed_reduction(
    value: Any, op: Any = "sum", on: Any = None, async_id: Any = None, location: Any = None
) -> Any:
    for key, each in {"on": on, "async_id": async_id, "location": location}.items():
        if each not in (None, types.none) and not isinstance(each, types.Omitted):
            raise TypingError(
                f"mw.reduction({key}=) cannot be compiled; call it from Python, or within mw.task"
            )
    spelled = op.value if isinstance(op, types.Omitted) else getattr(op, "literal_value", op)
    if not isinstance(spelled, str) or spelled in LOCATING:
        raise TypingError(f'mw.reduction(op={op}) cannot be compiled; pass a literal, such as "max"')
    try:
        result = _reduced(types.unliteral(value), name := operator_name(spelled))
    except (TypeError, ValueError) as error:
        raise TypingError(f"mw.reduction: {error}") from None

    def emit(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        code = _Emitter(context, builder)
        number = code.own(code.api.from_native_value(signature.args[0], values[0]))
        arguments = [number] if name == "sum" else [number, code.text(name)]
        found = code.native(result, code.call(code.function("reduction"), *arguments))  # it sees signals
        code.end()
        return found

    call = intrinsic(lambda _, given: (result(types.unliteral(given)), emit))
    return lambda value, op="sum", on=None, async_id=None, location=None: call(value)


_add_halo_method("reflect")
_add_halo_method("reduce_shadow")
_add_halo_function(reflect)
_add_halo_function(reduce_shadow)
for _name in "sum", "min", "max":
    _add_method(ArrayType, _name, partial(_total_of, _name))
_add_method(RequestType, "Start", lambda _: types.none)
_add_method(RequestType, "Wait", lambda _: types.boolean)
overload_method(ArrayType, "dot", strict=False)(_typed_dot)
overload_attribute(ArrayType, "local", strict=False)(_typed_local)
overload(reduction, strict=False, prefer_literal=True)(_typed_reduction)

# This may be loaded in the midst of a compilation, when that first looks up a name of ours.
cpu_target.typing_context.refresh()
cpu_target.target_context.refresh()
