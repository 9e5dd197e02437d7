"""`COMM_WORLD` and `COMM_SELF`, or what stands for them in a program that has only sessions.

There MPICH aborts on any use of the two, and Open MPI crashes.
"""

import gc
import sys
import threading
import traceback

from mpi4py import MPI

_LEVEL_NAMES = {
    getattr(MPI, f"THREAD_{name}"): f"MPI_THREAD_{name}"
    for name in ("SINGLE", "FUNNELED", "SERIALIZED", "MULTIPLE")
}


class World:
    """There is one, `world`."""

    def __init__(self) -> None:
        self.session = MPI.Session()
        """Null if the program has `COMM_WORLD`. It keeps MPI running after the program ends its own."""
        self.alone = MPI.COMM_SELF
        """A communicator of this rank alone."""
        self.group = MPI.Group()
        self.tag_ub = 32767
        self.has_met_others = False
        """We were given a communicator with other processes, which need not be of this job."""
        self._session_level = MPI.THREAD_SINGLE

    def open(self) -> None:
        """MPI must be running. Local."""
        if MPI.Is_initialized():
            self.group, source = MPI.COMM_WORLD.Get_group(), MPI.COMM_WORLD
        else:
            self._session_level = max(map(_level_of, live_sessions()), default=MPI.THREAD_SINGLE)
            info = MPI.Info.Create({"thread_level": _LEVEL_NAMES[self.thread_level()]})
            self.session = MPI.Session.Init(info)
            self.group, me = map(self.session.Create_group, ("mpi://WORLD", "mpi://SELF"))
            self.alone = source = MPI.Intracomm.Create_from_group(me, "middleware")
            me.Free()
            info.Free()
        self.tag_ub = source.Get_attr(MPI.TAG_UB) or self.tag_ub

    def close(self) -> None:
        self.group.Free()
        if self.session:
            self.alone.Free()
            self.session.Finalize()

    def is_running(self) -> bool:
        return bool(self.session) or (MPI.Is_initialized() and not MPI.Is_finalized())

    @property
    def everyone(self) -> MPI.Group | MPI.Intracomm:
        """The ranks of this job, also before `open`. MPI must be running."""
        return self.group or MPI.COMM_WORLD

    def has_company(self) -> bool:
        """Whether another process may wait for this one. A job of one rank may be coupled to another job."""
        if not self.is_running():
            return False
        is_spawned = MPI.Is_initialized() and bool(MPI.Comm.Get_parent())
        return self.has_met_others or is_spawned or self.everyone.size > 1

    def holds(self, comm: MPI.Comm) -> bool:
        """Whether no rank of `comm` is of another job, such as a spawned one."""
        ranks: list[int] = []
        for group in comm.Get_group(), *([MPI.Intercomm(comm).Get_remote_group()] if comm.Is_inter() else []):
            ranks += group.Translate_ranks(None, self.group)
            group.Free()
        # MPICH 4.0 takes the ranks of another job for ours, so that some come twice.
        return MPI.UNDEFINED not in ranks and len(set(ranks)) == len(ranks)

    def thread_level(self) -> int:
        """Open MPI's `Query_thread` knows nothing of sessions."""
        return max(MPI.Query_thread(), self._session_level)

    def is_main_thread(self) -> bool:
        return threading.current_thread() is threading.main_thread() if self.session else MPI.Is_thread_main()


world = World()


def is_predefined(comm: object) -> bool:
    return comm in (MPI.COMM_WORLD, MPI.COMM_SELF)


def free(handle: MPI.Comm | MPI.Datatype | MPI.Group | MPI.Request) -> None:
    """For mpi4py's `handle.free()`, which with sessions alone makes the handle null, but frees nothing."""
    if world.session and handle and not getattr(handle, "is_predefined", False):
        handle.Free()
    else:
        handle.free()


def live_sessions() -> list[MPI.Session]:
    """MPI has no call to tell, so this searches the heap. The collector lists no session, but its holders."""
    frames = [frame for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top)]
    holders = [*gc.get_objects(), *(frame.f_locals.copy() for frame in frames)]
    return [each for each in gc.get_referents(*holders) if issubclass(type(each), MPI.Session) and each]


def _level_of(session: MPI.Session) -> int:
    info = session.Get_info()
    given = info.get("thread_level")
    info.Free()
    return next((level for level, name in _LEVEL_NAMES.items() if name == given), MPI.THREAD_SINGLE)
