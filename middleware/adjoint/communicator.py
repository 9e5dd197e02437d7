"""What a tape and a tangent share: their communicators, and the calls on distributed arrays."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from typing import Any, NamedTuple, Self, TypeVar
from weakref import WeakKeyDictionary

from mpi4py import MPI

from ..arrays.array import Array
from ..arrays.fields import _shares_of, halo_request
from ..arrays.gmove import gmove_init
from ..arrays.halo import REDUCE_SHADOW, REFLECT, checked_options
from ..arrays.partitioned_reflect import partitioned_reflect_init
from ..arrays.share import Share
from ..binding.replay import Action
from ..context.journal import Journal
from ..geometry.halo_options import HaloOptions
from ..gpu.devices import allocate, device_of
from ..p2p.comm import Comm
from ..requests.async_ids import checked_async_id
from ..requests.lifetime import require_mpi_for
from ..requests.request import Prequest
from .active import Active, value_of
from .buffers import require_owner
from .messaging import ActiveMessaging
from .node_collectives import NodeCollectives
from .votes import Votes

ActiveT = TypeVar("ActiveT", bound=Active)


class HaloCall(NamedTuple):
    """The arrays of a call, and then the others that its seams name, each with its options."""

    operation: str
    values: list[Share]
    options: list[HaloOptions]
    derivatives: list[Share]
    """As `values`, but of the active arrays and their seams."""
    linear: list[HaloOptions]


def _zero_derivative(passive: Share) -> Share:
    zeros = allocate(passive.padded.shape, passive.padded.dtype, passive.order, device_of(passive.padded))
    return replace(passive, padded=zeros, identity=(passive.identity, "passive"))


class Calls(ActiveMessaging, NodeCollectives):
    _origin: Any = None
    """The tape or tangent whose `on` made this one. They share all but what `_connect` sets."""

    def __init__(self, comm: MPI.Comm | None) -> None:
        self._connect(MPI.COMM_WORLD if comm is None else comm)
        self._journal = self._context.service(Journal)
        self._unfinished = set()
        self._derivatives: WeakKeyDictionary[Share, Share] = WeakKeyDictionary()
        """The latest of each array, for the seams that name the plain array."""
        self._activations = 0

    def _connect(self, comm: MPI.Comm) -> None:
        require_mpi_for(comm, type(self).__name__)
        if isinstance(comm, MPI.Comm) and comm and comm.Is_inter():
            raise ValueError(f"comm={comm!r} is an intercommunicator: pass comm.Merge() instead")
        self._comm = comm if isinstance(comm, Comm) else Comm(comm)
        self._context, self._all_nodes = self._comm._context, None
        self._votes = self._context.service(Votes)

    @property
    def _owner(self) -> Any:
        """Of the active data."""
        return self._origin or self

    @property
    def comm(self) -> Comm:
        """The communicator, wrapped. Local."""
        return self._comm

    def on(self, comm: MPI.Comm) -> Self:
        """The same calls on another communicator, with the same active data and record.

        Collective over `comm`, and for a tape so is each `reverse` from then on, until `comm` is freed.

        Parameters
        ----------
        comm : MPI.Intracomm
            Any communicator of this rank's, wrapped or not.

        Returns
        -------
        Tape or Tangent
            Its ranks, such as a `root` or a `dest`, are those of `comm`.

        Examples
        --------
        >>> tape = mw.Tape()
        >>> row = tape.on(mw.Nodes((-1, -1))["*", :].comm)
        >>> x, total = tape.active(np.ones(1)), tape.active(np.zeros(1))
        >>> row.Allreduce(x, total)
        >>> total.adjoint = 1
        >>> tape.reverse()
        >>> assert x.adjoint == row.comm.size
        """
        if not isinstance(comm, MPI.Comm):
            raise TypeError(f"comm={comm!r}: pass an mpi4py communicator; of mw.Nodes, their .comm")
        other = copy(self)
        other._origin = self._owner
        other._connect(comm)
        other._join()
        return other

    def _join(self) -> None:
        """Take up the communicator that `_connect` has set. Collective over it."""
        raise NotImplementedError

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
        if isinstance(array, Active) and (array._owner is self or array._owner is self._origin):
            activations = seams is None or array._owner._activations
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
        if isinstance(array, Active) and (array._owner is self or array._owner is self._origin):
            activations = seams is None or array._owner._activations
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
        self._require_sides(target, source)
        self._gmove(target, source, async_id)

    def reflect_init(
        self,
        *arrays: Any,
        width: Any = None,
        periodic: Any = ...,
        orthogonal: bool = False,
        wall: Any = ...,
        seams: Any = None,
    ) -> Prequest:
        """`mw.reflect_init` for active and passive arrays. Collective over their nodes, as is each `Start`.

        Parameters
        ----------
        *arrays : active or passive Array
            One or more. Each is active on all ranks or on none.
        width, periodic, orthogonal, wall, seams : optional
            As in `reflect`.

        Returns
        -------
        Prequest
            An inactive request. A tape records each of its rounds.

        Examples
        --------
        >>> tangent = mw.Tangent()
        >>> u = tangent.active(mw.zeros(8, shadow=1, periodic=True))
        >>> u.tangent.local = 1
        >>> with tangent.reflect_init(u) as exchange:
        ...     exchange.Start()
        ...     exchange.Wait()
        True
        >>> assert (u.tangent.padded == 1).all()
        """
        return self._halo_init(REFLECT, arrays, (width, periodic, orthogonal, wall, seams))

    def reduce_shadow_init(
        self,
        *arrays: Any,
        width: Any = None,
        periodic: Any = ...,
        orthogonal: bool = False,
        wall: Any = ...,
        seams: Any = None,
    ) -> Prequest:
        """`mw.reduce_shadow_init` for active and passive arrays. Collective as `reflect_init` is.

        Parameters
        ----------
        *arrays : active or passive Array
            One or more. Each is active on all ranks or on none.
        width, periodic, orthogonal, wall, seams : optional
            As in `reduce_shadow`.

        Returns
        -------
        Prequest
            An inactive request. A tape records each of its rounds.

        Examples
        --------
        >>> tangent = mw.Tangent()
        >>> u = tangent.active(mw.zeros(8, shadow=1, periodic=True))
        >>> u.tangent.padded = 1
        >>> with tangent.reduce_shadow_init(u) as exchange:
        ...     exchange.Start()
        ...     exchange.Wait()
        True
        >>> assert u.tangent.local[0] == 2
        """
        return self._halo_init(REDUCE_SHADOW, arrays, (width, periodic, orthogonal, wall, seams))

    def partitioned_reflect_init(
        self,
        array: Any,
        partitions: int,
        axis: int = 0,
        *,
        width: Any = None,
        periodic: Any = ...,
        orthogonal: bool = False,
        wall: Any = ...,
        seams: Any = None,
    ) -> Prequest:
        """`mw.partitioned_reflect_init` for an active or passive array.

        Collective over its nodes, as is each `Start`.

        Parameters
        ----------
        array : active or passive Array
            A whole array, not a section.
        partitions, axis : int
            As in `mw.partitioned_reflect_init`.
        width, periodic, orthogonal, wall, seams : optional
            As in `reflect`.

        Returns
        -------
        Prequest
            An inactive request, with `slabs`. A slab's adjoint is added at the place of its `Pready`.

        Examples
        --------
        >>> tape = mw.Tape()
        >>> u = tape.active(mw.zeros(8, shadow=1, periodic=True))
        >>> with tape.partitioned_reflect_init(u, 2) as halo:
        ...     halo.Start()
        ...     halo.Pready_list([1, 0])
        ...     halo.Wait()
        True
        >>> u.adjoint.padded = 1
        >>> tape.reverse()
        >>> assert u.adjoint.local[0] == 2
        """
        value, given = self._whole(array), (width, periodic, orthogonal, wall, seams)
        call = self._halo_call(REFLECT, [array], given) if isinstance(array, Active) else None
        request = partitioned_reflect_init(
            value,
            partitions,
            axis,
            width=width,
            periodic=periodic,
            orthogonal=orthogonal,
            wall=wall,
            seams=seams,
        )
        return self._in_slabs(array, call, request, axis % value.padded.ndim) if call else request

    def gmove_init(self, target: Any, source: Any) -> Prequest:
        """`mw.gmove_init`, whose sides may be active. Collective as `gmove` is, as is each `Start`.

        Parameters
        ----------
        target, source : active or passive Array, section or ndarray
            As in `gmove`.

        Returns
        -------
        Prequest
            An inactive request. A tape records each of its rounds.

        Examples
        --------
        >>> tape = mw.Tape()
        >>> x, y = tape.active(mw.zeros(6)), tape.active(mw.zeros(3))
        >>> with tape.gmove_init(y, x[::2]) as move:
        ...     move.Start()
        ...     move.Wait()
        True
        >>> y.adjoint.local = 1
        >>> tape.reverse()
        >>> x.adjoint.gather(root=None)
        array([1., 0., 1., 0., 1., 0.])
        """
        self._require_sides(target, source)
        request = gmove_init(value_of(target), value_of(source))
        return self._moving(target, source, request) if isinstance(target, Active) else request

    def _require_sides(self, target: Any, source: Any) -> None:
        for name, side in ("target", target), ("source", source):
            if isinstance(side, Active):
                require_owner(self._owner, name, side)

    def _noted(self, active: ActiveT) -> ActiveT:
        if isinstance(active._value, Array):
            self._derivatives[active._value._share] = active._derivative._share
            self._owner._activations += 1
        return active

    def _whole(self, array: Any) -> Array:
        if isinstance(array, Active):
            require_owner(self._owner, "array", array)
        value = value_of(array)
        if not isinstance(value, Array):
            raise TypeError(
                f"array holds an object of type {type(value).__name__}; pass a whole mw.Array, active or not"
            )
        return value

    def _halo_action(self, array: Active, operation: str, async_id: Any, given: tuple[Any, ...]) -> Action:
        """What a call comes to, each time it is made with these arguments."""
        if isinstance(given[0], Active | Array):
            raise TypeError(
                f"width is {given[0]}; with derivatives, make a call of {operation} for each array, "
                f"or one request for all with {operation}_init"
            )
        call = self._halo_call(operation, [array], given, async_id is None)
        return self._halo(array, call, None if async_id is None else checked_async_id(async_id))

    def _halo_init(self, operation: str, arrays: Sequence[Any], given: tuple[Any, ...]) -> Prequest:
        call = self._halo_call(operation, arrays, given)
        return (
            self._halo_request(call)
            if call.derivatives
            else halo_request(operation, call.values, call.options)
        )

    def _halo_call(
        self, operation: str, arrays: Sequence[Any], given: tuple[Any, ...], blocking: bool = True
    ) -> HaloCall:
        shares = _shares_of(operation, [*map(self._whole, arrays)])
        values, options = followed = checked_options(operation, shares, given, blocking)
        named: dict[Share, Share] = {}
        for k, array in enumerate(arrays):
            own = isinstance(array, Active) and array._derivative._share
            if own and named.setdefault(shares[k], own) is not own:
                raise ValueError(f"arrays[{k}] is named with two different derivatives; name it once")
        if not named:
            return HaloCall(operation, values, options, [], [])
        if len(named) < len(arrays):
            seams = given[-1] and [seam for seam in given[-1] if seam._target in named]
            followed = checked_options(operation, [*named], (*given[:-1], seams), blocking)
        for k, seam in enumerate(given[-1] or ()):
            owner, derivative = seam._activation or (None, seam._source)
            if owner and (
                owner() is not self._owner or named.setdefault(seam._source, derivative) is not derivative
            ):
                raise ValueError(
                    f"the source of seams[{k}] was made active by another Tape or Tangent, or by another "
                    "call of active() than the rest of its array; take them all from one"
                )
        derivatives = [
            named.get(each) or self._derivatives.get(each) or _zero_derivative(each) for each in followed[0]
        ]
        return HaloCall(operation, values, options, derivatives, [each.zeroed for each in followed[1]])

    def _halo(self, array: Active, call: HaloCall, async_id: int | None) -> Callable[[], object]:
        raise NotImplementedError

    def _halo_request(self, call: HaloCall) -> Prequest:
        raise NotImplementedError

    def _in_slabs(self, array: Active, call: HaloCall, plain: Any, axis: int) -> Prequest:
        """`plain` is the partitioned reflect of the values."""
        raise NotImplementedError

    def _gmove(self, target: Any, source: Any, async_id: int | None) -> None:
        raise NotImplementedError

    def _moving(self, target: Active, source: Any, plain: Prequest) -> Prequest:
        """`plain` is the persistent gmove of the values."""
        raise NotImplementedError
