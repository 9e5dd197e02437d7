"""Halo calls on several arrays at once, with one message per peer."""

import struct
from collections.abc import Sequence
from functools import partial
from typing import Any

from ..binding.replay import Action, Replayer, replayed, shortcut
from ..geometry.halo_options import HaloOptions
from ..requests.request import Prequest
from ..requests.settings import settings
from ..transfer.cache import cache
from .array import Array
from .checks import Checked
from .halo import REDUCE_SHADOW, REFLECT, checked_options, halo_action, halo_checks, halo_work
from .share import Share


class Fields(Replayer):
    """Replays the calls on some arrays. It is in the cache while they all live, so it must not keep them."""

    def __init__(self, shares: list[Share]) -> None:
        self._shares = shares

    @replayed
    def exchange(
        self,
        operation: str,
        width: Any = None,
        periodic: Any = ...,
        orthogonal: bool = False,
        async_id: int | None = None,
        wall: Any = ...,
        seams: Any = None,
    ) -> Action:
        """binding/fields.c calls this, too."""
        arguments = width, periodic, orthogonal, wall, seams
        shares, options = checked_options(operation, self._shares, arguments, blocking=async_id is None)
        return halo_action(operation, shares, options, async_id)


def _fields_of(operation: str, arrays: tuple[Array, ...]) -> Fields:
    key = struct.pack(f"{len(arrays)}P", *map(id, arrays))
    found: Fields = cache.find(key) or cache.get(key, partial(Fields, _shares_of(operation, arrays)), arrays)
    return found


def _shares_of(name: str, arrays: Sequence[Any]) -> list[Share]:
    if not arrays or not all(isinstance(array, Array) for array in arrays):
        kinds = ", ".join(type(array).__name__ for array in arrays)
        raise TypeError(f"{name}({kinds}): pass one or more mw.Array, and the options by keyword")
    if any(array.nodes._context is not arrays[0].nodes._context for array in arrays):
        raise ValueError(f"{name}: the arrays are on different communicators; make a call for each")
    return [array._share for array in arrays]


@shortcut
def reflect(
    *arrays: Array,
    width: Any = None,
    periodic: Any = ...,
    orthogonal: bool = False,
    async_id: int | None = None,
    wall: Any = ...,
    seams: Any = None,
) -> None:
    """`Array.reflect` for several arrays, with one message per peer. Collective over their nodes.

    Parameters
    ----------
    *arrays : Array
        One or more, on one communicator. They may differ in shape, dtype and layout.
    width, periodic, orthogonal, async_id, wall, seams : optional
        As in `Array.reflect`, for every array. Without `periodic` or `wall`, each array has its own.

    Examples
    --------
    >>> u, p = mw.zeros(8, shadow=1, periodic=True), mw.zeros(8, shadow=1, wall=mw.Neumann())
    >>> u.local, p.local = 1, 2
    >>> mw.reflect(u, p)
    >>> assert (u.padded == 1).all() and (p.padded == 2).all()
    """
    _fields_of(REFLECT, arrays).exchange(REFLECT, width, periodic, orthogonal, async_id, wall, seams)


@shortcut
def reduce_shadow(
    *arrays: Array,
    width: Any = None,
    periodic: Any = ...,
    orthogonal: bool = False,
    async_id: int | None = None,
    wall: Any = ...,
    seams: Any = None,
) -> None:
    """`Array.reduce_shadow` for several arrays, with one message per peer. Collective over their nodes.

    Parameters
    ----------
    *arrays : Array
        One or more, on one communicator.
    width, periodic, orthogonal, async_id, wall, seams : optional
        As in `mw.reflect`.

    Examples
    --------
    >>> u, v = mw.zeros(8, shadow=1), mw.zeros(12, shadow=1)
    >>> u.padded = v.padded = 1
    >>> mw.reduce_shadow(u, v, periodic=True)
    >>> assert u.local[0] == v.local[0] == 2
    """
    _fields_of(REDUCE_SHADOW, arrays).exchange(
        REDUCE_SHADOW, width, periodic, orthogonal, async_id, wall, seams
    )


def reflect_init(
    *arrays: Array,
    width: Any = None,
    periodic: Any = ...,
    orthogonal: bool = False,
    wall: Any = ...,
    seams: Any = None,
) -> Prequest:
    """A persistent request that reflects several arrays at once, with one message per peer.

    Collective over the arrays' nodes, as is each `Start`.

    Parameters
    ----------
    *arrays : Array
        One or more, on one communicator. They may differ in shape, dtype and layout.
    width, periodic, orthogonal, wall, seams : optional
        As in `mw.reflect`.

    Returns
    -------
    Prequest
        An inactive request.

    Examples
    --------
    >>> u, v = mw.zeros(8, shadow=1), mw.zeros(12, int, shadow=2)
    >>> with mw.reflect_init(u, v, periodic=True) as exchange:
    ...     exchange.Start()
    ...     exchange.Wait()
    True
    """
    return _persistent(REFLECT, arrays, (width, periodic, orthogonal, wall, seams))


def reduce_shadow_init(
    *arrays: Array,
    width: Any = None,
    periodic: Any = ...,
    orthogonal: bool = False,
    wall: Any = ...,
    seams: Any = None,
) -> Prequest:
    """A persistent request that does `mw.reduce_shadow` at each `Start`.

    Collective over the arrays' nodes, as is each `Start`.

    Parameters
    ----------
    *arrays : Array
        One or more, on one communicator.
    width, periodic, orthogonal, wall, seams : optional
        As in `mw.reflect`.

    Returns
    -------
    Prequest
        An inactive request.

    Examples
    --------
    >>> u = mw.zeros(8, shadow=1, periodic=True)
    >>> u.padded = 1
    >>> with mw.reduce_shadow_init(u) as exchange:
    ...     exchange.Start()
    ...     exchange.Wait()
    True
    >>> assert u.local[0] == 2
    """
    return _persistent(REDUCE_SHADOW, arrays, (width, periodic, orthogonal, wall, seams))


def _persistent(operation: str, arrays: Sequence[Array], arguments: Sequence[object]) -> Prequest:
    shares = _shares_of(f"{operation}_init", arrays)
    return halo_request(operation, *checked_options(operation, shares, arguments))


def halo_request(operation: str, shares: Sequence[Share], options: Sequence[HaloOptions]) -> Prequest:
    work = halo_work(operation, shares, options)
    if not settings().check:
        return work.persistent()
    for check in halo_checks(f"{operation}_init", shares, options):
        check.start().Wait()
    return Checked(
        work.persistent(), [check.start for check in halo_checks(operation, shares, options)], work
    )
