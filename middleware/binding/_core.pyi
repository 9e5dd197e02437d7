from collections.abc import Callable, Iterable
from typing import Any, Final, Literal, NoReturn, Self

class Engine:
    """What C needs of Python, apart from the hooks of requests. There is one, `engine`."""

    poke: Callable[[], object]  # advances MPI; the engine runs once this is set
    stalled: Callable[[Any, float], object]  # (subject, seconds) may end a long wait by raising
    is_interrupt: Callable[[Exception], bool]  # whether a signal handler raised it
    closed: bool  # MPI is about to end, so every later use of a request is refused
    announces_starts: bool  # each start of an exchange first calls its `_announce_start`
    is_metering: bool  # waits and exchanges add to their thread's meter
    replay_scope: int  # an action is repeated only in the scope that it was remembered in

    integer_type: type  # np.integer, whose values count as literal arguments
    float_type: type  # np.float64, likewise
    literal_type: type  # of our own arguments that never change, likewise
    scalar_type: type  # np.generic
    ndarray_type: type
    section_type: type  # what a subscript gives
    cell_types: Final[dict[Any, int]]  # by dtype
    operators: Final[dict[object, int]]  # by name, and by the id of mpi4py's
    settings: dict[str, Any]  # no shortcut is taken before this is set, or if its "check" is
    cache_entries: dict[Any, Any]
    async_pools: Final[dict[int, list[tuple[Any, int]]]]  # the rounds under each async id
    executing: Turns | None  # those of the executing nodes, if they are known
    pickle: Callable[[Any], bytes]
    unpickle: Callable[[Any], Any]
    status_type: type  # MPI.Status
    native_type: type  # MPI.Request
    native_test: Callable[[Any, Any], bool]  # its Test, with (request, status)
    native_peek: Callable[[Any, Any], bool]  # its Get_status

    attempt: Callable[[Any, Any, Any], Any]  # (request, status, mode) gives `pending`, `idle` or its object
    pending: object
    idle: object
    sleepers: Final[set[Any]]  # the generalized requests with a `wait_fn` that are not complete yet
    nudge: Callable[[list[Any]], object]  # called by a wait for any of a list, while there are sleepers

    mpi_exception: type[Exception]  # raised for the error codes of the functions at these addresses:
    mpi_start: int
    mpi_test: int
    mpi_get_count: int
    mpi_isend: int
    mpi_irecv: int
    mpi_byte: int  # the handle
    mpi_type_get_name: int
    mpi_reduce_local: int
    block_operator: Final[int]  # the address of an MPI user function, which calls the last two

engine: Final[Engine]

class Request:
    """The state machine. A new one is null.

    In each class, the first methods are the hooks of hooks.h, which C calls and a subclass defines.
    """

    _original: Any
    _consumed: Any  # None, or a method that takes the status
    def _begin(self) -> None: ...
    def _poll(self) -> bool: ...
    def _finish(self) -> None: ...
    def _report(self, status: Any, /) -> None: ...
    def _report_nothing(self, status: Any, /) -> None: ...
    def _release(self) -> None: ...
    def _outlasts_error(self) -> bool: ...
    def _refuse(self, action: str, /) -> NoReturn: ...
    @property
    def _is_null(self) -> bool: ...
    @property
    def _is_active(self) -> bool:
        """Started, and not yet ended by a wait, a test or `Free`."""
    @property
    def _error(self) -> Exception | None:
        """What `_consume` will raise."""
    @property
    def _start_serial(self) -> int:
        """Differs from round to round, and grows with the time of the start."""
    def __bool__(self) -> bool: ...
    def Wait(self, status: Any = None) -> Literal[True]:
        """Wait until the operation is complete. Local.

        The parameters are as in mpi4py's method.
        """
    def Test(self, status: Any = None) -> bool:
        """If the operation is over, act as `Wait` and return True. Local.

        The parameters are as in mpi4py's method.
        """
    def Free(self) -> None:
        """Make the request null; an active operation still finishes. Local."""
    def _open(self, persistent: bool, driven: bool) -> None:
        """Make a new request inactive. Every test and wait polls the active requests that are `driven`."""
    def _start(self) -> None: ...
    def _drive(self) -> None:
        """Have every test and wait poll this round, though the request is not `driven`."""
    def _settle(self) -> bool:
        """Poll this request alone, and say whether a wait would return now. Ends nothing."""
    def _advance(self) -> bool:
        """Like `_settle`, but leaves `_finish` for later."""
    def _consume(self, status: Any, /) -> None:
        """End the round of a settled request, fill `status` unless it is None, and raise its error."""
    def _listen(self, listener: Callable[[Self], object], /) -> None:
        """Call `listener` once, when the current round (or else the next) is complete."""

class Native(Request):
    def _join_round(self) -> None: ...
    def _require_fit(self) -> None: ...
    def _attach(
        self,
        start: Callable[[], object] | None,
        test: Callable[[Any], bool],
        status: Any,
        addresses: tuple[int, int] = ...,
        most_bytes: int = -1,
        /,
    ) -> None:
        """Use `start()` and `test(status)` in place of the `_begin` and `_poll` hooks.

        With the `addresses` of their request and status (or 0), MPI is called directly. If that status then
        counts more than `most_bytes`, so is `_require_fit`.
        """
    def _lend(self) -> None:
        """From now on, every look at the request while it is inactive calls its `_join_round` hook."""

class Lane:
    """Shared memory for the rounds of one partitioned transfer."""

    @property
    def segment(self) -> int: ...

def open_lane(nbytes: int, partitions: int, secret: int, segment: int = ..., /) -> Lane | None:
    """Make a lane, or attach to the sender's `segment`. None if that is not possible."""

class Psend(Request):
    def _check_peer(self) -> None: ...
    def _flush(self) -> None: ...
    def _watch(self) -> None: ...
    def _refuse_ready(self, partition: int, /) -> None: ...
    _round: int
    _unready: int
    _held: int
    _starting: int  # threads that are starting a group
    _in_lane: bool
    _holds: int  # how often it has begun to hold partitions back
    def Pready(self, partition: int) -> None:
        """Mark a partition ready to be sent. Local; it never blocks."""
    def _ready_all(self, partitions: tuple[int, ...], /) -> None: ...
    def _take_held(self) -> tuple[list[int], list[int]]:
        """The partitions held back, whose groups are split from now on, and the groups that they end."""
    def _use_groups(
        self, starts: tuple[Callable[[], object], ...] = ..., all_sent: Callable[[], bool] = ..., /
    ) -> None:
        """Send whole groups with these, or with no arguments, split every group."""
    def _divide(
        self, data: memoryview, partitions: int, per_group: int, aggregates: bool, only_thread: int, /
    ) -> None: ...
    def _offer_lane(self, lane: Lane, /) -> None:
        """Use `lane` from the first `Start` after the receiver has joined it."""
    def _unwatch(self) -> bool:
        """If nothing is held, return True, and call `_watch` again when something is."""
    def _forget(self) -> None: ...

class Precv(Request):
    def _check_peer(self) -> None: ...
    def _unpack(self, first: int, stop: int, /) -> None: ...
    def _leave_messages(self) -> None: ...
    _round: int
    _arrived: int
    def _arrive(self, begin: int, end: int, /) -> None:
        """Those bytes are present; an empty partition counts as one."""
    def _has_arrived(self, partition: int, /) -> bool: ...
    def _arrival(self, place: int, /) -> int: ...
    def _use_groups(self, count: int = ..., nbytes: int = ..., tools: tuple[Any, ...] = ..., /) -> None:
        """Receive that many groups with `tools` (see precv.c), or with no arguments, stop doing so."""
    def _divide(self, data: memoryview, partitions: int, unpacks: bool, /) -> None: ...
    def _join_lane(self, lane: Lane, /) -> None: ...
    def _forget(self) -> None: ...

def own_method(cls: type, name: str, /) -> Any:
    """The compiled method with that name, as if `cls` itself had defined it."""

def wait_until(condition: Callable[[], object], subject: object, /) -> None:
    """The one wait loop. It advances every driven request; `subject` is what a timeout names."""

def progress() -> None:
    """Poll every driven request once."""

def give_way() -> None:
    """After a test that found nothing: advance MPI, yield the core and the GIL, and handle signals."""

def read_meter() -> tuple[float, int]:
    """The seconds that this thread has waited, and the bytes that its exchanges have sent."""

def add_to_meter(waiting: float, nbytes: int, /) -> None: ...
def in_flight() -> list[Any]: ...
def every_request(get_objects: Callable[[], list[Any]], /) -> list[Any]:
    """The requests, ours and mpi4py's, among `gc.get_objects()`."""

def long_waits() -> list[Any]:
    """The subjects of the waits under way, in all threads."""

def checked_requests(requests: Iterable[Any], /) -> list[Any]: ...
def rounds_of(requests: Iterable[Any], /) -> list[tuple[Any, int]]:
    """Each request with its `_start_serial`, which is 0 for a native one."""

def still_current(rounds: list[tuple[Any, int]], /) -> list[Any]:
    """The requests that have not been started again since `rounds_of`."""

def start_all(requests: Iterable[Any], /) -> None: ...
def wait_all(
    name: object, requests: Iterable[Any], statuses: list[Any] | None, peek: bool, /
) -> list[Any] | None:
    """Wait until all are over or one has failed. Ours are finished in order.

    None if all were consumed without error, which `peek` prevents. Otherwise, for each request:
    None if it was consumed, the error that consuming it raised, or the request itself.
    """

def take_any(
    name: str, requests: Iterable[Any], status: Any, mode: int, block: bool, /
) -> tuple[int | None, bool, Any]:
    """The index or None, whether a wait would have returned, and the object."""

def catch_signal(number: int, /) -> None:
    """Count the signal for `await_signal`, and pass it on to the handler that it had."""

def await_signal() -> bool:
    """Block until the signal comes. False if it never can."""

def print_later(seconds: int, text: str, /) -> None:
    """Write to stderr if the process lives that long, even if Python has ended."""

def keep_forever(value: object, /) -> None: ...
def is_running() -> bool:
    """Started, and not yet closed."""

COPY: Final[int]
TAKE: Final[int]
ADD_8: Final[int]
ADD_16: Final[int]
ADD_32: Final[int]
ADD_64: Final[int]
ADD_HALF: Final[int]
ADD_BFLOAT: Final[int]
ADD_FLOAT: Final[int]
ADD_DOUBLE: Final[int]
ADD_LONG_DOUBLE: Final[int]
DRAIN_FLOAT: Final[int]
DRAIN_DOUBLE: Final[int]
WEIGH_8: Final[int]
WEIGH_16: Final[int]
WEIGH_32: Final[int]
WEIGH_64: Final[int]
WEIGH_HALF: Final[int]
WEIGH_BFLOAT: Final[int]
WEIGH_FLOAT: Final[int]
WEIGH_DOUBLE: Final[int]
WEIGH_LONG_DOUBLE: Final[int]

class Work:
    """The arrays of a start, of which some are written. Calling it makes one blocking round."""

    arrays: Final[tuple[Any, ...]]
    exchange: Any  # that it tries first
    borrowed: Any  # or this, for one round
    def __init__(
        self,
        arrays: tuple[Any, ...],
        first_written: int,
        stop_written: int,
        stream: int = ...,
        signature: int = ...,
        runs_ahead: bool = ...,
        /,
    ) -> None: ...
    def __call__(self) -> None: ...
    def start(self, async_id: int, /) -> None: ...
    def on(self, slot: int, array: Any, signature: int = ..., /) -> Self | None:
        """A copy with a like array in one slot, and the same attributes; None if that overlaps another."""
    def drop_array(self, slot: int, /) -> None:
        """From now on it only serves as a pattern for `on`."""
    def run(self) -> None: ...
    def _start_anew(self, async_id: int, /) -> None: ...
    def _interrupted(self, exchange: Any, error: BaseException, /) -> None: ...
    def _announce_start(self) -> None: ...

class Program:
    """Moves of (operation, item size, target's slot and offset, each source's and weight, loops, list)."""

    def __new__(cls, moves: tuple[tuple[Any, ...], ...], in_order: bool, /) -> Self: ...
    def __call__(self, buffer: Any, work: Work, /) -> None: ...

class Segment:
    """The first `nbytes` of a file, mapped as a writable buffer. A forked child has a private copy."""

    def __new__(cls, file: int, nbytes: int, /) -> Self: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

def addresses_left() -> int:
    """The bytes that this process may still map as segments."""

def reserved_bytes() -> int:
    """What all mailboxes of this process take of /dev/shm."""

def limit_reserved_bytes(most: int, /) -> None: ...

class Mailbox:
    """This rank's view of a segment of `size` regions, of which it may fill `room` bytes."""

    def __new__(cls, segment: Segment, rank: int, size: int, room: int, /) -> Self: ...
    @property
    def room(self) -> int: ...
    def revoke(self) -> None:
        """Fail every leg that would have to wait for another rank, now or later."""

_Route = tuple[Mailbox, list[int], int]  # with each rank's place in it, and the stream

def post_packets(route: _Route, number: int, packets: dict[int, Any], /) -> bool:
    """False if the mailbox lacks room for one."""

def collect_packets(route: _Route, number: int, /) -> dict[int, Any]:
    """Those with this number, by ascending sender. Any with a lower one are dropped."""

def count_user(route: _Route, nbytes: int, change: int, /) -> None:
    """Slots of a size keep their pages while it has users."""

def split_rows(
    ranks: Any, leavers: Any, own: int, size: int, no_rank: int, columns: list[Any], /
) -> tuple[int, dict[int, Any] | None]:
    """How many `leavers` it has listed, and their packets; or else the place of a bad rank, and None."""

def join_rows(
    leavers: Any, count: int, own: int, old: list[Any], packets: dict[int, Any], new: list[Any], /
) -> None: ...
def locate(deal: tuple[int, int, int, int, bytes], indices: Any, found: Any, /) -> int:
    """It and the next two are as in core/indices.h. `found` has room for the parts, then the numbers."""

def group_by_part(
    deal: tuple[int, int, int, int, bytes], indices: Any, stops: Any, numbers: Any, turns: Any, /
) -> None: ...
def find_runs(rows: Any, shortest: int, runs: Any, /) -> int: ...

class Exchange(Request):
    def _explain(self, peer: int, cause: BaseException | None, /) -> BaseException: ...
    def _spill(self, neighbour: int, nbytes: int, pack: Any, /) -> int: ...
    def _fetch(self, neighbour: int, nbytes: int, tag: int, /) -> Any: ...
    _context: Any
    _is_held: bool  # it unpacks nothing until its wait
    _is_discarded: bool  # it writes nothing more in this round
    _keeps_work: bool  # or else each round must claim it anew
    _work: Final[Any]
    _fault: Final[BaseException | None]
    def _bind(
        self,
        *,
        legs: tuple[tuple[Any, ...], ...],
        mailbox: Mailbox | None,
        waits_to_write: bool,
        staging: Any,
        **programs: Callable[[Any, Work], None] | None,
    ) -> None: ...
    def _claim(self, work: Work, /) -> bool:
        """Make `work` that of the next round, unless the request is active or claimed."""
    def _unbind(self) -> None: ...
    def _awaited(self) -> list[int]: ...

class Replayer: ...

class Subscriptable(Replayer):
    _array: Any
    _share: Any
    _selection: Any
    _code: bytes
    def _narrowed(self, key: object, /) -> tuple[Any, bytes]: ...
    def __getitem__(self, key: Any, /) -> Any: ...

def gmove_key(target: object, source: object, /) -> bytes | None:
    """Under which the shortcut looks for that call's work in the cache."""

class Tally(Request):
    def _explain(self, peer: int, cause: BaseException | None, /) -> BaseException: ...
    def _spill(self, neighbour: int, nbytes: int, data: bytes, /) -> int: ...
    def _fetch(self, neighbour: int, nbytes: int, tag: int, /) -> Any: ...
    _flags: Final[int]  # of all ranks, at the end
    _doom: BaseException | None  # the next poll raises it, unless the tally is over
    _operation: str | None  # if a shortcut has started it; then these four describe the call:
    _turn: Final[int]
    _array: Final[Any]
    _op: Final[int]
    _root: Final[int]
    def _bind(self, **team: Any) -> None: ...
    def _offer(
        self, signature: int, value: object, op: int, root: int, is_async: bool, declines: bool, /
    ) -> bool:
        """Start a round, and say whether it carries the value."""
    def _result(self) -> Any:
        """Numbers as such, and anything else as a bytearray."""
    def _receives(self) -> list[tuple[int, int]]:
        """The ranks that it waits to hear from, each with the address of its MPI receive, or 0."""

class Turns:
    begun: int  # how many calls
    handed: Tally | None  # a shortcut has started it, and left the rest of the call to its body
    is_out_of_step: Final[bool]  # the body never took it
    _interrupt: BaseException | None  # what ended the shortcut's wait for it
    _pending: Any  # no shortcut is taken unless it is None
    def take_idle(self) -> Any: ...
    def put_back(self, tally: Tally, /) -> None: ...
    def drop_idle(self) -> None: ...

OP_SUM: Final[int]
OP_PROD: Final[int]
OP_MAX: Final[int]
OP_MIN: Final[int]
OP_BAND: Final[int]
OP_BOR: Final[int]
OP_BXOR: Final[int]
OP_AND: Final[int]
OP_OR: Final[int]
TALLY_DIFFERS: Final[int]
TALLY_DECLINED: Final[int]
TALLY_ASYNC: Final[int]
MOST_SMALL_BYTES: Final[int]
SUM_WORDS: Final[int]
INTEGER_LIMBS: Final[int]

def add_terms(sums: Any, row: int, first: Any, second: Any = None, negated: bool = False, /) -> None:
    """Add the cells of a real array, or their products with those of a second, to one of the exact `sums`."""

def rounded_sum(sums: Any, row: int, /) -> float: ...

class Runner:
    """One communication, on buffers whose addresses come with each run. See runner.h."""

    def __init__(
        self, inputs: int, output_bytes: tuple[int, ...], in_place: int, is_derivative: bool, /
    ) -> None: ...
    def run_at(self, addresses: list[int], number: int, owner: object, /) -> int: ...
    def _learn(
        self, work: Work, buffers: tuple[int, ...], count_address: int, only_thread: int, /
    ) -> None: ...
    def _learn_reduction(
        self, reduction: tuple[object, ...], scratch_address: int, signature: int, only_thread: int, /
    ) -> None: ...
    def _learn_messenger(self, messenger: Messenger | None, only_thread: int, /) -> None: ...

class Messenger:
    """A framework's sendrecv. See messenger.h."""

    def _bind(self, *parts: object) -> None: ...
    def _run(self, data_address: int, result_address: int, number: int, /) -> int: ...

COUNTS: Final[int]
CALL_NUMBERS: Final[int]
xla_handler: Final[object]

class Handle:
    """What middleware.h calls an `mw_request`."""

    address: Final[int]
    def open(self, request: Request, /) -> None: ...
    def close(self) -> None:
        """Refuse all later calls from C, and raise the error of the first that failed."""

def replayed(body: Callable[..., object], name: str, doc: str, varying: str, place: int, /) -> Any: ...
def shortcut(body: Callable[..., object], name: str, doc: str, module: str, /) -> Any: ...
def fetch_and_apply(cell: Any, operation: str, value: int, /) -> int:
    """Atomically replace ("r"), add to ("+") or leave ("=") an unsigned integer, and return what it was."""

def memory_fence() -> None: ...
