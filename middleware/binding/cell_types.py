"""Tells the compiled calls which types and operators C computes with."""

import numpy as np

from ..geometry.walls import Literal
from . import _core

CELL_TYPES = _core.engine.cell_types
CELL_TYPES.update(
    (np.dtype(name.removeprefix("CELL_").lower()), number)
    for name, number in vars(_core).items()
    if name.startswith("CELL_")
)

OPERATOR_NUMBERS = {
    "sum": _core.OP_SUM,
    "prod": _core.OP_PROD,
    "max": _core.OP_MAX,
    "min": _core.OP_MIN,
    "&": _core.OP_BAND,
    "|": _core.OP_BOR,
    "^": _core.OP_BXOR,
    "and": _core.OP_AND,
    "or": _core.OP_OR,
}
_core.engine.operators.update(OPERATOR_NUMBERS.items())
_core.engine.ndarray_type, _core.engine.scalar_type = np.ndarray, np.generic
_core.engine.literal_type = Literal
_core.engine.integer_type, _core.engine.float_type = np.integer, np.float64
