"""Lets a repeated call reach its work with no Python in between."""

import inspect
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from . import _core, cell_types  # noqa: F401  # the compiled calls need its tables
from ._core import Replayer as Replayer

Action = Callable[[], object]

P = ParamSpec("P")
R = TypeVar("R", bound=Replayer)
F = TypeVar("F", bound=Callable[..., Any])

VARYING = "wall"


def replayed(body: Callable[Concatenate[R, P], Action]) -> Callable[Concatenate[R, P], None]:
    """Compile a method whose body returns an action. The method calls that, and returns None.

    The body runs only for literal arguments that are new. If only the VARYING one is, and an action has a
    `varied` other than None, then `varied(action, argument)` may give the new action, or else None.
    """
    names = list(inspect.signature(body).parameters)[1:]
    place = names.index(VARYING) if VARYING in names else -1
    method = _core.replayed(body, body.__name__, _documented(body, "$self, /, ", 1), VARYING, place)
    return cast("Callable[Concatenate[R, P], None]", method)


def shortcut(body: F) -> F:
    """The compiled function of this name, from shortcuts.c. It calls `body` for all but its usual cases."""
    return cast(F, _core.shortcut(body, body.__name__, _documented(body, "", 0), body.__module__))


def _documented(body: Callable[..., Any], first: str, skipped: int) -> str:
    """A compiled function's signature is the head of its docstring."""
    parameters = list(inspect.signature(body).parameters.values())[skipped:]
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    spelled = str(bare)[1:].replace("=Ellipsis", "=...")
    return f"{body.__name__}({first}{spelled}\n--\n\n{inspect.getdoc(body) or ''}"
