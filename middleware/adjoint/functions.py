"""The differentiable functions, for any framework that can bind a `Map`. `torch.compile` traces this file."""

from collections.abc import Callable
from typing import Any, Protocol

from mpi4py import MPI

from ..arrays.array import Array
from ..arrays.halo import REDUCE_SHADOW, REFLECT
from ..arrays.sections import Subscriptable
from .spelling import Mark, spell


class Framework(Protocol):
    def is_tensor(self, value: object) -> bool:
        """Whether a wall's value is an input of the call, rather than a constant."""

    def tensor(self, name: str, value: object) -> Any:
        """`value` as a tensor. It raises if that is none."""

    def cast(self, value: Any, like: Any) -> Any: ...
    def is_inexact(self, tensor: Any) -> bool: ...
    def flatten(self, tree: object) -> tuple[list[str], list[Any], Any]:
        """The path of each leaf, the leaves, and a structure with `flatten_up_to` and `unflatten`."""

    def call(self, words: list[Any], tensors: list[Any]) -> list[Any]:
        """The results of the map that the `words` spell."""


class Functions:
    def __init__(self, framework: Framework) -> None:
        self._framework = framework

    def reflect(
        self,
        tensor: Any,
        like: Any,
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
        tensor : tensor or pytree
            This rank's block with its shadows, after any batch axes. A pytree takes one message per peer.
        like : Array or pytree
            One for all tensors, or one for each. It lends its layout and defaults, and is never touched.
        width, periodic, orthogonal, wall, seams : optional
            As in `Array.reflect`. A wall's value may be a tensor. The arrays of seams must be likes.

        Returns
        -------
        tensor or pytree
            New tensors, with the shadows filled.

        Examples
        --------
        >>> import jax.numpy as jnp, middleware.jax as mj  # likewise middleware.torch
        >>> u = mw.zeros(8, shadow=1)
        >>> padded = mj.reflect(jnp.pad(jnp.ones(u.local_shape), 1), u, periodic=True)
        >>> assert (padded == 1).all()
        """
        return self._halo(REFLECT, tensor, like, width, periodic, orthogonal, wall, seams)

    def reduce_shadow(
        self,
        tensor: Any,
        like: Any,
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
        tensor : tensor or pytree
            This rank's block with its shadows, after any batch axes. A pytree takes one message per peer.
        like : Array or pytree
            One for all tensors, or one for each. It lends its layout and defaults, and is never touched.
        width, periodic, orthogonal, wall, seams : optional
            As in `Array.reduce_shadow`.

        Returns
        -------
        tensor or pytree
            New tensors, with the shadows added to their sources.

        Examples
        --------
        >>> import torch, middleware.torch as mt  # likewise middleware.jax
        >>> u = mw.zeros(8, shadow=1)
        >>> summed = mt.reduce_shadow(torch.ones(u.padded.shape), u, periodic=True)
        >>> assert summed[1] == 2
        """
        return self._halo(REDUCE_SHADOW, tensor, like, width, periodic, orthogonal, wall, seams)

    def gmove(self, target: Any, source: Any, target_like: Any, source_like: Any) -> Any:
        """`target` after `mw.gmove(target_like, source_like)`, as if those held the tensors. Collective.

        Parameters
        ----------
        target, source : tensor or pytree
            The two sides, with the same dtype and batch axes. Pytrees take a call for each tensor.
        target_like, source_like : Array, section, None or pytree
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
        paths, targets, structure = self._framework.flatten(target)
        sources = _matched("source", source, structure) if paths != [""] else [source]
        takers = _likes("target_like", target_like, structure, len(paths))
        givers = _likes("source_like", source_like, structure, len(paths))
        for k in _in_order(paths):
            sides = {f"target{paths[k]}": targets[k], f"source{paths[k]}": sources[k]}
            targets[k] = self._one("gmove", sides, takers[k], givers[k])
        return structure.unflatten(targets)

    def allreduce(self, tensor: Any, op: MPI.Op = MPI.SUM, comm: MPI.Comm | None = None) -> Any:
        """The SUM, PROD, MAX or MIN of `tensor` over the ranks. Collective over `comm`.

        Parameters
        ----------
        tensor : tensor or pytree
            This rank's values, of the same shape and dtype on all ranks.
        op : MPI.Op
            `MPI.SUM`, `MPI.PROD`, `MPI.MAX` or `MPI.MIN`.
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
        return self._each("allreduce", tensor, op, comm)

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
        tensor : tensor or pytree
            What to send. A pytree takes a message for each tensor.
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
        return self._each("sendrecv", tensor, dest, source, tag, comm, shape)

    def join(self, tensor: Any, *others: Any) -> Any:
        """`tensor`, made to depend on `others` with a derivative of zero. Local.

        It keeps this rank in the backward pass of calls whose results it does not use.

        Parameters
        ----------
        tensor : tensor or pytree
            The values to return, such as a loss.
        *others : tensor or pytree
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
        framework = self._framework
        _, leaves, structure = framework.flatten(tensor)
        leaves = [framework.tensor("tensor", leaf) for leaf in leaves]
        for other in framework.flatten(others)[1]:
            zero = nothing_of(framework.tensor("others", other))
            leaves = [
                each + framework.cast(zero, each) if framework.is_inexact(each) else each for each in leaves
            ]
        return structure.unflatten(leaves)

    def _halo(
        self,
        operation: str,
        tree: Any,
        like: Any,
        width: Any,
        periodic: Any,
        orthogonal: bool,
        wall: Any,
        seams: Any,
    ) -> Any:
        paths, leaves, structure = self._framework.flatten(tree)
        likes, order = _likes("like", like, structure, len(paths)), _in_order(paths)
        tensors = [self._framework.tensor(f"tensor{paths[k]}", leaves[k]) for k in order]
        words: list[Any] = [operation]
        for argument in width, orthogonal, seams, len(order):
            spell(argument, words, _as_it_is)
        for place, k in enumerate(order):
            own, has_defaults = likes[k], isinstance(likes[k], Array)
            words += [f"tensor{paths[k]}", *_form(tensors[place]), own]
            spell(own._share.periodic if periodic is ... and has_defaults else periodic, words, _as_it_is)
            sides = own._share.wall if wall is ... and has_defaults else wall
            spell(sides, words, self._wall_speller(tensors[place], tensors))
        for value in tensors[len(order) :]:
            words += _form(value)
        for k, result in zip(order, self._framework.call(words, tensors) if order else [], strict=True):
            leaves[k] = result
        return structure.unflatten(leaves)

    def _wall_speller(self, field: Any, inputs: list[Any]) -> Callable[[Any], list[Any]]:
        def words_of(value: Any) -> list[Any]:
            if not self._framework.is_tensor(value):
                return [value]
            value = self._framework.tensor("wall", value)
            inputs.append(self._framework.cast(value, field))
            return [Mark.WALL_TENSOR, len(inputs) - 1, *_form(value)]

        return words_of

    def _each(self, operation: str, tree: Any, *arguments: Any) -> Any:
        paths, leaves, structure = self._framework.flatten(tree)
        for k in _in_order(paths):
            leaves[k] = self._one(operation, {f"tensor{paths[k]}": leaves[k]}, *arguments)
        return structure.unflatten(leaves)

    def _one(self, operation: str, named: dict[str, Any], *arguments: Any) -> Any:
        tensors = [self._framework.tensor(name, value) for name, value in named.items()]
        words = [operation, *[word for tensor in tensors for word in _form(tensor)]]
        for argument in arguments:
            spell(argument, words, _as_it_is)
        return self._framework.call(words, tensors)[0]


def nothing_of(tensor: Any) -> Any:
    """A sum of no cells: it is zero whatever `tensor` holds, and yet depends on it."""
    return tensor[None][:0].real.sum()


def _as_it_is(value: object) -> list[Any]:
    return [value]


def _form(tensor: Any) -> list[Any]:
    return [Mark.FORM, tensor.dtype, tensor.ndim, *tensor.shape]


def _in_order(paths: list[str]) -> list[int]:
    """The same on all ranks, in whatever order each has filled its dicts."""
    return [k for _, k in sorted([(path, k) for k, path in enumerate(paths)])]


def _likes(name: str, like: Any, structure: Any, count: int) -> list[Any]:
    return (
        [like] * count if like is None or isinstance(like, Subscriptable) else _matched(name, like, structure)
    )


def _matched(name: str, tree: Any, structure: Any) -> list[Any]:
    try:
        return list(structure.flatten_up_to(tree))
    except ValueError as error:
        raise ValueError(f"{name} does not match the tensors ({error}); give it the same structure") from None
