"""Makes Inductor keep the order of our operations.

It notes what must precede an operation with an effect under the name of its buffer, and then looks for that
under the name of the operation. So it reorders them to save memory, and each rank in its own way.
"""

import sys
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

_last_buffers: WeakKeyDictionary[object, str] = WeakKeyDictionary()
"""By graph: that of our latest operation."""


def keep_order_in_inductor(*operations: Any) -> None:
    """Call it while they are traced. Inductor is slow to load, and has loaded by then if it is used."""
    if lowering := sys.modules.get("torch._inductor.lowering"):
        for overload in (each._opoverload for each in operations):
            if overload not in lowering.lowerings:
                call = lowering.fallback_handler(overload, add_to_fallback_set=False)
                lowering.lowerings[overload] = _after_the_last(call)


def _after_the_last(call: Callable[..., Any]) -> Callable[..., Any]:
    from torch._inductor.ir import FallbackKernel
    from torch._inductor.virtualized import V

    def lower(*arguments: Any) -> Any:
        graph, result = V.graph, call(*arguments)
        kernel = next(each for each in reversed(graph.operations) if isinstance(each, FallbackKernel))
        if graph in _last_buffers:
            graph.additional_star_deps[kernel.get_operation_name()].add(_last_buffers[graph])
        _last_buffers[graph] = kernel.get_name()
        return result

    return lower
