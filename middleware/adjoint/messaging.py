"""The point-to-point calls of a tape or a tangent."""

from collections.abc import Callable, Hashable, MutableSet, Sequence
from functools import partial
from typing import Any

from mpi4py import MPI

from ..compat.foreign_arrays import is_on_device
from ..context.context import Context
from ..context.journal import Journal, breaks_off, once, start_over
from ..geometry.arguments import integer
from ..p2p.buffered import packed
from ..p2p.comm import Comm
from ..p2p.envelope import checked_message, describe_message
from ..requests.composite import Composite, PersistentComposite
from ..requests.request import Prequest, Request
from ..requests.statuses import check_status, copy_status
from .buffers import PairedBuffer, active_in, parse, without_derivative
from .envelopes import BOTH, PARTITIONED, Envelope, checked_pairing
from .likeness import contents, place
from .operations import Steps

ANY_SOURCE, ANY_TAG = MPI.ANY_SOURCE, MPI.ANY_TAG


def _sender_docstring(call: str) -> str:
    send = f'tape.{call}(x, tape.comm.rank, paired_with="Irecv")'
    if call.endswith("_init"):
        returns = "Returns\n-------\nPrequest\n    An inactive request.\n\n"
        lines = [f"send = {send}", "send.Start()", "mw.Request.Waitall([receive, send])\nTrue", "send.Free()"]
    elif call.startswith("I"):
        returns = "Returns\n-------\nRequest\n    An active request.\n\n"
        lines = [f"send = {send}", "mw.Request.Waitall([receive, send])\nTrue"]
    else:
        returns, lines = "", [send, "receive.Wait()\nTrue"]
    if "bsend" in call.lower():
        lines = ["mw.Attach_buffer(MPI.BUFFER_AUTOMATIC)", *lines, "room = mw.Detach_buffer()"]
    return f"""As mpi4py's `{call}`, for active or passive data. Local.

Parameters
----------
buf, dest, tag : as in mpi4py
    An active buffer is `x` or `[x, count]`, with or without a datatype of its cells' type.
paired_with : str, optional
    The name of the call at the other end, which is then checked.

{returns}Examples
--------
>>> tape = mw.Tape()
>>> x, y = tape.active(np.ones(3)), tape.active(np.zeros(3))
>>> receive = tape.Irecv(y, tape.comm.rank)
""" + "".join(f">>> {line}\n" for line in lines)


def _sender(call: str) -> Callable[..., Any]:
    def send(
        self: "ActiveMessaging", buf: Any, dest: int, tag: int = 0, *, paired_with: str | None = None
    ) -> Any:
        start = self._message(call, buf, dest, tag, paired_with, receive=False)
        if call.startswith("I") or call.endswith("_init"):
            return start()
        self._journal.run(
            call, lambda: contents(buf), lambda: once(start).Wait(), self._lane("to", dest, tag)
        )
        return None

    send.__name__ = call
    send.__doc__ = _sender_docstring(call)
    return send


def _started(steps: Callable[[], Steps], description: str, **options: Any) -> Request:
    return Composite(steps(), description, **options)._launch()


def _receiving(start: Callable[[], Any], status: MPI.Status | None) -> None:
    """A receive that is broken off is withdrawn, unless its message has begun to arrive."""
    request = once(start)
    try:
        request.Wait(status)
    except BaseException as error:
        if request and breaks_off(error):
            request.Cancel()
            if request.Get_status(outcome := MPI.Status()) and outcome.Is_cancelled():
                request.Wait()
                start_over()
        raise


class ActiveMessaging:
    """Checks the calls, passes passive data on, and leaves active data to a subclass.

    Where a call has `paired_with`, it may name the call at the other end, which is then checked.
    """

    _comm: Comm
    _context: Context
    _owner: Any
    _journal: Journal
    _unfinished: MutableSet[Request]
    _driven_receives = False

    Send, Ssend, Bsend, Rsend = map(_sender, ("Send", "Ssend", "Bsend", "Rsend"))
    Isend, Issend, Ibsend, Irsend = map(_sender, ("Isend", "Issend", "Ibsend", "Irsend"))
    Send_init, Ssend_init = map(_sender, ("Send_init", "Ssend_init"))
    Bsend_init, Rsend_init = map(_sender, ("Bsend_init", "Rsend_init"))

    def Recv(
        self,
        buf: Any,
        source: int = ANY_SOURCE,
        tag: int = ANY_TAG,
        status: MPI.Status | None = None,
        *,
        paired_with: str | None = None,
    ) -> None:
        """As mpi4py's `Recv`, for active or passive data. Local.

        Parameters
        ----------
        buf, source, tag, status : as in mpi4py
            An active buffer is `x` or `[x, count]`, with or without a datatype of its cells' type.
        paired_with : str, optional
            The name of the call at the other end, which is then checked.

        Examples
        --------
        >>> tape = mw.Tape()
        >>> x, y = tape.active(np.ones(3)), tape.active(np.zeros(3))
        >>> send = tape.Isend(x, tape.comm.rank)
        >>> tape.Recv(y, tape.comm.rank, paired_with="Isend")
        >>> send.Wait()
        True
        """
        check_status(status)
        start = self._message("Recv", buf, source, tag, paired_with, receive=True)
        self._journal.run(
            "Recv", lambda: place(buf), partial(_receiving, start, status), self._lane("from", source, tag)
        )

    def Irecv(
        self, buf: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG, *, paired_with: str | None = None
    ) -> Request | MPI.Request:
        """As mpi4py's `Irecv`, for active or passive data. Local.

        Parameters
        ----------
        buf, source, tag : as in mpi4py
            An active buffer is `x` or `[x, count]`, with or without a datatype of its cells' type.
        paired_with : str, optional
            The name of the call at the other end, which is then checked.

        Returns
        -------
        Request
            An active request.

        Examples
        --------
        >>> tape = mw.Tape()
        >>> x, y = tape.active(np.ones(3)), tape.active(np.zeros(3))
        >>> receive = tape.Irecv(y, tape.comm.rank, paired_with="Send")
        >>> tape.Send(x, tape.comm.rank)
        >>> receive.Wait()
        True
        """
        request: Request = self._message("Irecv", buf, source, tag, paired_with, receive=True)()
        return request

    def Recv_init(
        self, buf: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG, *, paired_with: str | None = None
    ) -> Prequest:
        """As mpi4py's `Recv_init`, for active or passive data. Local.

        Parameters
        ----------
        buf, source, tag : as in mpi4py
            An active buffer is `x` or `[x, count]`, with or without a datatype of its cells' type.
        paired_with : str, optional
            The name of the call at the other end, which is then checked.

        Returns
        -------
        Prequest
            An inactive request.

        Examples
        --------
        >>> tape = mw.Tape()
        >>> x, y = tape.active(np.ones(3)), tape.active(np.zeros(3))
        >>> with tape.Recv_init(y, tape.comm.rank) as receive:
        ...     receive.Start()
        ...     tape.Send(x, tape.comm.rank)
        ...     receive.Wait()
        True
        """
        request: Prequest = self._message("Recv_init", buf, source, tag, paired_with, receive=True)()
        return request

    def Sendrecv(
        self,
        sendbuf: Any,
        dest: int,
        sendtag: int = 0,
        recvbuf: Any = None,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
        status: MPI.Status | None = None,
    ) -> None:
        """As mpi4py's `Sendrecv`. Either buffer may be active. Local."""
        self._swap("Sendrecv", (sendbuf, dest, sendtag), (recvbuf, source, recvtag), status)

    def Sendrecv_replace(
        self,
        buf: Any,
        dest: int,
        sendtag: int = 0,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
        status: MPI.Status | None = None,
    ) -> None:
        """As mpi4py's `Sendrecv_replace`, for active or passive data. Local."""
        if active_in(buf) is not None:
            return self._swap("Sendrecv_replace", (buf, dest, sendtag), (buf, source, recvtag), status)
        check_status(status)
        buffer = checked_message(self._comm, buf, 0, 0, receive=True)[0]
        if is_on_device(buffer.memory):
            raise TypeError("buf is on a device: pass host memory, or call Sendrecv with two buffers")
        self._swap("Sendrecv_replace", (packed(buffer).spec, dest, sendtag), (buf, source, recvtag), status)

    def Psend_init(
        self,
        buf: Any,
        partitions: int,
        dest: int,
        tag: int = 0,
        info: MPI.Info = MPI.INFO_NULL,
        *,
        paired_with: str | None = None,
    ) -> Prequest:
        """As `Comm.Psend_init`, for active or passive data. Local.

        Parameters
        ----------
        buf, partitions, dest, tag, info : as in Comm.Psend_init
            An active buffer must be C-contiguous, or have a derived datatype.
        paired_with : str, optional
            Only "Precv_init" can be the call at the other end.

        Returns
        -------
        Prequest
            An inactive request.

        Examples
        --------
        >>> tape = mw.Tape()
        >>> x, y, me = tape.active(np.ones(8)), tape.active(np.zeros(8)), tape.comm.rank
        >>> with tape.Psend_init(x, 2, me) as send, tape.Precv_init(y, 2, me, 0) as receive:
        ...     mw.Prequest.Startall([receive, send])
        ...     send.Pready_list([1, 0])
        ...     mw.Request.Waitall([receive, send])
        True
        """
        return self._partitioned_init(Envelope("Psend_init", dest, tag, paired_with), buf, partitions, info)

    def Precv_init(
        self,
        buf: Any,
        partitions: int,
        source: int = ANY_SOURCE,
        tag: int = ANY_TAG,
        info: MPI.Info = MPI.INFO_NULL,
        *,
        paired_with: str | None = None,
    ) -> Prequest:
        """As `Comm.Precv_init`, for active or passive data. Local.

        Parameters
        ----------
        buf, partitions, source, tag, info : as in Comm.Precv_init
            An active buffer must be C-contiguous, or have a derived datatype. Wildcards are refused.
        paired_with : str, optional
            Only "Psend_init" can be the call at the other end.

        Returns
        -------
        Prequest
            An inactive request.

        Examples
        --------
        >>> tape = mw.Tape()
        >>> x, y, me = tape.active(np.ones(8)), tape.active(np.zeros(8)), tape.comm.rank
        >>> with tape.Psend_init(x, 1, me) as send, tape.Precv_init(y, 4, me, 0) as receive:
        ...     mw.Prequest.Startall([receive, send])
        ...     send.Pready(0)
        ...     mw.Request.Waitall([receive, send])
        True
        """
        return self._partitioned_init(Envelope("Precv_init", source, tag, paired_with), buf, partitions, info)

    def _lane(self, way: str, peer: int, tag: int) -> Hashable:
        return self._context.number, way, peer, tag

    def _swap(self, call: str, out: tuple[Any, int, int], into: tuple[Any, int, int], status: Any) -> None:
        check_status(status)
        starts = (
            self._message(call, *out, None, receive=False),
            self._message(call, *into, None, receive=True),
        )

        def identity() -> object:
            return call == "Sendrecv" and contents(out[0]), place(into[0]), into[1:]

        def stages() -> None:
            send, receive = map(once, starts)
            once(receive.Wait, outcome := once(MPI.Status))
            send.Wait()
            if status is not None:
                copy_status(outcome, status)

        self._journal.run(call, identity, stages, self._lane("to", *out[1:]))

    def _message(
        self, call: str, buf: Any, peer: int, tag: int, paired_with: object, receive: bool
    ) -> Callable[[], Any]:
        """Check the arguments, and return what makes the request: started, unless it is persistent."""
        pairing, persistent = checked_pairing(call, paired_with, receive), call.endswith("_init")
        # A passive buffer is checked by its own call, but the send of a pair would have left by then.
        checked = buf if call in BOTH and active_in(buf) is None else (None, 0, MPI.BYTE)
        _, peer, tag = checked_message(self._comm, checked, peer, tag, receive)
        envelope = Envelope(call, peer, tag, pairing)
        if peer == MPI.PROC_NULL or not self._handles(buf, receive):
            name = call if persistent else "Irecv" if receive else envelope.nonblocking_call
            plain = None if peer == MPI.PROC_NULL else without_derivative(buf)
            return partial(getattr(self._comm, name), plain, peer, tag)
        cells = parse(self._owner, "buf", buf, writable=receive)
        steps = partial(self._receive if receive else self._send, cells, envelope)
        description = describe_message(call, peer, tag, self._comm._place)
        make: Any = PersistentComposite if persistent else _started
        driven, unfinished = receive and self._driven_receives, self._unfinished
        return partial(
            make, steps, description, driven=driven, unfinished=unfinished, statuses=True, cancels=True
        )

    def _handles(self, buf: Any, receive: bool) -> bool:
        """Otherwise the message passes through."""
        return active_in(buf) is not None

    def _partitioned_init(self, envelope: Envelope, buf: Any, partitions: int, info: MPI.Info) -> Prequest:
        call, peer, tag, paired_with = envelope
        receive = call == PARTITIONED["Psend_init"]
        checked_pairing(call, paired_with, receive)

        def init(data: Any) -> Prequest:
            request: Prequest = getattr(self._comm, call)(data, partitions, peer, tag, info)
            return request

        if (active := active_in(buf)) is None or peer == MPI.PROC_NULL:
            return init(without_derivative(buf))
        blocks = parse(self._owner, "buf", buf, receive, integer("partitions", partitions, 1))
        cells = blocks._replace(runs=((blocks.runs[0][0], blocks.runs[-1][1]),))
        if cells.picks is not None:
            specs: list[Any] = [[array, *buf[1:]] for array in (active._value, active._derivative)]
        elif active._value.flags.c_contiguous and active._derivative.flags.c_contiguous:
            specs = [cells.read(cells.value), cells.read(cells.derivative)]
        else:
            raise ValueError(f"buf of {call} is strided or in Fortran order; pass a C-contiguous array")
        inits = [partial(init, spec) for spec in specs]
        return self._partitioned(cells, envelope._replace(paired_with=None), len(blocks.runs), inits)

    def _send(self, cells: PairedBuffer, envelope: Envelope) -> Steps:
        raise NotImplementedError

    def _receive(self, cells: PairedBuffer, envelope: Envelope) -> Steps:
        raise NotImplementedError

    def _partitioned(
        self,
        cells: PairedBuffer,
        envelope: Envelope,
        partitions: int,
        inits: Sequence[Callable[[], Prequest]],
    ) -> Prequest:
        """`inits` make plain requests, for the values and for the derivatives."""
        raise NotImplementedError
