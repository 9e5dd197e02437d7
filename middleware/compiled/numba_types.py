"""Arrays and persistent requests as arguments of a function that Numba compiles."""

from typing import Any

import numpy as np
from numba import typeof, types
from numba.core import cgutils
from numba.extending import (
    NativeValue,
    box,
    lower_setattr_generic,
    make_attribute_wrapper,
    models,
    register_model,
    typeof_impl,
    unbox,
)

from ..arrays.array import Array
from ..requests.request import Prequest


class ObjectType(types.Type):
    """Keeps a Python object alive, and has its ndarray attributes as `views`."""

    def __init__(self, name: str, views: dict[str, Any]) -> None:
        self.views = views
        super().__init__(f"{name}({', '.join(f'{key}={each}' for key, each in views.items())})")


class ArrayType(ObjectType):
    pass


class RequestType(ObjectType):
    pass


@typeof_impl.register(Array)
def _type_of_array(array: Array, _: object) -> ArrayType:
    """Numba looks for that attribute first, so later calls do not come here."""
    if "_numba_type_" not in vars(array):
        if not isinstance(array.padded, np.ndarray):
            raise TypeError(
                f"{array} is on {array.device}, where numba.njit cannot reach it; call it from Python"
            )
        views = {"padded": array.padded} | ({} if array._local is None else {"local": array.local})
        vars(array)["_numba_type_"] = ArrayType(
            "mw.Array", {name: typeof(each) for name, each in views.items()}
        )
    found: ArrayType = vars(array)["_numba_type_"]
    return found


typeof_impl.register(Prequest)(lambda *_: RequestType("mw.Prequest", {}))


class _Model(models.StructModel):
    def __init__(self, manager: Any, kind: ObjectType) -> None:
        super().__init__(manager, kind, [("owner", types.MemInfoPointer(types.voidptr)), *kind.views.items()])


def object_in(context: Any, builder: Any, kind: ObjectType, value: Any) -> Any:
    """A borrowed reference."""
    owner = cgutils.create_struct_proxy(kind)(context, builder, value=value).owner
    return builder.bitcast(context.nrt.meminfo_data(builder, owner), context.get_value_type(types.pyobject))


def _unboxed(kind: ObjectType, given: Any, c: Any) -> Any:
    native = cgutils.create_struct_proxy(kind)(c.context, c.builder)
    owner = c.pyapi.nrt_meminfo_new_from_pyobject(c.builder.bitcast(given, cgutils.voidptr_t), given)
    native.owner = c.builder.bitcast(owner, native.owner.type)
    for name, view_type in kind.views.items():
        view = c.pyapi.object_getattr_string(given, name)
        with c.builder.if_then(cgutils.is_not_null(c.builder, view)):
            setattr(native, name, c.unbox(view_type, view).value)
            c.pyapi.decref(view)
    return NativeValue(native._getvalue(), is_error=c.pyapi.c_api_error())


def _boxed(kind: ObjectType, value: Any, c: Any) -> Any:
    c.pyapi.incref(found := object_in(c.context, c.builder, kind, value))
    c.context.nrt.decref(c.builder, kind, value)
    return found


for _class in ArrayType, RequestType:
    register_model(_class)(_Model)
    unbox(_class)(_unboxed)
    box(_class)(_boxed)


def _store(cells: Any, values: Any) -> None:
    """After `u.local += 1`, the values are the cells themselves."""
    if (values.ctypes.data, values.shape, values.strides) != (cells.ctypes.data, cells.shape, cells.strides):
        cells[...] = values


@lower_setattr_generic(ArrayType)
def _assigned(context: Any, builder: Any, signature: Any, values: Any, name: str) -> None:
    kind, given = signature.args
    cells = getattr(cgutils.create_struct_proxy(kind)(context, builder, value=values[0]), name)
    context.compile_internal(builder, _store, types.none(kind.views[name], given), [cells, values[1]])


make_attribute_wrapper(ArrayType, "padded", "padded")
make_attribute_wrapper(ArrayType, "local", "_local_view")
