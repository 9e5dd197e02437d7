"""Compiles calls that have our effect, and spares their programs JAX's slow way of starting them.

JAX starts a program with an effect from Python, to pass it the token of the program before. That takes as
long as a hundred small exchanges. But one CPU device runs its programs in order anyway, so there each makes a
token of its own, and hides the effect. `jax.effects_barrier` then has to wait for the device itself.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax._src import core, dispatch, util
from jax._src.interpreters import mlir, pxla
from jax._src.lax.control_flow import loops

from .jax_effect import EFFECT, EFFECTS, ORDER

_in_order = core.Primitive("middleware_in_order")
_in_order.multiple_results = True
_in_order.def_abstract_eval(lambda *_, program: program.out_avals)

_last_program: list[Callable[[], Any]] = []
"""Once an effect has been hidden, it has a program that does nothing, to queue behind the others."""


def custom_call(context: Any, target: str, operands: Sequence[Any], in_place: int, runner: object) -> Any:
    """The handler gets a token before its operands and its results, and the address of `runner`."""
    # As a callback it lives until its program has run, and that runs on the caller's thread if it can.
    context.module_context.add_host_callback(partial(id, runner))
    return _ordered_call(context, target, operands, in_place, runner=np.uint64(id(runner)))


def buffer_call(
    context: Any, kind: str, operands: Sequence[Any], in_place: int, function: Callable[..., None]
) -> Any:
    """An ordered `buffer_callback` on a "cpu" or a "gpu": `function(execution, operands, results)`."""
    count = len(operands)

    def without_tokens(execution: Any, _: Any, *buffers: Any) -> tuple[()]:
        function(execution, buffers[:count], buffers[count + 1 :])
        return ()

    context.module_context.add_host_callback(without_tokens)
    index = np.uint64(len(context.module_context.host_callbacks) - 1)
    return _ordered_call(context, f"xla_buffer_python_{kind}_callback", operands, in_place, index=index)


def compiled_call(primitive: Any, *operands: Any, **params: Any) -> Any:
    return dispatch.apply_primitive(primitive, *operands, **params)


def _ordered_call(
    context: Any, target: str, operands: Sequence[Any], in_place: int, **attributes: Any
) -> Any:
    avals = {name: [core.abstract_token, *getattr(context, name)] for name in ("avals_in", "avals_out")}
    aliases = {k: k for k in range(1, 1 + in_place)}
    lower = jax.ffi.ffi_lowering(target, has_side_effect=True, operand_output_aliases=aliases)
    token = context.tokens_in.get(ORDER)
    token, *results = lower(context.replace(**avals), token, *operands, **attributes)
    context.set_tokens_out(context.tokens_in.update_tokens(mlir.TokenSet({ORDER: token})))
    return results


def is_sharded(context: Any) -> bool:
    """Whether the program runs on several devices, each of which would make a custom call."""
    return bool(getattr(context.module_context.axis_context, "num_devices", 2) > 1)


def _lower_in_order(context: Any, *operands: Any, program: Any) -> Any:
    inner = context.replace(tokens_in=mlir.TokenSet.create([ORDER]), tokens_out=None)
    return mlir.lower_fun(core.jaxpr_as_fun(program), multiple_results=True)(inner, *operands)


def _lower_while(context: Any, *operands: Any, **params: Any) -> Any:
    """If a batched condition has an ordered effect, JAX goes on with the whole batch until the last ends."""
    condition = params["cond_jaxpr"]
    if EFFECT not in condition.effects or not condition.out_avals[0].shape:
        return loops._while_lowering(context, *operands, **params)

    def loop(*inputs: Any) -> Any:
        tested, used, first = util.split_list(inputs, [params["cond_nconsts"], params["body_nconsts"]])
        test = partial(core.jaxpr_as_fun(condition), *tested)

        def step(state: Any) -> Any:
            (goes_on,), carry = state
            masks = [jax.lax.broadcast_in_dim(goes_on, each.shape, range(goes_on.ndim)) for each in carry]
            carry = list(
                map(jax.lax.select, masks, core.jaxpr_as_fun(params["body_jaxpr"])(*used, *carry), carry)
            )
            return test(*carry), carry

        return jax.lax.while_loop(lambda state: state[0][0].any(), step, (test(*first), first))[1]

    return mlir.lower_fun(loop)(context, *operands)


@util.weakref_lru_cache
def _with_effect_hidden(program: Any) -> Any:
    if not _last_program:
        with jax.ensure_compile_time_eval():
            cell = jax.device_put(np.zeros((), np.int32), jax.local_devices(backend="cpu")[0])
        _last_program.append(partial(jax.jit(lambda x: x + 1), cell))
    return jax.make_jaxpr(partial(_in_order.bind, program=program))(*program.in_avals)


def _lower(
    lower: Any, program: Any, name: str, backend: Any, constants: int, *rest: Any, **options: Any
) -> Any:
    if set(program.effects) == EFFECTS and not constants and _is_one_cpu(backend):
        program = _with_effect_hidden(program)
    return lower(program, name, backend, constants, *rest, **options)


def _is_one_cpu(backend: Any) -> bool:
    return backend is not None and backend.platform == "cpu" and jax.local_devices() == backend.devices()[:1]


def wait_for_programs() -> None:
    """Until all that this thread has started with our effect have run."""
    if token := dispatch.runtime_tokens.current_tokens.get(ORDER):
        token.block_until_ready()
    _wait_for_device()


def _wait_for_device() -> None:
    for program in _last_program:
        with jax.ensure_compile_time_eval():
            program().block_until_ready()


def _barrier(wait: Any, tokens: Any) -> None:
    wait(tokens)
    _wait_for_device()


def stop_waiting() -> None:
    """At exit, where JAX takes its devices down before its last barrier."""
    _last_program.clear()


mlir.register_lowering(_in_order, _lower_in_order)
mlir.register_lowering(jax.lax.while_p, _lower_while)
pxla._cached_lowering_to_hlo = partial(_lower, pxla._cached_lowering_to_hlo)
_wait_for_tokens = dispatch.RuntimeTokenSet.block_until_ready
dispatch.RuntimeTokenSet.block_until_ready = lambda tokens: _barrier(_wait_for_tokens, tokens)
