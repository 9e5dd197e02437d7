"""Lets a repeated method call reach its bound request with no Python in between."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Concatenate, ParamSpec, TypeVar, cast

from . import _core
from ._core import Replayer as Replayer

Action = _core.Request | Callable[[], object] | None

set_replay_scope = partial(setattr, _core.engine, "replay_scope")

P = ParamSpec("P")
R = TypeVar("R", bound=Replayer)


def replayed(body: Callable[Concatenate[R, P], Action]) -> Callable[Concatenate[R, P], None]:
    """Compile a method whose body returns a request to run, a function to call, or None if all is done.

    The action is remembered by the call's literal arguments. The body runs again only for other
    arguments, or while the remembered request is active.
    """
    signature = inspect.signature(body)
    parameters = [each.replace(annotation=each.empty) for each in list(signature.parameters.values())[1:]]
    header = f"{body.__name__}($self, /, {', '.join(map(str, parameters))})\n--\n\n"
    method = _core.replayed(body, body.__name__, header + (inspect.getdoc(body) or ""))
    return cast("Callable[Concatenate[R, P], None]", method)
