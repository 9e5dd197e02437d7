"""Makes MPI move its messages and serve one-sided accesses, for which it has no call."""

from .world import world


class Poker:
    """`poke()` asks after a receive that nothing will ever match. Any thread may call it.

    A probe would not do: in MPICH 5 it serves no access to a window.
    """

    def __init__(self) -> None:
        self._silent = world.alone.Dup()
        self._receive = self._silent.Irecv(bytearray(), 0)
        self.poke = self._receive.Get_status

    def free(self) -> None:
        self._receive.Cancel()
        self._receive.Wait()
        self._silent.Free()
