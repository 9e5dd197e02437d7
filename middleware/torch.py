"""Communication that PyTorch differentiates, in reverse and forward mode."""

from typing import Any

import numpy as np
import torch

from .adjoint.functions import Functions
from .adjoint.maps import Form, Map

__all__ = ["allreduce", "gmove", "join", "reduce_shadow", "reflect", "sendrecv"]

_DTYPES = {torch.float32: "f", torch.float64: "d", torch.complex64: "F", torch.complex128: "D"}


def _form_of(name: str, tensor: Any) -> Form:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; pass a torch.Tensor")
    if tensor.dtype not in _DTYPES:
        raise TypeError(f"{name} has dtype {tensor.dtype}; convert it to float32, float64 or a complex type")
    return Form(tuple(tensor.shape), np.dtype(_DTYPES[tensor.dtype]))


def _call(function: Map, tensor: Any) -> Any:
    return _Communication.apply(function, tensor)


class _Communication(torch.autograd.Function):
    @staticmethod
    def forward(function: Map, tensor: Any) -> Any:
        return torch.from_numpy(function.apply(tensor.numpy(force=True))).to(tensor.device)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.function, tensor = inputs
        if ctx.function.weights is not None:
            ctx.save_for_backward(tensor)
            ctx.save_for_forward(tensor)

    @staticmethod
    def backward(ctx: Any, *adjoints: Any) -> tuple[None, Any]:
        adjoint = _call(ctx.function.transposed(), adjoints[0])
        if ctx.function.weights is not None:
            adjoint = adjoint * _call(ctx.function.weights, *ctx.saved_tensors).conj()
        return None, adjoint

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        tangent = tangents[1]
        if ctx.function.weights is not None:
            tangent = tangent * _call(ctx.function.weights, *ctx.saved_tensors)
        return _call(ctx.function.derivative(), tangent)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], *inputs: Any) -> tuple[Any, int]:
        function, tensor = inputs
        return torch.stack([_call(function, each) for each in tensor.unbind(in_dims[1])]), 0


_functions = Functions(_form_of, _call)
reflect, reduce_shadow, gmove = _functions.reflect, _functions.reduce_shadow, _functions.gmove
allreduce, sendrecv, join = _functions.allreduce, _functions.sendrecv, _functions.join
