"""What an active message is addressed with, and the check of `paired_with`."""

from typing import NamedTuple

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
