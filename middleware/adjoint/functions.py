"""The differentiable functions, for any framework that can bind a `Map`."""

from collections.abc import Callable
from typing import Any

from mpi4py import MPI

from ..arrays.array import Array
from ..arrays.halo import REDUCE_SHADOW, REFLECT
from .maps import Form, Map, allreduce_map, gmove_maps, halo_map, sendrecv_map


class Functions:
    def __init__(self, form_of: Callable[[str, Any], Form], call: Callable[[Map, Any], Any]) -> None:
        self._form_of, self._call = form_of, call

    def reflect(
        self,
        tensor: Any,
        like: Array,
        width: Any = None,
        periodic: Any = False,
        orthogonal: bool = False,
        wall: Any = None,
    ) -> Any:
        """`tensor`, shaped as `like.padded`, after `Array.reflect`. Collective over the nodes."""
        form = self._form_of("tensor", tensor)
        return self._call(halo_map(REFLECT, form, like, width, periodic, orthogonal, wall), tensor)

    def reduce_shadow(
        self,
        tensor: Any,
        like: Array,
        width: Any = None,
        periodic: Any = False,
        orthogonal: bool = False,
        wall: Any = None,
    ) -> Any:
        """`tensor`, shaped as `like.padded`, after `Array.reduce_shadow`. Collective over the nodes."""
        form = self._form_of("tensor", tensor)
        return self._call(halo_map(REDUCE_SHADOW, form, like, width, periodic, orthogonal, wall), tensor)

    def gmove(self, target: Any, source: Any, target_like: Any, source_like: Any) -> Any:
        """`target` after `mw.gmove(target_like, source_like)`, as if those held the tensors. Collective.

        A `like` is an `Array` or a section of one, with the tensor as its padded block; or None, for a tensor
        that each rank has whole.
        """
        forms = self._form_of("target", target), self._form_of("source", source)
        keep, move = gmove_maps(*forms, target_like, source_like)
        return self._call(keep, target) + self._call(move, source)

    def allreduce(self, tensor: Any, op: MPI.Op = MPI.SUM, comm: MPI.Comm | None = None) -> Any:
        """The SUM, PROD, MAX or MIN of `tensor` over the ranks. Collective over `comm`."""
        return self._call(allreduce_map(self._form_of("tensor", tensor), op, comm), tensor)

    def sendrecv(
        self,
        tensor: Any,
        dest: int,
        source: int,
        tag: int = 0,
        comm: MPI.Comm | None = None,
        shape: tuple[int, ...] | None = None,
    ) -> Any:
        """Send `tensor` to `dest`, and return what `source` sends: zeros, from `MPI.PROC_NULL`. Local.

        The result has the dtype of `tensor`, and by default its shape.
        """
        return self._call(
            sendrecv_map(self._form_of("tensor", tensor), dest, source, tag, comm, shape), tensor
        )

    def join(self, tensor: Any, *others: Any) -> Any:
        """`tensor`, made to depend on `others` with a derivative of zero. Local.

        It keeps this rank in the backward pass of calls whose results it does not use.
        """
        for other in others:
            tensor = tensor + self._nothing(other, tensor)
        return tensor

    def _nothing(self, other: Any, tensor: Any) -> Any:
        """A sum of no cells: zero, whatever `other` holds."""
        empty = other.reshape(-1)[:0].real
        return empty.sum(dtype=tensor.real.dtype)
