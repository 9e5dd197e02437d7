"""Lends a persistent request to a kernel that includes `middleware.h`."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from ..binding import _core
from ..requests.request import Prequest

# Handles are never freed, and rest long between uses, so a kernel that keeps one for too long gets an error.
_idle: deque[_core.Handle] = deque()
_FEWEST_IDLE = 1024


@contextmanager
def c_handle(request: Prequest) -> Iterator[int]:
    """Within a `with` block, the `mw_request *` by which a kernel starts and waits for `request`. Local.

    If one of those calls failed, timed out or met Ctrl-C, the end of the block raises that error.

    Parameters
    ----------
    request : Prequest
        A persistent request of this package's, such as one from `reflect_init` or `gmove_init`.

    Examples
    --------
    >>> import ctypes
    >>> with mw.reflect_init(mw.zeros(8, shadow=1)) as halo, mw.c_handle(halo) as handle:
    ...     argument = ctypes.c_void_p(handle)  # for the kernel
    """
    if not isinstance(request, Prequest):
        raise TypeError(
            f"request is of type {type(request).__name__}; pass one from mw.reflect_init or mw.gmove_init"
        )
    handle = _idle.popleft() if len(_idle) > _FEWEST_IDLE else _core.Handle()
    handle.open(request)
    try:
        yield handle.address
    finally:
        try:
            handle.close()
        finally:
            _idle.append(handle)
