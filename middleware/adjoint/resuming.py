"""Whether a reverse can go on from the step in which it was interrupted."""

from traceback import walk_tb
from typing import Any

from ..context.interrupts import Turns
from ..context.journal import Journal
from ..requests.native import wait_for
from ..transfer.holding import Held
from ..transfer.work import Work
from .collectives import barrier
from .ledger import Ledgers, MessageEnd
from .manifests import fetch
from .reversals import Reversal, RoundReversal
from .rounds import Round

_WAITS = {function.__code__ for function in (wait_for, fetch, Reversal.finish, Round.wait, Turns.run)}


def is_ours(step: Any) -> bool:
    function = getattr(step, "func", step)
    owner = getattr(function, "__self__", None)
    is_method = isinstance(owner, Reversal | RoundReversal | MessageEnd | Ledgers | Journal)
    return is_method or function is barrier or isinstance(step, Work)


def resumes(step: Any, error: BaseException) -> bool:
    """Only a step of ours that stood in a wait: anywhere else, running it again might add something twice."""
    if not is_ours(step):
        return False
    if isinstance(step, Work) or getattr(step, "__func__", None) is Reversal.run:
        return isinstance(getattr(error, "request", None), Held)
    return any(frame.f_code in _WAITS for frame, _ in walk_tb(error.__traceback__))
