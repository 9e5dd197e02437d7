"""What we need of PyTorch that has no public name."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from inspect import unwrap
from itertools import islice
from typing import Any, TypeVar

import torch
from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter
from torch._functorch.utils import unwrap_dead_wrappers
from torch._library.effects import EffectType
from torch._subclasses.functional_tensor import FunctorchFunctionalizeAPI
from torch.autograd import forward_ad
from torch.utils import _pytree as pytree
from torch.utils._device import DeviceContext

F = TypeVar("F", bound=Callable[..., Any])

_PLAIN = torch.Tensor, torch.nn.Parameter
_LEAF = pytree.tree_structure(0)
_library = torch.library.Library("middleware", "IMPL")


def flatten(tree: object) -> tuple[list[str], list[Any], Any]:
    if isinstance(tree, torch.Tensor):
        return [""], [tree], _LEAF
    pairs, structure = pytree.tree_flatten_with_path(tree)
    return [pytree.keystr(path) for path, _ in pairs], [leaf for _, leaf in pairs], structure


def keep_in_order(operation: Any) -> None:
    """Neither a compiler nor the removal of dead code may drop or move it."""
    operation.register_effect(EffectType.ORDERED)
    torch.fx.node.has_side_effect(operation._opoverload)


def differentiate_by(operation: Any, function: Callable[..., Any]) -> None:
    """`function` gets the arguments before autograd or `torch.func` has seen them."""

    def transformed(*arguments: Any) -> Any:
        interpreter = retrieve_current_functorch_interpreter()
        if interpreter.key() != torch._C._functorch.TransformType.Functionalize:
            return function(*arguments)
        level = FunctorchFunctionalizeAPI(interpreter)  # it has no rule for an autograd.Function
        unwrapped = level.unwrap_tensors(arguments)
        with level.redispatch_to_next():
            results = operation(*unwrapped)
        return level.wrap_tensors(results)

    with warnings.catch_warnings(action="ignore"):  # that it overrides the kernel of `custom_op`
        _library.impl(operation._opoverload, function, "Autograd", allow_override=True)
    _library.impl(operation._opoverload, transformed, "FuncTorchDynamicLayerFrontMode")


def past_autograd() -> Any:
    """A context in which operations skip the function of `differentiate_by`."""
    return torch._C._AutoDispatchBelowAutograd()


def outer_tangents_followed() -> Any:
    """A context for a `jvp`, in which PyTorch has turned forward mode off for the outer levels too."""
    return forward_ad._set_fwd_grad_enabled(True)


@contextmanager
def never_recomputed() -> Iterator[None]:
    """A compiled checkpoint marks all its operations for repeating, which fails for those with an effect."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode  # slow to load

    nodes = mode.tracer.graph.nodes if (mode := get_proxy_mode()) else []
    earlier = len(nodes)
    yield
    for node in islice(reversed(nodes), len(nodes) - earlier):
        node.meta.pop("recompute", None)


def constant_when_compiled(function: F) -> F:
    """`torch.compiler.assume_constant_result`, which would spend seconds on loading the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def apply(function: Any, *arguments: Any) -> Any:
    """`function.apply`, without its look for defaults, which takes longer than a small exchange."""
    if torch._C._are_functorch_transforms_active():
        return function.apply(*arguments)
    return super(torch.autograd.Function, function).apply(*unwrap_dead_wrappers(arguments))


def is_batched_the_old_way(tensors: Sequence[Any]) -> bool:
    """By the `vmap` within `torch.autograd`, which knows no rules but its own."""
    return any(map(torch._C._functorch.is_legacy_batchedtensor, tensors))


def is_transformed() -> bool:
    """By `torch.func`, or in forward mode."""
    return bool(torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0)


def has_dual(tensors: Sequence[Any]) -> bool:
    """One of `forward_ad`'s own, outside `torch.func`."""
    if forward_ad._current_level < 0 or torch._C._are_functorch_transforms_active():
        return False
    return any(forward_ad.unpack_dual(each).tangent is not None for each in tensors)


def is_traced(tensors: Sequence[Any]) -> bool:
    """Whether something must see each operation, or the tensors may have no memory of their own."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or (torch._C._is_torch_function_mode_enabled() and not _has_only_a_default_device())
        or torch._C._get_tracing_state()
        or any(
            type(each) not in _PLAIN or each.is_meta or torch._is_functional_tensor(each) for each in tensors
        )
    )


def _has_only_a_default_device() -> bool:
    return all(type(mode) is DeviceContext for mode in torch.overrides._get_current_function_mode_stack())


def hooks_saved_tensors() -> bool:
    """As a checkpoint does."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def enclosing_checkpoints() -> tuple[list[object], object, object]:
    """The frames of those that are not reentrant, from the innermost, up to one that is being recomputed.

    That one comes apart, with its hook; or else twice None. Only the closures of the hooks have the frames.
    """
    autograd, popped, frames = torch._C._autograd, [], list[object]()
    try:
        while hooks := autograd._top_saved_tensors_default_hooks(False):
            pack = unwrap(hooks[0])
            if getattr(pack, "__module__", None) == "torch.utils.checkpoint":
                cells = dict(zip(pack.__code__.co_freevars, pack.__closure__, strict=True))
                if "target_frame_ref" in cells:
                    return frames, cells["target_frame_ref"].cell_contents(), pack
                if "frame" in cells:
                    frames.append(cells["frame"].cell_contents)
            autograd._pop_saved_tensors_default_hooks()
            popped.append(hooks)
        return frames, None, None
    finally:
        for hooks in reversed(popped):
            autograd._push_saved_tensors_default_hooks(*hooks)
