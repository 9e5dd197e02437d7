"""Communication that PyTorch compiles and differentiates.

An `autograd.Function` has the derivatives, since a library operation has no forward mode. Beneath it,
whatever traces sees the operations `middleware::*`, and a plain call goes straight to its runner. A call
gives its number as a last result, and its derivatives take that. The number is a differentiable tensor, so a
second derivative reaches both, even on a rank whose adjoint is a constant zero.
"""

from collections.abc import Sequence
from functools import cache, partial
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch.autograd.forward_ad import unpack_dual

from .adjoint.functions import Functions, nothing_of
from .adjoint.maps import REVERSE, TANGENT, Communication, Form, Map
from .adjoint.recomputation import Checkpoints, repeat_all_calls, run_once
from .adjoint.spelling import map_of
from .arrays.memory import as_array
from .compat import torch_hooks
from .compat.inductor_order import keep_order_in_inductor
from .context.agreement import digest
from .requests.settings import profile_settings

__all__ = ["allreduce", "gmove", "join", "reduce_shadow", "reflect", "sendrecv"]

_traced: dict[str, Communication] = {}
"""By key. A graph may run at any time, so they are never dropped."""
_keys: dict[Communication, str] = {}
_last_numbers: dict[str, int] = {}
_differentiable_numbers: dict[str, Any] = {}


class _Torch:
    def is_tensor(self, value: object) -> bool:
        # A compiled function reads an ndarray anew only if that is an input.
        return isinstance(value, torch.Tensor) or (isinstance(value, np.ndarray) and _is_compiling())

    def tensor(self, name: str, value: object) -> Any:
        if not isinstance(value, torch.Tensor):
            if name == "wall":
                return torch.as_tensor(value)
            raise TypeError(f"{name} is of type {type(value).__name__}; pass a torch.Tensor")
        if value.layout != torch.strided:
            raise TypeError(f"{name} has the layout {value.layout}; pass {name}.to_dense()")
        return value

    def cast(self, value: Any, like: Any) -> Any:
        return value.to(like.device, like.dtype)

    def is_inexact(self, tensor: Any) -> bool:
        return bool(tensor.is_floating_point() or tensor.is_complex())

    def flatten(self, tree: object) -> tuple[list[str], list[Any], Any]:
        return torch_hooks.flatten(tree)

    def call(self, words: list[Any], tensors: list[Any]) -> list[Any]:
        if _is_compiling():
            return list(_call_by_key(_key_of_words(*[_fixed(word) for word in words]), *tensors))
        if torch_hooks.is_traced(tensors):
            words = [_fixed(word) for word in words]
        results = _call(map_of(words, _numpy_dtype), None, tensors)[:-1]
        if torch_hooks.hooks_saved_tensors() and torch.is_grad_enabled():
            # A checkpoint repeats a traced call, but only up to the last tensor saved: so save one after it.
            torch.ones((), requires_grad=True).sin()
        return list(results)


_is_compiling = torch.compiler.is_dynamo_compiling


def _fixed(word: Any) -> Any:
    """A plan serves one shape, so a graph must be made anew for another."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar  # slow to load

    return guard_scalar(word) if isinstance(word, (int, float, torch.SymInt, torch.SymFloat)) else word


@cache
def _numpy_dtype(dtype: Any) -> np.dtype[Any]:
    name = str(dtype).removeprefix("torch.")
    if dtype.is_floating_point and not hasattr(np, name):
        import_module("ml_dtypes")  # it teaches NumPy the narrow floats
    try:
        found = np.dtype(name)
    except TypeError:
        found = None
    if found is None or not (dtype.is_floating_point or found.kind in "biuc"):
        raise TypeError(f"a tensor has dtype {dtype}, which NumPy lacks; convert it to a wider one")
    return found


@torch_hooks.constant_when_compiled
def _key_of_words(*words: Any) -> str:
    torch.compiler.allow_in_graph(_call_by_key)  # so the compiler's back end takes the derivatives from it
    return _key_of(map_of(words, _numpy_dtype))


def _key_of(map: Map) -> str:
    """A compiled graph may be cached for other processes, which must find by its keys the maps that it means.

    So a key names the call by its place among those traced, and then how the map is derived from that.
    """
    call = map.communication
    for each in () if call in _keys else (call, *call.parts):
        _keys.setdefault(each, f"{each.name} {len(_keys)} {digest((each.inputs, each.outputs)):x}")
        _traced[_keys[each]] = each
    return "/".join([_keys[call], map.steps, *(str(length) for length in map.stacked)])


@cache
def _map_at(key: str) -> Map:
    call, steps, *stacked = key.split("/")
    return Map(_traced[call], steps, tuple(map(int, stacked)))


def _call_by_key(key: str, *tensors: Any) -> Sequence[Any]:
    return _call(_map_at(key), None, tensors)[:-1]


def _call(map: Map, number: Any, tensors: Sequence[Any]) -> Sequence[Any]:
    """The results, and the call's number."""
    if _is_differentiated(map, tensors):
        results: Sequence[Any] = torch_hooks.apply(_Communication, map, number, *tensors)
        return results
    return _below_autograd(map, number, tensors)


def _is_differentiated(map: Map, tensors: Sequence[Any]) -> bool:
    is_recorded = torch.is_grad_enabled() and (
        map.is_derivative or any(each.requires_grad for each in tensors)
    )
    return is_recorded or torch_hooks.is_transformed()


def _below_autograd(map: Map, number: Any, tensors: Sequence[Any]) -> tuple[Any, ...]:
    if torch_hooks.is_traced(tensors):
        with torch_hooks.never_recomputed(), torch_hooks.past_autograd():
            results = _communicate(key := _key_of(map), number, list(tensors))
            return *results, _last_number(key, results[0].detach())
    if torch_hooks.hooks_saved_tensors() and any(around := Checkpoints(*torch_hooks.enclosing_checkpoints())):
        run, unfilled = partial(_run, map, number, tensors), partial(_unfilled, map, tensors)
        results, found = run_once(around, map, run, unfilled)
    else:
        results, found = _run(map, number, tensors)
    return *results, _as_tensor(found)


def _as_tensor(number: int) -> Any:
    return torch.scalar_tensor(number, dtype=torch.float32, device="cpu")


def _empty(forms: Sequence[Form], like: Any) -> list[Any]:
    return [like.new_empty(shape, dtype=_torch_dtype(dtype)) for shape, dtype in forms]


@cache
def _torch_dtype(dtype: np.dtype[Any]) -> Any:
    return getattr(torch, dtype.name)


def _run(map: Map, number: Any, tensors: Sequence[Any]) -> tuple[list[Any], int]:
    run = _run_on_host if all(each.is_cpu for each in tensors) else _run_on_device
    return run(map, 0 if number is None else int(number), tensors)


def _copies(map: Map, tensors: Sequence[Any]) -> list[Any]:
    """A runner takes plain memory in C order, which a tensor need not have."""
    return [new.copy_(old) for new, old in zip(_empty(map.takes, tensors[0]), tensors, strict=True)]


def _unfilled(map: Map, tensors: Sequence[Any]) -> list[Any]:
    return _copies(map, tensors)[: map.in_place] + _empty(map.gives[map.in_place :], tensors[0])


def _run_on_host(map: Map, number: int, tensors: Sequence[Any]) -> tuple[list[Any], int]:
    inputs = _copies(map, tensors)
    outputs = inputs[: map.in_place] + _empty(map.gives[map.in_place :], tensors[0])
    buffers = inputs + outputs
    return outputs, map.runner.run_at([each.data_ptr() for each in buffers], number, buffers)


def _run_on_device(map: Map, number: int, tensors: Sequence[Any]) -> tuple[list[Any], int]:
    """With CuPy, the cells stay on the GPU. Otherwise they go through the host."""
    device = tensors[0].device
    if any(each.device != device for each in tensors):
        raise ValueError(
            f"{map}: the tensors are on {[str(each.device) for each in tensors]}; keep them on one"
        )
    if device.type != "cuda" or not map.suits_gpu:
        results, number = _run_on_host(map, number, [each.cpu() for each in tensors])
        return [each.to(device) for each in results], number
    inputs = _copies(map, tensors)
    outputs = inputs[: map.in_place] + [each.zero_() for each in _empty(map.gives[map.in_place :], inputs[0])]
    return outputs, map.runner.run([as_array("tensor", each.detach()) for each in inputs + outputs], number)


@torch.library.custom_op("middleware::communicate", mutates_args=())
def _communicate(key: str, number: torch.Tensor | None, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    if torch_hooks.hooks_saved_tensors():
        repeat_all_calls(Checkpoints(*torch_hooks.enclosing_checkpoints()))
    results, _last_numbers[key] = _run(_map_at(key), number, tensors)
    return results


@torch.library.custom_op("middleware::last_number", mutates_args=())
def _last_number(key: str, after: torch.Tensor) -> torch.Tensor:
    """Apart from `communicate`, which must give the same results when it is run again."""
    return _as_tensor(_last_numbers.get(key, 0))


def _traced_results(key: str, number: Any, tensors: list[Any]) -> list[Any]:
    keep_order_in_inductor(_communicate, _last_number)
    return _empty(_map_at(key).gives, tensors[0])


_communicate.register_fake(_traced_results)
_last_number.register_fake(lambda key, after: after.new_empty((), dtype=torch.float32, device="cpu"))


def _remember(context: Any, map: Map, first: Any, number: Any) -> None:
    """A checkpoint repeats its function when it first needs a saved tensor: so before our adjoint, on all."""
    context.map, context.device, saved = map, first.device, (number, first if map.needs_weights else None)
    context.set_materialize_grads(False)
    context.save_for_backward(*saved)
    context.save_for_forward(*saved)
    is_needless = not (map.needs_weights or torch_hooks.hooks_saved_tensors())
    context.spare_number = number.detach() if is_needless else None


def _saved(context: Any) -> Any:
    try:
        return context.saved_tensors
    except RuntimeError:
        if context.spare_number is None:
            raise
        return context.spare_number, None  # as with PyTorch's own linear operations, backward may run again


def _weights(map: Map, point: Any) -> Any:
    call = map.communication
    point = point if call.has_smooth_weights else point.detach()
    return call.weights(point, lambda k, tensor: _call(map.parts[k], None, [tensor])[0], torch)


def _derivative(context: Any, step: str, of_number: Any, given: Sequence[Any]) -> tuple[Any, list[Any]]:
    """From the derivatives of the number and of the tensors on one side, those on the other."""
    map, (number, point) = context.map, _saved(context)
    takes, gives = (map.gives, map.takes) if step == REVERSE else (map.takes, map.gives)
    inputs = [  # zeros must travel too: the other ranks wait for them
        torch.zeros(form.shape, dtype=_torch_dtype(form.dtype), device=context.device)
        if each is None
        else each
        for each, form in zip(given, takes, strict=True)
        if form.is_inexact
    ]
    if torch_hooks.is_batched_the_old_way(inputs):
        raise NotImplementedError(
            f"{map}: torch.autograd cannot batch it, as vectorize=True and is_grads_batched=True ask; leave "
            "that out, or use torch.func"
        )
    if of_number is not None:
        inputs[0] = inputs[0] + of_number.to(inputs[0].dtype)
    if map.needs_weights and step == TANGENT:
        inputs = [inputs[0] * _weights(map, unpack_dual(point, level=0).primal)]
    results = list(_call(map.then(step), number, inputs)[:-1])
    if map.needs_weights and step == REVERSE:
        results = [results[0] * _weights(map, point).conj()]
    zero = nothing_of(results[0]).to(number) if step == TANGENT or map.is_derivative else None
    return zero, [results.pop(0) if form.is_inexact else None for form in gives]


class _Communication(torch.autograd.Function):
    @staticmethod
    def forward(map: Map, number: Any, *tensors: Any) -> Any:
        return _below_autograd(map, number, tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _remember(ctx, inputs[0], inputs[2], output[-1])

    @staticmethod
    def backward(ctx: Any, *adjoints: Any) -> tuple[Any, ...]:
        of_number, results = _derivative(ctx, REVERSE, adjoints[-1], adjoints[:-1])
        return None, of_number, *results

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> tuple[Any, ...]:
        with torch_hooks.outer_tangents_followed():
            of_number, results = _derivative(ctx, TANGENT, tangents[1], tangents[2:])
        return *results, of_number

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], map: Map, number: Any, *tensors: Any) -> Any:
        inputs = [
            each.expand(info.batch_size, *each.shape) if axis is None else each.movedim(axis, 0)
            for each, axis in zip(tensors, in_dims[2:], strict=True)
        ]
        return _call(map.stacking(info.batch_size), number, inputs), (0,) * len(map.gives) + (None,)


def _communicate_in_graph(key: str, number: Any, tensors: list[Any]) -> list[Any]:
    """A traced graph has the operation in place of the function, whose derivatives it needs."""
    map = _map_at(key)
    if torch_hooks.has_dual(tensors):  # the kernels that Inductor puts around it would drop their part
        raise NotImplementedError(
            f"{map}: a traced or compiled graph takes no dual tensors; use torch.func.jvp, or call the "
            "function itself"
        )
    if _is_differentiated(map, tensors):
        *results, _differentiable_numbers[key] = _call(map, number, tensors)
        return results
    _differentiable_numbers.pop(key, None)
    with torch_hooks.past_autograd():
        return list(_communicate(key, number, tensors))


def _last_number_in_graph(key: str, after: Any) -> Any:
    if key in _differentiable_numbers:
        return _differentiable_numbers.pop(key)
    with torch_hooks.past_autograd():
        return _last_number(key, after)


torch_hooks.differentiate_by(_communicate, _communicate_in_graph)
torch_hooks.differentiate_by(_last_number, _last_number_in_graph)
torch_hooks.keep_in_order(_communicate)
torch_hooks.keep_in_order(_last_number)

_functions = Functions(_Torch())
reflect, reduce_shadow, gmove = _functions.reflect, _functions.reduce_shadow, _functions.gmove
allreduce, sendrecv, join = _functions.allreduce, _functions.sendrecv, _functions.join

if profile_settings()[0]:  # the timers come with the package's own names, of which a program may use none
    import_module("._api", __package__)
