from collections.abc import Callable
from typing import Any, Literal, Self

class Request:
    """The state machine. A new one is null; `runtime.request.Request` has the hooks that it calls."""

    @property
    def _is_null(self) -> bool: ...
    @property
    def _is_active(self) -> bool:
        """Started, and not yet ended by a wait, a test or `Free`."""
    @property
    def _error(self) -> Exception | None:
        """What `_consume` will raise."""
    def Wait(self, status: Any = None) -> Literal[True]:
        """Wait until the operation is complete. Local."""
    def Test(self, status: Any = None) -> bool:
        """If the operation is over, act as `Wait` and return True. Local."""
    def Free(self) -> None:
        """Make the request null; an active operation still finishes. Local."""
    def _open(self, persistent: bool, driven: bool) -> None:
        """Make a new request inactive. Every test and wait polls the active requests that are `driven`."""
    def _start(self) -> None: ...
    def _settle(self) -> bool:
        """Poll this request alone, and say whether a wait would return now. Ends nothing."""
    def _consume(self, status: Any, /) -> None:
        """End the round of a settled request, fill `status` unless it is None, and raise its error."""
    def _listen(self, listener: Callable[[Self], object], /) -> None:
        """Call `listener` once, when the current round (or else the next) is complete."""

class Native(Request):
    def _attach(
        self, start: Callable[[], object] | None, test: Callable[[Any], bool], status: Any, /
    ) -> None:
        """Use `start()` and `test(status)` in place of the `_begin` and `_poll` hooks."""

def wait_until(condition: Callable[[], object], subject: object, /) -> None:
    """The one wait loop. It advances every driven request; `subject` is what a timeout names."""

def progress() -> None:
    """Poll every driven request once."""

def give_way() -> None:
    """After a test that found nothing: advance MPI, yield the core and the GIL, and handle signals."""

def in_flight() -> list[Any]: ...
def configure(
    poke: Callable[[], object], stalled: Callable[[Any, float], object], status_type: type, /
) -> None: ...
def close() -> None:
    """Refuse every later use of a request: MPI is about to end."""

def is_closed() -> bool: ...

class Program:
    """Moves of `(target, section, source, section, kind)`. An array of None is the buffer of the call."""

    def __new__(cls, moves: tuple[tuple[Any, ...], ...], /) -> Self: ...
    def __call__(self, buffer: Any, /) -> None: ...

class Mailbox:
    """This rank's view of a file of `size` regions, of which it may fill `room` bytes."""

    def __new__(cls, file: int, rank: int, size: int, region: int, room: int, /) -> Self: ...
    @property
    def room(self) -> int: ...

class Exchange(Request):
    @property
    def _fault(self) -> BaseException | None: ...
    def _bind(
        self,
        legs: tuple[tuple[Any, ...], ...],
        sends: int,
        mailbox: Mailbox | None,
        stream: int,
        signature: int,
        in_order: bool,
        at_start: Callable[[Any], None] | None,
        at_end: tuple[Callable[[Any], None], ...],
        staging: Any,
    ) -> None: ...
    def _unbind(self) -> None: ...
    def _awaited(self) -> list[int]: ...

class Replayer: ...

def replayed(body: Callable[..., object], name: str, doc: str, /) -> Any: ...
def set_replay_scope(token: int, /) -> None:
    """An action is repeated only under the token that it was remembered under."""
