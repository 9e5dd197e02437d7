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
        periodic: Any = ...,
        orthogonal: bool = False,
        wall: Any = ...,
        *,
        seams: Any = None,
    ) -> Any:
        """`tensor`, shaped as `like.padded`, after `Array.reflect`. Collective over the nodes.

        Parameters
        ----------
        tensor : tensor
            This rank's block with its shadows.
        like : Array
            It only lends its layout, and is never touched.
        width, periodic, orthogonal, wall, seams : optional
            As in `Array.reflect`.

        Returns
        -------
        tensor
            A new tensor, with the shadows filled.

        Examples
        --------
        >>> import jax.numpy as jnp, middleware.jax as mj  # likewise middleware.torch
        >>> u = mw.zeros(8, shadow=1)
        >>> padded = mj.reflect(jnp.pad(jnp.ones(u.local_shape), 1), u, periodic=True)
        >>> assert (padded == 1).all()
        """
        form = self._form_of("tensor", tensor)
        return self._call(halo_map(REFLECT, form, like, width, periodic, orthogonal, wall, seams), tensor)

    def reduce_shadow(
        self,
        tensor: Any,
        like: Array,
        width: Any = None,
        periodic: Any = ...,
        orthogonal: bool = False,
        wall: Any = ...,
        *,
        seams: Any = None,
    ) -> Any:
        """`tensor`, shaped as `like.padded`, after `Array.reduce_shadow`. Collective over the nodes.

        Parameters
        ----------
        tensor : tensor
            This rank's block with its shadows.
        like : Array
            It only lends its layout, and is never touched.
        width, periodic, orthogonal, wall, seams : optional
            As in `Array.reduce_shadow`.

        Returns
        -------
        tensor
            A new tensor, with the shadows added to their sources.

        Examples
        --------
        >>> import torch, middleware.torch as mt  # likewise middleware.jax
        >>> u = mw.zeros(8, shadow=1)
        >>> summed = mt.reduce_shadow(torch.ones(u.padded.shape), u, periodic=True)
        >>> assert summed[1] == 2
        """
        form = self._form_of("tensor", tensor)
        return self._call(
            halo_map(REDUCE_SHADOW, form, like, width, periodic, orthogonal, wall, seams), tensor
        )

    def gmove(self, target: Any, source: Any, target_like: Any, source_like: Any) -> Any:
        """`target` after `mw.gmove(target_like, source_like)`, as if those held the tensors. Collective.

        Parameters
        ----------
        target, source : tensor
            The two sides, of one dtype.
        target_like, source_like : Array, section or None
            An `Array` or a section of one, with the tensor as its padded block; or None, for a tensor that
            each rank has whole.

        Returns
        -------
        tensor
            A new tensor, shaped as `target`.

        Examples
        --------
        >>> import jax.numpy as jnp, middleware.jax as mj  # likewise middleware.torch
        >>> u = mw.zeros(4)
        >>> mj.gmove(jnp.zeros(2), jnp.ones(u.local_shape), None, u[::2]).tolist()
        [1.0, 1.0]
        """
        forms = self._form_of("target", target), self._form_of("source", source)
        keep, move = gmove_maps(*forms, target_like, source_like)
        return self._call(keep, target) + self._call(move, source)

    def allreduce(self, tensor: Any, op: MPI.Op = MPI.SUM, comm: MPI.Comm | None = None) -> Any:
        """The SUM, PROD, MAX or MIN of `tensor` over the ranks. Collective over `comm`.

        Parameters
        ----------
        tensor : tensor
            This rank's values, of the same shape and dtype on all ranks.
        op : MPI.Op
            `MPI.SUM`, `MPI.PROD`, `MPI.MAX` or `MPI.MIN`. `MPI.PROD` has first derivatives only.
        comm : MPI.Intracomm, optional
            By default, `MPI.COMM_WORLD`.

        Returns
        -------
        tensor
            A new tensor, combined cell by cell.

        Examples
        --------
        >>> import torch, middleware.torch as mt  # likewise middleware.jax
        >>> x = torch.ones(2, requires_grad=True)
        >>> (mt.allreduce(x).sum() / MPI.COMM_WORLD.size).backward()
        >>> x.grad.tolist()
        [1.0, 1.0]
        """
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

        Parameters
        ----------
        tensor : tensor
            What to send.
        dest, source : int
            The ranks to send to and receive from, or `MPI.PROC_NULL`. No wildcards.
        tag : int
            The tag of both messages, and of their derivatives.
        comm : MPI.Intracomm, optional
            By default, `MPI.COMM_WORLD`.
        shape : tuple of int, optional
            The shape of what arrives: by default, that of `tensor`.

        Returns
        -------
        tensor
            A new tensor, with the dtype of `tensor`.

        Examples
        --------
        >>> import jax.numpy as jnp, middleware.jax as mj  # likewise middleware.torch
        >>> rank, size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
        >>> mj.sendrecv(jnp.ones(2), dest=(rank + 1) % size, source=(rank - 1) % size).tolist()
        [1.0, 1.0]
        """
        return self._call(
            sendrecv_map(self._form_of("tensor", tensor), dest, source, tag, comm, shape), tensor
        )

    def join(self, tensor: Any, *others: Any) -> Any:
        """`tensor`, made to depend on `others` with a derivative of zero. Local.

        It keeps this rank in the backward pass of calls whose results it does not use.

        Parameters
        ----------
        tensor : tensor
            The values to return, such as a loss.
        *others : tensor
            What it should depend on, of any shapes.

        Returns
        -------
        tensor
            The values of `tensor`.

        Examples
        --------
        >>> import torch, middleware.torch as mt  # likewise middleware.jax
        >>> x = torch.ones(2, requires_grad=True)
        >>> mt.join(torch.zeros(()), mt.allreduce(x)).backward()
        >>> x.grad.tolist()
        [0.0, 0.0]
        """
        for other in others:
            tensor = tensor + self._nothing(other, tensor)
        return tensor

    def _nothing(self, other: Any, tensor: Any) -> Any:
        """A sum of no cells: zero, whatever `other` holds."""
        empty = other.reshape(-1)[:0].real
        return empty.sum(dtype=tensor.real.dtype)
