"""Starts the engine at first use, and refuses calls where MPI cannot be used."""

import os

from mpi4py import MPI

from ..binding import _core
from ..compat.progress import Poker
from ..compat.world import is_predefined, live_sessions, world
from . import diagnosis
from .engine import engine
from .errors import Error
from .settings import settings
from .shutdown import shut_down_with_mpi


def require_mpi(action: str, in_child_too: bool = False) -> None:
    """Raise unless MPI can be used; the first call starts the engine. Local.

    A query that only reads this process's own memory may be made `in_child_too`, after a fork.
    """
    if _core.is_running() or (engine.is_forked and in_child_too):
        return
    if engine.is_forked:
        message = "a forked child is no MPI rank; let it read arrays, and communicate in the parent"
        raise Error(MPI.ERR_OTHER, f"{action} after a fork: {message}")
    if _core.engine.closed or MPI.Is_finalized():
        raise Error(MPI.ERR_OTHER, f"{action} after MPI.Finalize(): finish all communication before it")
    if not (MPI.Is_initialized() or live_sessions()):
        advice = "call MPI.Init_thread() or MPI.Session.Init() first"
        raise Error(MPI.ERR_OTHER, f"{action} before MPI has started: {advice}")
    _start_once()


def require_mpi_for(comm: object, action: str, in_child_too: bool = False) -> None:
    """`require_mpi`, before any MPI call on what the user gave as a communicator. It may be a session's."""
    if not (isinstance(comm, MPI.Comm) and comm):
        return require_mpi(action, in_child_too)
    if not MPI.Is_initialized():
        if is_predefined(comm):
            raise Error(
                MPI.ERR_COMM,
                f"{action} before MPI has started: MPI.COMM_WORLD and MPI.COMM_SELF need MPI.Init_thread(). "
                "With a session alone, pass its communicator, or mw.Nodes(comm=...) as onto= or on=",
            )
        if not _core.engine.closed:
            _start_once()
    require_mpi(action, in_child_too)
    shut_down_with_mpi()  # the program may have started the world after its session
    if not world.has_met_others:
        world.has_met_others = comm.size > 1 or comm.Is_inter()


def _start_once() -> None:
    with engine.starting:
        if not engine.started:
            _start()


def _start() -> None:
    _core.engine.settings = vars(settings())
    world.open()
    engine.cleanups[next(engine.cleanup_numbers)] = world.close
    poker = Poker()
    engine.started, engine.world_rank = True, world.group.rank
    engine.cleanups[next(engine.cleanup_numbers)] = poker.free
    _core.engine.stalled, _core.engine.is_interrupt = diagnosis.check_stalled_wait, diagnosis.is_interrupt
    _core.engine.poke = poker.poke
    shut_down_with_mpi()
    diagnosis.install()


def _disown_in_child() -> None:
    """A forked child shares MPI's memory and connections with its parent, so it must leave them alone."""
    if MPI.Is_initialized() or engine.started:
        engine.is_forked = _core.engine.closed = True
        engine.skip_shutdown()
        for step in engine.in_forked_child:
            step()


os.register_at_fork(after_in_child=_disown_in_child)
