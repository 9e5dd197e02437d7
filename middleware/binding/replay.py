"""Lets a repeated method call reach its work with no Python in between."""

import inspect
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar, cast

import numpy as np

from . import _core
from ._core import Replayer as Replayer

Action = Callable[[], object]

_core.engine.integer_type = np.integer

P = ParamSpec("P")
R = TypeVar("R", bound=Replayer)


def replayed(body: Callable[Concatenate[R, P], Action]) -> Callable[Concatenate[R, P], None]:
    """Compile a method whose body returns an action. The method calls that, and returns None.

    The body runs only for literal arguments that are new.
    """
    signature = inspect.signature(body)
    parameters = [each.replace(annotation=each.empty) for each in list(signature.parameters.values())[1:]]
    header = f"{body.__name__}($self, /, {', '.join(map(str, parameters))})\n--\n\n"
    method = _core.replayed(body, body.__name__, header + (inspect.getdoc(body) or ""))
    return cast("Callable[Concatenate[R, P], None]", method)
