"""Communication that JAX compiles and differentiates.

Every call is an effect that is neither dropped, moved nor repeated, so it has the same place on every rank.
A call gives its number as a last result, and its derivatives take that as a last operand. The number is
a float that depends on the call's inputs. So an outer transformation which reaches the call also reaches its
derivatives, even on a rank whose adjoint is a constant zero.
"""

import atexit
import warnings
from collections.abc import Sequence
from functools import cache, partial
from importlib import import_module
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .adjoint.functions import Functions, nothing_of
from .adjoint.maps import DIFFERENTIATED, REVERSE, TANGENT, Map
from .adjoint.spelling import map_of
from .binding import _core
from .compat import jax_lowering
from .compat.jax_effect import EFFECTS, Halves, save_in_checkpoints
from .gpu.devices import address_of, assign, load_cupy, to_host
from .gpu.streams import current_device
from .requests.engine import engine
from .requests.settings import profile_settings
from .requests.shutdown import Stage

__all__ = ["allreduce", "gmove", "join", "reduce_shadow", "reflect", "sendrecv"]

_TARGET = "middleware"
_NO_NUMBER = np.float32(0)
_LEAST_FLOAT_BITS = {"allreduce": 32, "sendrecv": 8}
"""That C can take in these calls. Exchanges add those of 16 bits."""

_communicate = Primitive("middleware")
_communicate.multiple_results = True


class _Jax:
    def is_tensor(self, value: object) -> bool:
        return isinstance(value, jax.Array)

    def tensor(self, name: str, value: object) -> Any:
        if not isinstance(value, jax.Array | np.ndarray | np.generic | int | float | complex):
            raise TypeError(f"{name} is of type {type(value).__name__}; pass a jax.Array")
        tensor = value if isinstance(value, jax.Array) else jnp.asarray(value)
        if not isinstance(tensor.dtype, np.dtype):
            raise TypeError(
                f"{name} has dtype {tensor.dtype}; pass plain numbers, as from jax.random.key_data"
            )
        return tensor

    def cast(self, value: Any, like: Any) -> Any:
        return value.astype(like.dtype)

    def is_inexact(self, tensor: Any) -> bool:
        return bool(jnp.issubdtype(tensor.dtype, jnp.inexact))

    def flatten(self, tree: object) -> tuple[list[str], list[Any], Any]:
        pairs, structure = jax.tree.flatten_with_path(tree, is_leaf=lambda _: tree is None)
        return [jax.tree_util.keystr(path) for path, _ in pairs], [leaf for _, leaf in pairs], structure

    def call(self, words: list[Any], tensors: list[Any]) -> list[Any]:
        map = map_of(words, partial(_carried, _LEAST_FLOAT_BITS.get(words[0], 16)))
        inputs = [_as(each, form.dtype) for each, form in zip(tensors, map.takes, strict=True)]
        results = _communicate.bind(*inputs, map=map)[:-1]
        return [_as(result, given.dtype) for result, given in zip(results, tensors, strict=False)]


def _carried(least_float_bits: int, dtype: np.dtype[Any]) -> np.dtype[Any]:
    """XLA packs several cells of the narrowest types into a byte."""
    wider, least = (np.float32, least_float_bits) if jnp.issubdtype(dtype, jnp.inexact) else (np.int8, 8)
    return dtype if dtype.kind == "b" or jax.dtypes.itemsize_bits(dtype) >= least else np.dtype(wider)


def _as(tensor: Any, dtype: np.dtype[Any]) -> Any:
    return tensor if tensor.dtype == dtype else tensor.astype(dtype)


def _on_host(map: Map, *operands: Any) -> list[Any]:
    if map.is_derivative:
        return map(operands[:-1], int(operands[-1]))[0]
    results, number = map(operands)
    return [*results, np.float32(number)]


def _on_gpu(map: Map, execution: Any, operands: Sequence[Any], results: Sequence[Any]) -> None:
    """As `binding/xla.c`, on XLA's stream."""
    cupy = load_cupy()
    with (
        current_device(device := operands[0].__dlpack_device__()[1]),
        cupy.cuda.ExternalStream(execution.stream, device),
    ):
        inputs, outputs = ([cupy.asarray(each) for each in side] for side in (operands, results))
        number = int(to_host(inputs.pop())) if map.is_derivative else 0
        for k, output in enumerate(outputs):
            if k >= map.in_place:
                assign(output, 0)
            elif address_of(output) != address_of(inputs[k]):
                assign(output, inputs[k])
        number = map.runner.run(inputs + outputs[: len(map.gives)], number)
        if not map.is_derivative:
            assign(outputs[-1], number)


def _is_on_one_gpu(tensor: Any) -> bool:
    devices = tensor.devices() if isinstance(tensor, jax.Array) else ()
    return len(devices) == 1 and all(each.platform == "gpu" for each in devices)


def _run_now(*operands: Any, map: Map) -> Any:
    if _is_on_one_gpu(operands[0]) and map.suits_gpu:
        return jax_lowering.compiled_call(_communicate, *operands, map=map)
    jax.effects_barrier()
    # On the tensor's own device, not JAX's first, which this rank may not be using.
    first = operands[0]
    device = first.device if getattr(first, "committed", False) and len(first.devices()) == 1 else None
    return jax.device_put(_on_host(map, *operands), device)


@cache
def _has_handler() -> bool:
    try:
        jax.ffi.register_ffi_target(_TARGET, _core.xla_handler)
        with jax.ensure_compile_time_eval(), jax.default_device(jax.local_devices(backend="cpu")[0]):
            jax.ffi.ffi_call(_TARGET, jax.ShapeDtypeStruct((), np.int32))(
                runner=np.uint64(0)
            ).block_until_ready()
    except (RuntimeError, TypeError, ValueError) as error:
        warnings.warn(
            f"JAX {jax.__version__} rejects the compiled handler ({error}), so each call goes through "
            "Python, which is slower; upgrade mpi4py-middleware, or install an earlier JAX",
            RuntimeWarning,
            stacklevel=1,
        )
        return False
    return True


def _lower_for_cpu(context: Any, *operands: Any, map: Map) -> Any:
    if jax_lowering.is_sharded(context) or not _has_handler():
        return _lower_to_callback(context, *operands, map=map)
    return jax_lowering.custom_call(context, _TARGET, operands, map.in_place, map.runner)


def _lower_for_cuda(context: Any, *operands: Any, map: Map) -> Any:
    if jax_lowering.is_sharded(context) or not map.suits_gpu:
        return _lower_to_callback(context, *operands, map=map)
    return jax_lowering.buffer_call(context, "gpu", operands, map.in_place, partial(_on_gpu, map))


def _lower_to_callback(context: Any, *operands: Any, map: Map) -> Any:
    forms = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in context.avals_out]
    return mlir.lower_fun(partial(io_callback, partial(_on_host, map), forms, ordered=True))(
        context, *operands
    )


def _abstract(*_: Any, map: Map) -> Any:
    forms = [*map.gives, *[((), _NO_NUMBER.dtype)] * (not map.is_derivative)]
    return [jax.core.ShapedArray(*form) for form in forms], EFFECTS


def _inexact(values: Sequence[Any], forms: Sequence[Any]) -> list[Any]:
    """Those that a derivative takes. Zeros must travel too: the other ranks wait for them."""
    return [ad.instantiate_zeros(each) for each, form in zip(values, forms, strict=False) if form.is_inexact]


def _weights(map: Map, point: Any) -> Any:
    call = map.communication
    point = point if call.has_smooth_weights else jax.lax.stop_gradient(point)
    return call.weights(point, lambda k, tensor: _communicate.bind(tensor, map=map.parts[k])[0], jnp)


def _jvp(primals: Any, tangents: Any, *, map: Map) -> Any:
    # The mark makes ranks whose input is constant, and which therefore skip the derivative, raise at once.
    results = _communicate.bind(*primals, map=map.then(DIFFERENTIATED))
    number, inputs = (primals if map.is_derivative else results)[-1], _inexact(tangents, map.takes)
    if map.is_derivative and not isinstance(tangents[-1], ad.Zero):
        inputs[0] += tangents[-1].astype(inputs[0].dtype)
    for primal in () if map.is_derivative else _inexact(primals, map.takes):
        number += nothing_of(primal).astype(number.dtype)
    if map.needs_weights:
        inputs = [inputs[0] * _weights(map, primals[0])]
    found = iter(_communicate.bind(*inputs, number, map=map.then(TANGENT)))
    kinds = [jax.typeof(each).to_tangent_aval() for each in results]
    is_active = [form.is_inexact for form in map.gives] + [False] * (not map.is_derivative)
    return results, [
        next(found) if has else ad.Zero(kind) for has, kind in zip(is_active, kinds, strict=True)
    ]


def _transpose(adjoints: Any, *operands: Any, map: Map) -> Any:
    if map.needs_weights:
        raise NotImplementedError(f"{map} is not linear, so it has no transpose; use jax.vjp")
    number = operands[-1] if map.is_derivative and not ad.is_undefined_primal(operands[-1]) else _NO_NUMBER
    found = iter(_communicate.bind(*_inexact(adjoints, map.gives), number, map=map.then(REVERSE)))
    results = [next(found) if form.is_inexact else None for form in map.takes] + [None] * map.is_derivative
    return [
        each if ad.is_undefined_primal(given) else None for each, given in zip(results, operands, strict=True)
    ]


def _batch(operands: Any, axes: Any, *, map: Map) -> Any:
    count = next(each.shape[axis] for each, axis in zip(operands, axes, strict=True) if axis is not None)
    inputs = [
        jnp.broadcast_to(each, (count, *form.shape)) if axis is None else jnp.moveaxis(each, axis, 0)
        for each, axis, form in zip(operands, axes, map.takes, strict=False)
    ]
    if map.is_derivative:  # all of the batch have one number
        inputs.append(operands[-1] if axes[-1] is None else jnp.max(operands[-1], initial=0))
    results = _communicate.bind(*inputs, map=map.stacking(count))
    return results, [0] * len(map.gives) + [None] * (not map.is_derivative)


def _halves(map: Map) -> Halves | None:
    """A checkpoint saves only the shadows that a reflect has filled, and puts them back."""
    if map.is_derivative or (changed := map.communication.changed()) is None:
        return None
    places = [(k, box) for k, boxes in enumerate(changed) for box in boxes]

    def communicate(*inputs: Any) -> Any:
        results = _communicate.bind(*inputs, map=map)
        return *results, *(jnp.copy(results[k][(..., *box)]) for k, box in places), jnp.copy(results[-1])

    def restore(*operands: Any) -> Any:
        results = [jnp.copy(each) for each in operands[len(places) + 1 :][: len(changed)]]
        for (k, box), cells in zip(places, operands, strict=False):
            corner = [0] * (cells.ndim - len(box)) + [each.start for each in box]
            results[k] = jax.lax.dynamic_update_slice(results[k], cells, corner)
        return *results, jnp.copy(operands[len(places)])

    return communicate, restore


@atexit.register
def _finish_programs() -> None:
    """Before JAX takes its devices down, or MPI ends. A job that is being aborted has no farewells."""
    try:
        if engine.farewells[Stage.DELIVER]:
            jax_lowering.wait_for_programs()
    finally:
        jax_lowering.stop_waiting()


_communicate.def_impl(_run_now)
_communicate.def_effectful_abstract_eval(_abstract)
mlir.register_lowering(_communicate, _lower_to_callback)
mlir.register_lowering(_communicate, _lower_for_cpu, platform="cpu")
mlir.register_lowering(_communicate, _lower_for_cuda, platform="cuda")
ad.primitive_jvps[_communicate] = _jvp
ad.primitive_transposes[_communicate] = _transpose
batching.primitive_batchers[_communicate] = _batch
save_in_checkpoints(_communicate, _halves)
engine.farewells[Stage.DELIVER].insert(0, jax_lowering.wait_for_programs)

_functions = Functions(_Jax())
reflect, reduce_shadow, gmove = _functions.reflect, _functions.reduce_shadow, _functions.gmove
allreduce, sendrecv, join = _functions.allreduce, _functions.sendrecv, _functions.join

if profile_settings()[0]:  # the timers come with the package's own names, of which a program may use none
    import_module("._api", __package__)
