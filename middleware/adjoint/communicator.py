"""What a tape and a tangent share: their communicators, and the calls on distributed arrays."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from mpi4py import MPI

from ..arrays.array import Array
from ..arrays.halo import REDUCE_SHADOW, REFLECT, checked_options
from ..arrays.share import Share
from ..binding.replay import Action
from ..context.journal import Journal
from ..geometry.halo_options import HaloOptions
from ..gpu.devices import allocate, device_of
from ..p2p.comm import Comm
from ..requests.async_ids import checked_async_id
from .active import Active, value_of
from .buffers import require_owner
from .collectives import Collectives
from .messaging import Messaging
from .votes import Votes

ActiveT = TypeVar("ActiveT", bound=Active)


class HaloCall(NamedTuple):
    """Each list has an entry for the active array, and then for the others that its seams name."""

    operation: str
    values: list[Share]
    derivatives: list[Share]
    options: list[HaloOptions]


def _zero_derivative(passive: Share) -> Share:
    zeros = allocate(passive.padded.shape, passive.padded.dtype, passive.order, device_of(passive.padded))
    return replace(passive, padded=zeros, identity=(passive.identity, "passive"))


class Calls(Messaging, Collectives):
    def __init__(self, comm: MPI.Comm | None) -> None:
        self._comm = comm if isinstance(comm, Comm) else Comm(MPI.COMM_WORLD if comm is None else comm)
        self._context = self._comm._context
        self._private = self._context.channel.comm
        self._votes = self._context.service(Votes)
        self._journal = self._context.service(Journal)
        self._unfinished = set()
        self._derivatives: WeakKeyDictionary[Share, Share] = WeakKeyDictionary()
        """The latest of each array, for the seams that name the plain array."""
        self._activations = 0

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
        *,
        seams: Any = None,
    ) -> None:
        """`Array.reflect` for an active or passive array. Collective over its nodes.

        Parameters
        ----------
        array : active or passive Array
            A whole array, not a section.
        width, periodic, orthogonal, async_id, wall, seams : optional
            As in `Array.reflect`. The value of a wall is a constant, and so is the source of a seam
            unless its array has been made active here.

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
            activations = seams is None or self._activations
            array._exchange(REFLECT, async_id, activations, width, periodic, orthogonal, wall, seams)
        else:
            self._whole(array).reflect(width, periodic, orthogonal, async_id, wall, seams=seams)

    def reduce_shadow(
        self,
        array: Any,
        width: Any = None,
        periodic: Any = ...,
        orthogonal: bool = False,
        async_id: int | None = None,
        wall: Any = ...,
        *,
        seams: Any = None,
    ) -> None:
        """`Array.reduce_shadow` for an active or passive array. Collective over its nodes.

        Parameters
        ----------
        array : active or passive Array
            A whole array, not a section.
        width, periodic, orthogonal, async_id, wall, seams : optional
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
            activations = seams is None or self._activations
            array._exchange(REDUCE_SHADOW, async_id, activations, width, periodic, orthogonal, wall, seams)
        else:
            self._whole(array).reduce_shadow(width, periodic, orthogonal, async_id, wall, seams=seams)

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

    def _noted(self, active: ActiveT) -> ActiveT:
        if isinstance(active._value, Array):
            self._derivatives[active._value._share] = active._derivative._share
            self._activations += 1
        return active

    def _whole(self, array: Any) -> Array:
        if isinstance(array, Active):
            require_owner(self, "array", array)
        value = value_of(array)
        if not isinstance(value, Array):
            raise TypeError(f"array holds a {type(value).__name__}; pass a whole mw.Array, active or not")
        return value

    def _halo_action(self, array: Active, operation: str, async_id: Any, given: tuple[Any, ...]) -> Action:
        """What a call comes to, each time it is made with these arguments."""
        if isinstance(given[0], Active | Array):
            raise TypeError(
                f"width is {given[0]}; with derivatives, make a call of {operation} for each array"
            )
        values, options = checked_options(operation, [self._whole(array)._share], given, async_id is None)
        named = {values[0]: array._derivative._share}
        for k, seam in enumerate(given[-1] or ()):
            owner, derivative = seam._activation or (None, None)
            if owner and (
                owner() is not self or named.setdefault(seam._source, derivative) is not derivative
            ):
                raise ValueError(
                    f"the source of seams[{k}] was made active by another Tape or Tangent, or by another "
                    "call of active() than the rest of its array; take them all from one"
                )
        derivatives = [
            named.get(each) or self._derivatives.get(each) or _zero_derivative(each) for each in values
        ]
        call = HaloCall(operation, values, derivatives, options)
        return self._halo(array, call, None if async_id is None else checked_async_id(async_id))

    def _halo(self, array: Active, call: HaloCall, async_id: int | None) -> Callable[[], object]:
        raise NotImplementedError

    def _gmove(self, target: Any, source: Any, async_id: int | None) -> None:
        raise NotImplementedError
