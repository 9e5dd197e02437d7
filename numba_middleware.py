"""Numba's entry point, which runs in every Numba program. So it imports nothing unless middleware is in use.

If middleware is first used later, it finds Numba loaded, and registers by itself.
"""

import sys
from importlib import import_module


def init() -> None:
    if "middleware._api" in sys.modules:
        import_module("middleware.compiled.numba_calls")
