"""Distributed arrays, halo exchange and one request engine on top of mpi4py.

The public API is the names in `__all__`, plus the modules that the manual names. The rest is private.
Examples assume `import numpy as np`, `from mpi4py import MPI` and `import middleware as mw`, on every rank.
"""

# ruff: noqa: F403, F405

from importlib import import_module
from typing import TYPE_CHECKING

from .compiled.headers import get_include
from .requests import early_exit as _early_exit  # noqa: F401

__all__ = [
    "Array",
    "Attach_buffer",
    "Block",
    "Coarray",
    "Comm",
    "Cyclic",
    "Detach_buffer",
    "Dirichlet",
    "Flush_buffer",
    "GBlock",
    "Ghosts",
    "Grequest",
    "Iflush_buffer",
    "Neumann",
    "Nodes",
    "Operator",
    "Prequest",
    "Request",
    "Seam",
    "Series",
    "Tangent",
    "Tape",
    "Template",
    "barrier",
    "bcast",
    "c_handle",
    "get_include",
    "gmove",
    "gmove_init",
    "join_async",
    "load",
    "migrate",
    "partitioned_reflect_init",
    "post",
    "reduce_shadow",
    "reduce_shadow_init",
    "reduction",
    "reflect",
    "reflect_init",
    "save",
    "sync_all",
    "sync_images",
    "sync_memory",
    "task",
    "test_async",
    "wait",
    "wait_async",
    "when_all",
    "zeros",
]

if TYPE_CHECKING:
    from ._api import *
else:
    # Importing mpi4py.MPI starts MPI, which the pytest plugin and the geometry must not do.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(import_module("._api", __name__), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__
