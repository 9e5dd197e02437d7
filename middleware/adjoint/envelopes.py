"""What an active message is addressed with, and the checks that its two ends belong together."""

from typing import Any, NamedTuple
from zlib import crc32

from numpy.typing import NDArray

SENDS = (
    *("Send", "Ssend", "Bsend", "Rsend", "Isend", "Issend", "Ibsend", "Irsend"),
    *("Send_init", "Ssend_init", "Bsend_init", "Rsend_init"),
)
RECEIVES = ("Recv", "Irecv", "Recv_init")
BOTH = ("Sendrecv", "Sendrecv_replace")
PARTITIONED = {"Psend_init": "Precv_init", "Precv_init": "Psend_init"}


class Envelope(NamedTuple):
    call: str
    peer: int
    tag: int
    paired_with: str | None

    @property
    def nonblocking_call(self) -> str:
        """The call of a communicator that starts a send in this mode."""
        mode = self.call.lower().removeprefix("i").removesuffix("_init")
        return "Isend" if self.call in BOTH else f"I{mode}"


def checked_pairing(call: str, paired_with: object, receive: bool) -> str | None:
    """The name in mpi4py's spelling, if that call can be the other end of `call`."""
    if paired_with is None:
        return None
    partners = (PARTITIONED[call],) if call in PARTITIONED else (*(SENDS if receive else RECEIVES), *BOTH)
    if isinstance(paired_with, str) and paired_with.capitalize() in partners:
        return paired_with.capitalize()
    kind = ValueError if isinstance(paired_with, str) else TypeError
    raise kind(f"paired_with={paired_with!r} cannot match {call}; pass None or one of {', '.join(partners)}")


def require_pairing(sender: Envelope, receiver: Envelope) -> None:
    """Each envelope names the other's rank."""
    for mine, theirs in (sender, receiver), (receiver, sender):
        if mine.paired_with not in (None, theirs.call):
            raise ValueError(
                f"{mine.call} on rank {theirs.peer} with tag {mine.tag} has "
                f"paired_with={mine.paired_with!r}, but rank {mine.peer} called {theirs.call}; "
                "correct it or leave it out"
            )


def fingerprint(values: NDArray[Any]) -> int:
    """24 bits, which a float32 holds, from a few of a message's values: another message's will differ."""
    if values.dtype.char in "gG":  # their padding bytes need not arrive
        return 0
    return crc32(values[:: len(values) // 16 | 1].tobytes()) >> 8
