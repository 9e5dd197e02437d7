"""An effect that JAX keeps, once and in its place, under every transformation.

JAX promises that for the order of effects, but not while it differentiates. Each rule here wraps one of its
private functions, and leaves all programs without this effect as they were.
"""

from collections.abc import Callable, Sequence
from functools import partial
from types import FunctionType, SimpleNamespace
from typing import Any

import jax
from jax._src import ad_checkpoint, callback, core, effects
from jax._src.interpreters import batching
from jax._src.interpreters import partial_eval as pe
from jax._src.lax.control_flow import loops


class _Communicates(effects.Effect):
    def __repr__(self) -> str:
        return "middleware"


class _InOrder(callback.OrderedIOEffect, _Communicates):
    """Equal to the effect of an ordered `io_callback`, so they share a token; but allowed where ours is."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, callback.OrderedIOEffect)

    def __hash__(self) -> int:
        return hash(callback._OrderedIOEffect)


EFFECT, ORDER = _Communicates(), _InOrder()
EFFECTS = frozenset([EFFECT, ORDER])

for _kinds in (
    effects.lowerable_effects,
    effects.control_flow_allowed_effects,
    effects.custom_derivatives_allowed_effects,
    effects.remat_allowed_effects,
):
    _kinds.add_type(_Communicates)


def _kept_recipe(make: Any, trace: Any, in_tracers: Any, *arguments: Any, **options: Any) -> Any:
    """Partial evaluation drops an equation whose results are unused, which they may be on some ranks only.

    JAX has a list of effects to keep, but `cond` and `checkpoint` do not look at it.
    """
    recipe = make(trace, in_tracers, *arguments, **options)
    if EFFECT in recipe.effects:
        trace.effect_handles.append(pe.EffectHandle(list(in_tracers), recipe))
    return recipe


def _kept_checkpoint(prune: Any, *arguments: Any) -> Any:
    """JAX 0.10 drops a checkpoint with effects if it uses no input and gives no result."""
    eqn, (used, pruned) = arguments[-1], prune(*arguments)
    return ([True] * len(eqn.invars), eqn) if pruned is None and EFFECT in eqn.effects else (used, pruned)


def _split_off_invariants(closed: Any, varies: Sequence[bool], stays: Sequence[bool]) -> Any:
    """`partial_eval_jaxpr_nounits` for the body of a scan, but all that has an effect stays in the loop."""
    if EFFECT not in closed.effects:
        return pe.partial_eval_jaxpr_nounits(closed, varies, stays)
    jaxpr = closed.jaxpr
    fixed_inputs = [each for each, moves in zip(jaxpr.invars, varies, strict=True) if not moves]
    fixed, before, inside = {*jaxpr.constvars, *fixed_inputs}, [], []

    def is_fixed(atom: Any) -> bool:
        return isinstance(atom, core.Literal) or atom in fixed

    for eqn in jaxpr.eqns:
        if eqn.effects or not all(map(is_fixed, eqn.invars)):
            inside.append(eqn)
        else:
            before.append(eqn)
            fixed.update(eqn.outvars)
    stays = [must or not is_fixed(atom) for atom, must in zip(jaxpr.outvars, stays, strict=True)]
    hoisted, results = ([a for a, s in zip(jaxpr.outvars, stays, strict=True) if s == k] for k in (0, 1))
    read = [*(atom for eqn in inside for atom in eqn.invars), *results]
    passed = list(dict.fromkeys(atom for atom in read if isinstance(atom, core.Var) and atom in fixed))

    def part(constants: Any, inputs: Any, outputs: Any, eqns: Any) -> Any:
        found = pe.make_jaxpr_effects(constants, inputs, outputs, eqns)
        return core.Jaxpr(constants, inputs, outputs, eqns, found, jaxpr.debug_info.with_unknown_names())

    first = part(jaxpr.constvars, fixed_inputs, hoisted + passed, before)
    loop = part([], passed + [each for each in jaxpr.invars if each not in fixed], results, inside)
    return core.ClosedJaxpr(first, closed.consts), pe.close_jaxpr(loop), stays, [each.aval for each in passed]


def _hoist(hoist: Any, body: Any, constants: Sequence[Any], residuals: int) -> Any:
    """A call whose input is the same in each step, perhaps on this rank only, must not leave its loop."""
    if EFFECT not in body.effects:
        return hoist(body, constants, residuals)
    is_ref = [isinstance(core.typeof(each), loops.AbstractRef) for each in constants]
    results = len(body.out_avals) - residuals
    varies = is_ref + [True] * (len(body.in_avals) - len(constants))
    first, loop, stays, _ = _split_off_invariants(body, varies, [True] * results + [False] * residuals)
    plain, refs = ([c for c, r in zip(constants, is_ref, strict=True) if r == k] for k in (0, 1))
    values, count = core.jaxpr_as_fun(first)(*plain), stays.count(False)
    return loop, [*values[count:], *refs], [not each for each in stays[results:]], values[:count]


def _batched(rule: Any, *arguments: Any, **params: Any) -> Any:
    """`while_loop` and `cond` refuse an `io_callback`. Their bodies are traced anew, and get ORDER back."""

    def unordered(param: Any) -> Any:
        if EFFECT not in getattr(param, "effects", ()):
            return tuple(map(unordered, param)) if type(param) is tuple else param
        return param.replace(jaxpr=param.jaxpr.replace(effects=set(param.effects) - {ORDER}))

    return rule(*arguments, **{name: unordered(param) for name, param in params.items()})


for _each in jax.lax.while_p, jax.lax.cond_p:
    batching.fancy_primitive_batchers[_each] = partial(_batched, batching.fancy_primitive_batchers[_each])
pe.new_eqn_recipe = partial(_kept_recipe, pe.new_eqn_recipe)
pe.dce_rules[ad_checkpoint.remat_p] = partial(_kept_checkpoint, pe.dce_rules[ad_checkpoint.remat_p])
if hasattr(loops, "_scan_known_hoisting"):  # later versions hoist nothing
    loops._scan_known_hoisting = partial(_hoist, loops._scan_known_hoisting)
    # The rule for a scan within a checkpoint hoists by itself, so it gets a `pe` of its own.
    _own_pe = SimpleNamespace(**vars(pe) | {"partial_eval_jaxpr_nounits": _split_off_invariants})
    pe.partial_eval_jaxpr_custom_rules[loops.scan_p] = FunctionType(
        loops._scan_partial_eval_custom.__code__, vars(loops) | {"pe": _own_pe}
    )


Halves = tuple[Callable[..., Any], Callable[..., Any]]


def save_in_checkpoints(primitive: Any, halves_of: Callable[..., Halves | None]) -> None:
    """A checkpoint never repeats an effect, but saves all its results. Let it save less.

    `halves_of(**params)` gives None, or two functions. The first takes the inputs, and gives the results and
    what to save. The second takes what was saved and the inputs, and gives the results again.
    """

    def rule(saveable: Any, unknown: Sequence[bool], at_hand: Sequence[bool], eqn: Any) -> Any:
        count = len(eqn.outvars)
        missing = [
            v for v, has in zip(eqn.invars, at_hand, strict=True) if isinstance(v, core.Var) and not has
        ]
        if any(unknown):
            return None, eqn, [True] * count, [True] * count, missing
        if (halves := halves_of(**eqn.params)) is None:
            return eqn, None, [False] * count, [False] * count, []
        first = _equation(halves[0], eqn.invars)
        saved = first.outvars[count:]
        second = _equation(halves[1], [*saved, *eqn.invars]).replace(outvars=eqn.outvars)
        return (
            first.replace(outvars=[*eqn.outvars, *saved]),
            second,
            [False] * count,
            [True] * count,
            missing + saved,
        )

    pe.partial_eval_jaxpr_custom_rules[primitive] = rule


def _equation(function: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    (eqn,) = jax.make_jaxpr(jax.jit(function))(*(each.aval for each in inputs)).eqns
    return eqn.replace(invars=list(inputs))
