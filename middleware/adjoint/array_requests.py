"""Persistent requests on active arrays, made of plain ones."""

from collections.abc import Callable, MutableSet, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from ..requests.composite import OwnWait, PersistentComposite, Steps
from ..requests.request import Prequest, Request
from .partitioned import PartitionedComposite, free_all


def together(
    parts: Sequence[Prequest],
    unfinished: MutableSet[Request],
    around: Callable[[], AbstractContextManager[object]] = nullcontext,
) -> Prequest:
    """Each of its rounds is one of all the `parts`, inside `around()`, and ends at its own wait."""

    def steps() -> Steps[None]:
        with around():
            for part in parts:
                part.Start()
            yield OwnWait(parts)
            for part in parts:
                part.Wait()

    return PersistentComposite(steps, parts[0], partial(free_all, parts), unfinished=unfinished)


class ActivePartitionedReflect(PartitionedComposite):
    @property
    def slabs(self) -> Any:
        """`array.local[slabs[k]]` is partition k. Local."""
        return self._inner[0].slabs
