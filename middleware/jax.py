"""Communication that JAX differentiates, in reverse and forward mode, also under `jit` and `scan`.

Every call is an ordered effect: it is neither dropped nor moved, so it has the same place on every rank.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .adjoint.functions import Functions
from .adjoint.maps import Form, Map

__all__ = ["allreduce", "gmove", "join", "reduce_shadow", "reflect", "sendrecv"]

_communicate = Primitive("middleware")
_ORDERED = jax.make_jaxpr(lambda: io_callback(print, None, ordered=True))().effects


def _form_of(name: str, tensor: Any) -> Form:
    if not isinstance(tensor, jax.Array | np.ndarray | np.generic | float | complex):
        raise TypeError(f"{name} is a {type(tensor).__name__}; pass a jax.Array")
    return Form(jnp.shape(tensor), np.dtype(jnp.result_type(tensor)))


def _call(function: Map, tensor: Any) -> Any:
    return _communicate.bind(jnp.asarray(tensor), function=function)


def _on_host(function: Map, tensor: Any) -> Any:
    return function.apply(np.asarray(tensor))


def _run_now(tensor: Any, *, function: Map) -> Any:
    jax.effects_barrier()  # compiled calls that were made earlier may still be running
    # On the tensor's own device, not JAX's first, which this rank may not be using.
    device = tensor.device if tensor.committed and len(tensor.devices()) == 1 else None
    return jax.device_put(_on_host(function, tensor), device)


def _run_later(tensor: Any, *, function: Map) -> Any:
    result = jax.ShapeDtypeStruct(function.gives, tensor.dtype)
    return io_callback(partial(_on_host, function), result, tensor, ordered=True)


def _abstract(tensor: Any, *, function: Map) -> Any:
    return tensor.update(shape=function.gives, weak_type=False), _ORDERED


def _jvp(primals: Any, tangents: Any, *, function: Map) -> Any:
    result, tangent = _call(function, primals[0]), ad.instantiate_zeros(tangents[0])
    if function.weights is not None:
        tangent = tangent * _call(function.weights, primals[0])
    return result, _call(function.derivative(), tangent)


def _transpose(adjoint: Any, tensor: Any, *, function: Map) -> Any:
    # Zeros must travel too: the other ranks wait for them.
    return [_call(function.transposed(), ad.instantiate_zeros(adjoint))]


def _batch(tensors: Any, axes: Any, *, function: Map) -> Any:
    return jax.lax.map(partial(_call, function), jnp.moveaxis(tensors[0], axes[0], 0)), 0


_communicate.def_impl(_run_now)
_communicate.def_effectful_abstract_eval(_abstract)
mlir.register_lowering(_communicate, mlir.lower_fun(_run_later, multiple_results=False))
ad.primitive_jvps[_communicate] = _jvp
ad.primitive_transposes[_communicate] = _transpose
batching.primitive_batchers[_communicate] = _batch

_functions = Functions(_form_of, _call)
reflect, reduce_shadow, gmove = _functions.reflect, _functions.reduce_shadow, _functions.gmove
allreduce, sendrecv, join = _functions.allreduce, _functions.sendrecv, _functions.join
