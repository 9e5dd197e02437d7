"""`Psend_init` and `Precv_init`, and the setting for aggregation."""

import os
from functools import cache
from typing import Any

from mpi4py import MPI

from .receive import Receive
from .send import Send

DEFAULT_AGGREGATE = 256 << 10


def psend_init(comm: Any, buf: Any, partitions: int, dest: int, tag: int, info: MPI.Info) -> Send:
    text = _checked(info).get("aggregate")
    aggregate = _default_aggregate() if text is None else _byte_count('info["aggregate"]', text)
    return Send(comm, buf, partitions, dest, tag, aggregate)


def precv_init(comm: Any, buf: Any, partitions: int, source: int, tag: int, info: MPI.Info) -> Receive:
    _checked(info)
    return Receive(comm, buf, partitions, source, tag)


def _checked(info: MPI.Info) -> MPI.Info:
    if not isinstance(info, MPI.Info):
        raise TypeError(f"info={info!r}: pass an MPI.Info, such as MPI.Info.Create({{'aggregate': '0'}})")
    return info


@cache
def _default_aggregate() -> int:
    text = os.environ.get("MIDDLEWARE_AGGREGATE", "").strip()
    return _byte_count("MIDDLEWARE_AGGREGATE", text) if text else DEFAULT_AGGREGATE


def _byte_count(name: str, text: str) -> int:
    if not text.isdecimal():
        raise ValueError(f"{name}={text!r}: set it to a number of bytes, or to 0 for no aggregation")
    return int(text)
