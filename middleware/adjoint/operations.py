"""What a tape or a tangent needs of composite requests."""

from collections.abc import Callable, Generator, MutableSet

from mpi4py import MPI

from ..requests.composite import Awaited, Composite, OwnWait
from ..requests.request import Request

Steps = Generator[Awaited, MPI.Status, MPI.Status | None]
"""Those of a message: each `yield` gives a status, and the result is the status that the user sees."""


def Marker(at_wait: Callable[[], object], description: str, unfinished: MutableSet[Request]) -> Request:
    """Joins an async id to learn when that is waited for, which is when its sums are made."""

    def steps() -> Generator[Awaited, None, None]:
        yield OwnWait()
        at_wait()

    return Composite(steps(), description, unfinished=unfinished)._launch()
