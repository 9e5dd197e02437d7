"""A call as a flat list of words, which finds its map in the cache.

`torch.compile` traces `spell`, and takes the words for constants. So it stays plain Python, and a word is
never a container, nor an object that the compiled function may have made, such as a wall.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from enum import Enum, auto
from numbers import Number
from typing import Any

import numpy as np
from mpi4py import MPI

from ..arrays.halo import REDUCE_SHADOW, REFLECT
from ..arrays.seams import Seam
from ..arrays.sections import Subscriptable
from ..binding import _core
from ..geometry.walls import Dirichlet, Neumann, PhysicalWall
from ..transfer.cache import cache
from .halo_maps import Halo, HaloTensor, WallTensor
from .likeness import Same
from .maps import Communication, Form, Map
from .move_maps import Gmove
from .reduction_maps import Allreduce
from .sendrecv_maps import Sendrecv


class Mark(Enum):
    """Stands before the words of something that has parts."""

    __hash__ = object.__hash__  # an Enum's own is written in Python

    TUPLE, LIST, DIRICHLET, NEUMANN, FORM, WALL_TENSOR = auto(), auto(), auto(), auto(), auto(), auto()


_PLAIN = frozenset([int, str, type(None), Mark])
_communicators: dict[Hashable, MPI.Comm] = {}


def spell(argument: Any, words: list[Any], other: Callable[[Any], list[Any]]) -> None:
    """Add to `words`. `other` gives those for anything but a sequence or a wall."""
    if isinstance(argument, (tuple, list)):
        words += [Mark.TUPLE if isinstance(argument, tuple) else Mark.LIST, len(argument)]
        for part in argument:
            spell(part, words, other)
    elif isinstance(argument, PhysicalWall):
        words += [Mark.DIRICHLET if isinstance(argument, Dirichlet) else Mark.NEUMANN, argument._on_point]
        words += other(argument._value)
    elif isinstance(argument, np.ndarray):  # only a profile is read anew
        spell(argument.tolist(), words, other)
    else:
        words += other(argument)


def map_of(words: Sequence[Any], dtype_of: Callable[[Any], np.dtype[Any]]) -> Map:
    """`dtype_of` gives NumPy's dtype for one of the framework's."""
    owners: list[object] = []
    key: Any = (
        _core.engine.replay_scope,
        *[word if type(word) in _PLAIN else _key_of(word, owners) for word in words],
    )
    found: Map | None = cache.find(key)
    if found is None:
        found = cache.get(key, lambda: Map(_communication(words, dtype_of)), owners)
        _note_communicators(key, words)
    return found


def _note_communicators(key: Hashable, words: Sequence[Any]) -> None:
    """A map keeps our duplicates of its communicator, and MPI has few. So those of freed ones must go."""
    for comm in (word for word in words if isinstance(word, MPI.Comm)):
        for old in [each for each, its in _communicators.items() if not its or each not in cache.entries]:
            cache.forget(old)
            del _communicators[old]
        _communicators[key] = comm


def _key_of(word: Any, owners: list[object]) -> object:
    """Equal only for words that mean the same, as 0.0 and -0.0, or 1 and True, do not."""
    if type(word) is bool:
        return (word,)
    if isinstance(word, Subscriptable):
        owners.append(word._as_section()._array)
        return id(owners[-1]), type(word), word._code
    if isinstance(word, Number | np.generic):
        return type(word), repr(word.item() if isinstance(word, np.generic) else word)
    if isinstance(word, MPI.Op):
        return MPI.Op, word.handle
    return word if isinstance(word, Seam | np.dtype) else Same(word)


def _communication(words: Sequence[Any], dtype_of: Callable[[Any], np.dtype[Any]]) -> Communication:
    unread = iter(words)
    name = next(unread)
    arguments = [_read(word, unread, dtype_of) for word in unread]
    if name not in (REFLECT, REDUCE_SHADOW):
        kinds: dict[str, Callable[..., Communication]] = {
            "gmove": Gmove,
            "allreduce": Allreduce,
            "sendrecv": Sendrecv,
        }
        return kinds[name](*arguments)
    width, orthogonal, seams, count, *rest = arguments
    size = len(HaloTensor._fields)
    fields = [HaloTensor(*rest[k * size : (k + 1) * size]) for k in range(count)]
    return Halo(name, fields, rest[count * size :], width, orthogonal, seams)


def _read(word: Any, unread: Iterator[Any], dtype_of: Callable[[Any], np.dtype[Any]]) -> Any:
    def part() -> Any:
        return _read(next(unread), unread, dtype_of)

    if type(word) is not Mark:
        return word
    if word in (Mark.TUPLE, Mark.LIST):
        return (tuple if word is Mark.TUPLE else list)(part() for _ in range(next(unread)))
    if word is Mark.FORM:
        dtype = dtype_of(next(unread))
        return Form(tuple(next(unread) for _ in range(next(unread))), dtype)
    if word is Mark.WALL_TENSOR:
        return WallTensor(next(unread), *part())
    on_point = next(unread)
    return (Dirichlet if word is Mark.DIRICHLET else Neumann)(part(), on_point=on_point)
