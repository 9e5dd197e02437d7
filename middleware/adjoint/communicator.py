"""What a tape and a tangent share: their communicators, and the calls on distributed arrays."""

from collections.abc import Callable
from typing import Any

from mpi4py import MPI

from ..arrays.array import Array
from ..arrays.halo import REDUCE_SHADOW, REFLECT, checked_options
from ..binding.replay import Action
from ..context.journal import Journal
from ..geometry.halo_options import HaloOptions
from ..p2p.comm import Comm
from ..requests.async_ids import checked_async_id
from .active import Active, value_of
from .buffers import require_owner
from .collectives import Collectives
from .messaging import Messaging
from .private import private_comm
from .votes import Votes


class Calls(Messaging, Collectives):
    def __init__(self, comm: MPI.Comm | None) -> None:
        self._comm = comm if isinstance(comm, Comm) else Comm(MPI.COMM_WORLD if comm is None else comm)
        self._context = self._comm._context
        self._private = self._context.service(private_comm)
        self._votes = self._context.service(Votes)
        self._journal = self._context.service(Journal)
        self._unfinished = set()

    @property
    def comm(self) -> Comm:
        """The communicator, wrapped. Local."""
        return self._comm

    def reflect(
        self,
        array: Any,
        width: Any = None,
        periodic: Any = ...,
        orthogonal: bool = False,
        async_id: int | None = None,
        wall: Any = ...,
    ) -> None:
        """`Array.reflect` for an active or passive array. Collective over its nodes.

        Parameters
        ----------
        array : active or passive Array
            A whole array, not a section.
        width, periodic, orthogonal, async_id, wall : optional
            As in `Array.reflect`. The value of a wall is a constant.

        Examples
        --------
        >>> tape = mw.Tape()
        >>> u = tape.active(mw.zeros(8, shadow=1))
        >>> tape.reflect(u, periodic=True)
        >>> u.adjoint.padded = 1
        >>> tape.reverse()
        >>> assert u.adjoint.local[0] == 2
        """
        if isinstance(array, Active) and array._owner is self:
            array._exchange(REFLECT, async_id, width, periodic, orthogonal, wall)
        else:
            self._whole(array).reflect(width, periodic, orthogonal, async_id, wall)

    def reduce_shadow(
        self,
        array: Any,
        width: Any = None,
        periodic: Any = ...,
        orthogonal: bool = False,
        async_id: int | None = None,
        wall: Any = ...,
    ) -> None:
        """`Array.reduce_shadow` for an active or passive array. Collective over its nodes.

        Parameters
        ----------
        array : active or passive Array
            A whole array, not a section.
        width, periodic, orthogonal, async_id, wall : optional
            As in `Array.reduce_shadow`.

        Examples
        --------
        >>> tape = mw.Tape()
        >>> u = tape.active(mw.zeros(8, shadow=1))
        >>> tape.reduce_shadow(u, periodic=True)
        >>> u.adjoint.local = 1
        >>> tape.reverse()
        >>> assert (u.adjoint.padded == 1).all()
        """
        if isinstance(array, Active) and array._owner is self:
            array._exchange(REDUCE_SHADOW, async_id, width, periodic, orthogonal, wall)
        else:
            self._whole(array).reduce_shadow(width, periodic, orthogonal, async_id, wall)

    def gmove(self, target: Any, source: Any, async_id: int | None = None) -> None:
        """`mw.gmove`, whose sides may be active arrays or sections of them, such as `x[::2, 3]`.

        Collective as `mw.gmove` is; a side is active on all ranks or none.

        Parameters
        ----------
        target : active or passive Array, section or ndarray
            What is written.
        source : active or passive Array, section or ndarray, or scalar
            What is read. A passive source is a constant.
        async_id : int, optional
            As in `mw.gmove`.

        Examples
        --------
        >>> tape = mw.Tape()
        >>> x, y = tape.active(mw.zeros(6)), tape.active(mw.zeros(3))
        >>> tape.gmove(y, x[::2])
        >>> y.adjoint.local = 1
        >>> tape.reverse()
        >>> x.adjoint.gather(root=None)
        array([1., 0., 1., 0., 1., 0.])
        """
        for name, side in ("target", target), ("source", source):
            if isinstance(side, Active):
                require_owner(self, name, side)
        self._gmove(target, source, async_id)

    def _whole(self, array: Any) -> Array:
        if isinstance(array, Active):
            require_owner(self, "array", array)
        value = value_of(array)
        if not isinstance(value, Array):
            raise TypeError(f"array holds a {type(value).__name__}; pass a whole mw.Array, active or not")
        return value

    def _halo_action(self, array: Active, operation: str, async_id: Any, given: tuple[Any, ...]) -> Action:
        """What a call comes to, each time it is made with these arguments."""
        share = self._whole(array)._share
        (options,) = checked_options(operation, [share], given, blocking=async_id is None)
        return self._halo(array, operation, options, None if async_id is None else checked_async_id(async_id))

    def _halo(
        self, array: Active, operation: str, options: HaloOptions, async_id: int | None
    ) -> Callable[[], object]:
        raise NotImplementedError

    def _gmove(self, target: Any, source: Any, async_id: int | None) -> None:
        raise NotImplementedError
