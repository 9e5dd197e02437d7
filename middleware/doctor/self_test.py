"""A short exercise of each way in which data travels. Each check is collective, and true if all was right."""

from collections.abc import Callable
from typing import Any

import numpy as np
from mpi4py import MPI

from ..arrays.array import zeros
from ..arrays.nodes import Nodes
from ..arrays.template import Template
from ..p2p.comm import Comm

_ROUNDS = 3
_CELLS = 1 << 15  # enough to pass the size up to which MPI sends without waiting for the receiver


def _reflect() -> bool:
    nodes = Nodes((-1, -1))
    rows, columns = (8 * extent for extent in nodes.shape)
    u = zeros(Template((rows, columns), onto=nodes), shadow=1)
    i, j = (np.arange(index.min() - 1, index.max() + 2) for index in u.indices())
    numbers = np.add.outer(i % rows * columns, j % columns)
    right = True
    for turn in range(1, _ROUNDS + 1):
        u.local = numbers[1:-1, 1:-1] + turn
        u.reflect(periodic=True)
        right &= np.array_equal(u.padded, numbers + turn)
    return right


def _ring(partitioned: bool) -> bool:
    comm = Comm(MPI.COMM_WORLD)
    left, right = (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size
    sent, received = np.zeros(_CELLS), np.zeros(_CELLS)
    send: Any
    receive: Any
    if partitioned:
        send, receive = comm.Psend_init(sent, 4, right, tag=0), comm.Precv_init(received, 4, left, tag=0)
    else:
        send, receive = comm.Send_init(sent, right), comm.Recv_init(received, left)
    arrived = True
    for turn in range(1, _ROUNDS + 1):
        sent[:] = np.arange(_CELLS) * turn + comm.rank
        receive.Start()
        send.Start()
        if partitioned:
            send.Pready_range(0, 3)
        receive.Wait()
        send.Wait()
        arrived &= np.array_equal(received, np.arange(_CELLS) * turn + left)
    send.Free()
    receive.Free()
    return arrived


CHECKS: dict[str, Callable[[], bool]] = {
    "reflect": _reflect,
    "persistent": lambda: _ring(partitioned=False),
    "partitioned": lambda: _ring(partitioned=True),
}
