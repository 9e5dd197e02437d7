"""`Psend_init` and `Precv_init`: their checks, and the kind of request that serves them."""

import os
from functools import cache
from typing import Any

from mpi4py import MPI

from ...compat.foreign_arrays import is_on_device
from ...compat.partitioned_faults import Landing
from ...compat.vendor import IS_OPEN_MPI
from ...context.context import existing_context
from ...geometry.arguments import integer
from ..envelope import checked_message
from .base import Transfer, checked_partitions
from .gpu_staging import GpuStaging
from .marking import Marking
from .native import NativeGpuSend, NativeReceive, NativeSend
from .receive import Arriving, Receive
from .send import GpuSend, Send
from .staging import Staging

DEFAULT_AGGREGATE = 256 << 10


def psend_init(comm: Any, buf: Any, partitions: int, dest: int, tag: int, info: MPI.Info) -> Marking:
    text = _checked(info).get("aggregate")
    aggregate = _default_aggregate() if text is None else _byte_count('info["aggregate"]', text)
    transfer = _transfer(comm, buf, partitions, dest, tag, sends=True)
    on_gpu = isinstance(transfer.staging, GpuStaging)
    if transfer.is_native:
        return (NativeGpuSend if on_gpu else NativeSend)(transfer, info)
    return (GpuSend if on_gpu else Send)(transfer, aggregate)


def precv_init(comm: Any, buf: Any, partitions: int, source: int, tag: int, info: MPI.Info) -> Arriving:
    _checked(info)
    landing = Landing() if IS_OPEN_MPI else None
    transfer = _transfer(comm, buf, partitions, source, tag, sends=False, landing=landing)
    return NativeReceive(transfer, info, landing) if transfer.is_native else Receive(transfer)


def _transfer(
    comm: Any, buf: Any, partitions: int, peer: int, tag: int, sends: bool, landing: Landing | None = None
) -> Transfer:
    """The `landing` is used only by a request of MPI's own."""
    partitions = checked_partitions(partitions, 2**31 - 1)
    for name, value, wildcard in (
        ("dest" if sends else "source", peer, MPI.ANY_SOURCE),
        ("tag", tag, MPI.ANY_TAG),
    ):
        if integer(name, value) == wildcard:
            raise ValueError(
                f"{name}={value} is a wildcard, which partitioned calls do not take: pass a {name}"
            )
    buffer, peer, tag = checked_message(comm, buf, peer, tag, not sends, partitions)
    context = None if comm._local else existing_context(comm)
    is_native = context is None and peer != MPI.PROC_NULL
    room = landing.room if landing and is_native else None
    if not buffer.on_host and buffer.nbytes and is_on_device(buffer.memory):
        array = buf[0] if isinstance(buf, list | tuple) else buf
        staging: Staging = GpuStaging(buffer, partitions, array, room, may_go_direct=not is_native)
    else:
        staging = Staging(buffer, partitions, room)
    return Transfer(comm, context, is_native, staging, partitions, peer, tag)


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
