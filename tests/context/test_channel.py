"""Control messages, while signal handlers raise in the code that sends and sorts them."""

import signal
from contextlib import suppress

import pytest

from middleware.context.context import context_of
from middleware.context.peer import Kind
from support.interrupts import Alarm

MESSAGES = 3000


@pytest.mark.mpi_ranks(2)
def test_a_storm_of_signals_loses_and_repeats_no_message(comm):
    channel = context_of(comm).channel
    inbox = channel.inbox[Kind.POST]

    def handle(_, frame):
        if frame.f_globals["__name__"].startswith("middleware.context"):
            raise Alarm

    for label in range(MESSAGES):
        channel.send(1 - comm.rank, Kind.POST, label)
    earlier = signal.signal(signal.SIGALRM, handle)
    signal.setitimer(signal.ITIMER_REAL, 1e-4, 1e-4)
    try:
        while not inbox or inbox[-1].words != (MESSAGES - 1,):
            with suppress(Alarm):
                channel.peer(1 - comm.rank).advance()
                channel.receive()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)
    channel.receive()
    labels = [inbox.popleft().words[0] for _ in range(len(inbox))]
    comm.Barrier()
    assert labels == list(range(MESSAGES))
