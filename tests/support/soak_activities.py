"""What the soak does. An activity sets its data, starts its requests, and then checks every byte."""

import math
import time
from functools import partial

import numpy as np
from mpi4py import MPI

import middleware as mw

SHIFTS = 4093
NOISE = np.random.default_rng(0).integers(0, 256, (1 << 19) + SHIFTS, np.uint8)


def require_equal(found, expected):
    if not np.array_equal(found, expected):
        wrong = np.argwhere(np.asarray(found) != expected)
        raise AssertionError(f"{len(wrong)} wrong values, the first at {wrong[:1].tolist()}")


class Activity:
    """`lane.common` draws alike on every rank, and `lane.own` does not."""

    operations = 1

    def __init__(self, lane):
        self.lane, self.tag = lane, lane.new_tag()

    def start(self):
        """Never waits, and ranks call it in different orders. Returns requests."""
        return []

    def in_turn(self):
        """Follows all starts, in the same order on every rank, so it may wait. Returns requests."""
        return []


class Exchange(Activity):
    """Each rank chooses for itself among the persistent, async and blocking forms."""

    def start(self):
        self.prepare()
        self.form = self.lane.own.choice(["persistent", "async", "blocking"])
        if self.form == "async":
            self.call(async_id=self.lane.async_id())
        elif self.form == "persistent" and self.request:
            self.request.Start()
            return [self.request]
        else:
            self.form = "blocking"
        return []

    def in_turn(self):
        if self.form == "blocking":
            self.call()
        return []


class Reflect(Exchange):
    def __init__(self, lane, shape, width, grid):
        super().__init__(lane)
        self.u = u = mw.zeros(mw.Template(shape, onto=mw.Nodes(grid, lane.shared)), np.int64, width)
        spans = [np.arange(index.min() - width, index.max() + width + 1) for index in u.indices()]
        self.cells = np.ravel_multi_index(np.ix_(*spans), shape, mode="wrap")
        self.inside = (slice(width, -width),) * len(shape)
        self.request = mw.reflect_init(u, periodic=True)
        self.call = partial(u.reflect, periodic=True)

    def prepare(self):
        self.expected = self.cells + (self.lane.step << 24)
        self.u.local = self.expected[self.inside]

    def verify(self):
        require_equal(self.u.padded, self.expected)


class ReduceShadow(Reflect):
    def __init__(self, lane, *arguments):
        super().__init__(lane, *arguments)
        everywhere = np.concatenate(lane.shared.allgather(self.cells.ravel()))
        self.copies = np.bincount(everywhere)[self.cells[self.inside]]
        self.request.Free()
        self.call = partial(self.u.reduce_shadow, periodic=True)

    def prepare(self):
        self.u.padded = self.expected = self.cells + (self.lane.step << 24)
        self.expected[self.inside] *= self.copies


class MovingWall(Reflect):
    def __init__(self, lane, shape, width, grid):
        super().__init__(lane, shape, width, grid)
        self.request.Free()
        spans = [np.arange(index.min() - width, index.max() + width + 1) for index in self.u.indices()]
        self.is_beyond = (
            sum((span < 0) | (span >= n) for span, n in zip(np.ix_(*spans), shape, strict=True)) > 0
        )
        self.call = lambda **options: self.u.reflect(wall=-lane.step, **options)

    def prepare(self):
        super().prepare()
        self.expected[self.is_beyond] = -self.lane.step


class Boundaries(Exchange):
    """Two fields, with a profile that changes and a seam from one to the other."""

    def __init__(self, lane):
        super().__init__(lane)
        template = mw.Template((6, 8), onto=mw.Nodes((-1, -1), lane.shared))
        self.u, self.v = (mw.zeros(template, np.int64, 1) for _ in range(2))
        self.whole, self.value = np.arange(48).reshape(6, 8), np.zeros((), np.int64)
        seams = [mw.Seam(self.u.beyond(0, "hi"), self.v[-1:, ::-1], sign=-1)]
        options = {"periodic": (False, True), "wall": mw.Dirichlet(self.value), "seams": seams}
        self.request = mw.reflect_init(self.u, self.v, **options)
        self.call = partial(mw.reflect, self.u, self.v, **options)

    def prepare(self):
        self.value[...] = self.lane.step
        self.u.local = self.v.local = self.whole[self.u.indices()] + 3 * self.lane.step

    def verify(self):
        cells, (i, j) = self.whole + 3 * self.lane.step, self.u.indices(padded=True)
        extended = np.r_[2 * self.value - cells[:1], cells, -cells[-1:, ::-1]]
        require_equal(self.u.padded, extended[i + 1, j % 8])


class Gmove(Exchange):
    def __init__(self, lane, shape):
        super().__init__(lane)
        self.source, self.target = (
            mw.zeros(mw.Template(shape, dist, lane.shared), np.int64)
            for dist in (("block", "*"), ("*", mw.Cyclic(2)))
        )
        whole = np.arange(np.prod(shape)).reshape(shape)
        self.given, self.taken = whole[self.source.indices()], whole[::-1][self.target.indices()]
        self.request = mw.gmove_init(self.target, self.source[::-1])
        self.call = partial(mw.gmove, self.target, self.source[::-1])

    def prepare(self):
        self.source.local = self.given + (self.lane.step << 24)

    def verify(self):
        require_equal(self.target.local, self.taken + (self.lane.step << 24))


class ShortLivedArray(Activity):
    """Of a new size each time, and dropped while its reflect is in flight."""

    def in_turn(self):
        lane, size = self.lane, self.lane.nodes.size
        shape = size, lane.common.choice([1, 1, 1, 200]) * lane.common.randint(1, 99)
        u = mw.zeros(mw.Template(shape, onto=lane.nodes), np.int64, (1, 0))
        u.local, self.padded = lane.step + lane.rank, u.padded
        u.reflect(periodic=True, async_id=lane.async_id())
        self.expected = np.broadcast_to((lane.rank + np.c_[-1:2]) % size + lane.step, u.padded.shape)
        return []

    def verify(self):
        require_equal(self.padded, self.expected)


class Collective(Activity):
    def in_turn(self):
        lane, size = self.lane, self.lane.nodes.size
        base = np.arange(lane.common.choice([1, 50, 3000, 30_000])) + lane.step
        async_id = lane.async_id() if lane.common.random() < 0.7 else None
        self.values, kind = base + lane.rank, lane.common.randrange(4)
        if kind == 0:
            mw.reduction(self.values, on=lane.nodes, async_id=async_id)
            self.expected = size * base + sum(range(size))
        elif kind == 1:
            mw.bcast(self.values, root := lane.common.randrange(size), lane.nodes, async_id)
            self.expected = base + root
        elif kind == 2:
            mw.barrier(lane.nodes, async_id)
            self.values, self.expected = mw.reduction(lane.rank, "max", lane.nodes), size - 1
        else:
            self.expected = base + size - 1
            return [lane.private.Iallreduce(MPI.IN_PLACE, self.values, MPI.MAX)]
        return []

    def verify(self):
        require_equal(self.values, self.expected)


class Totals(Activity):
    def __init__(self, lane):
        super().__init__(lane)
        self.u = mw.zeros(mw.Template((9, 31), onto=lane.nodes), shadow=1)
        self.whole = np.random.default_rng(0).standard_normal(self.u.shape)

    def in_turn(self):
        lane, u, whole = self.lane, self.u, self.whole * self.lane.step
        u.local, cell = whole[u.indices()], (lane.common.randrange(9), lane.common.randrange(31))
        mw.gmove(read := np.empty(()), u[cell])
        self.found = u.sum(), u.dot(u), u.max(), read, *mw.reduction((lane.rank, 0.5), "max", lane.nodes)
        sums = math.fsum(whole.flat), math.fsum((whole * whole).flat)
        self.expected = *sums, whole.max(), whole[cell], lane.nodes.size - 1, 0.5
        return []

    def verify(self):
        require_equal(self.found, self.expected)


def _add(first, second, _):
    np.frombuffer(second, np.int64)[:] += np.frombuffer(first, np.int64)


PYTHON_SUM = MPI.Op.Create(_add, commute=True)


class PythonOperator(Activity):
    """MPI calls it with its own locks held, in whichever thread happens to make progress."""

    def in_turn(self):
        self.values = np.arange(40) + self.lane.step
        self.expected = self.values * self.lane.nodes.size
        return [self.lane.private.Iallreduce(MPI.IN_PLACE, self.values, PYTHON_SUM)]

    def verify(self):
        require_equal(self.values, self.expected)


class Message(Activity):
    """Every rank sends to the one some distance on, which may be itself."""

    operations = 2

    def __init__(self, lane, nbytes):
        super().__init__(lane)
        self.sent, self.received = np.zeros((2, nbytes), np.uint8)
        self.comm, size = lane.shared, lane.shared.size
        distance = lane.common.randrange(size) if lane.common.random() < 0.3 else 1
        self.dest, self.source = (lane.rank + distance) % size, (lane.rank - distance) % size

    def payload(self, rank):
        return NOISE[(self.lane.step * 31 + self.tag * 7 + rank) % SHIFTS :][: self.sent.size]

    def verify(self):
        require_equal(self.received, self.payload(self.source))


class Persistent(Message):
    def __init__(self, lane, nbytes, mode):
        super().__init__(lane, nbytes)
        self.mode = mode
        self.send = getattr(self.comm, mode)(self.sent, self.dest, self.tag)
        source = lane.own.choice([self.source, MPI.ANY_SOURCE])
        self.receive = self.comm.Recv_init(self.received, source, self.tag)

    def start(self):
        self.sent[:] = self.payload(self.lane.rank)
        requests = [self.receive] if self.mode == "Rsend_init" else [self.receive, self.send]
        mw.Prequest.Startall(requests)
        return requests

    def in_turn(self):
        if self.mode != "Rsend_init":
            return []
        mw.barrier(self.lane.nodes)
        self.send.Start()
        return [self.send]


class Partitioned(Message):
    def __init__(self, lane, nbytes, partitions):
        super().__init__(lane, nbytes)
        self.partitions = partitions
        self.connect()

    def connect(self):
        self.rounds_left = self.lane.common.randint(1, 60)
        self.send = self.comm.Psend_init(self.sent, self.partitions[0], self.dest, self.tag)
        self.receive = self.comm.Precv_init(self.received, self.partitions[1], self.source, self.tag)

    def start(self):
        own = self.lane.own
        mw.Prequest.Startall([self.receive, self.send])
        order = own.sample(range(self.partitions[0]), self.partitions[0])
        cut = own.choice([0, own.randrange(len(order))])
        payload = self.payload(self.lane.rank)
        self.helper = self.lane.in_background(self.mark, order[:cut], payload) if cut else None
        self.mark(order[cut:], payload)
        return [self.receive, self.send]

    def mark(self, partitions, payload):
        sent, payload = (each.reshape(self.partitions[0], -1) for each in (self.sent, payload))
        for k in partitions:
            sent[k] = payload[k]
            self.send.Pready(k)

    def in_turn(self):
        parts = [each.reshape(self.partitions[1], -1) for each in (self.received, self.payload(self.source))]
        k = self.lane.own.randrange(self.partitions[1])
        if self.receive.Parrived(k):
            require_equal(parts[0][k], parts[1][k])
        return []

    def verify(self):
        super().verify()
        if self.helper:
            self.helper.result()
        self.rounds_left -= 1
        if not self.rounds_left:
            if self.lane.own.random() < 0.5:  # else they are dropped
                self.send.Free()
                self.receive.Free()
            self.connect()


class Nonblocking(Message):
    """The send is waited for, dropped or freed. Its buffer is a temporary."""

    def start(self):
        own, comm = self.lane.own, self.comm
        plain, how = MPI.Intracomm(comm), own.randrange(6)
        receive = own.choice([comm, plain]).Irecv(self.received, self.source, self.tag)
        init = [plain.Isend, comm.Issend, comm.Isend, comm.Isend, comm.Send_init, comm.Send_init][how]
        send = init(self.payload(self.lane.rank).copy(), self.dest, self.tag)
        if how >= 4:
            send.Start()
        if how in (3, 5):
            send.Free()
        return [receive, send] if how < 2 else [receive]


class Cancelled(Activity):
    def __init__(self, lane):
        super().__init__(lane)
        self.data = np.full(4, 7)
        self.request = lane.shared.Recv_init(self.data, MPI.ANY_SOURCE, self.tag)

    def start(self):
        self.request.Start()
        self.request.Cancel()
        return [self.request]

    def verify(self):
        require_equal(self.data, [7] * 4)


class Generalized(Activity):
    def start(self):
        lane, self.events = self.lane, []
        note, how = self.events.append, lane.own.randrange(3)
        if how == 0:
            request = mw.Grequest.from_future(lane.in_background(note, "over"))
        elif how == 1:
            request = mw.Grequest.Start(free_fn=partial(note, "over"))
            lane.in_background(request.Complete)
        else:
            due = time.monotonic() + lane.own.random() * 2e-4
            request = mw.Grequest.Start(
                free_fn=partial(note, "over"), poll_fn=lambda r: time.monotonic() > due and r.Complete()
            )
        request.add_done_callback(lambda _: note("called back"))
        return [request]

    def verify(self):
        require_equal(sorted(self.events), ["called back", "over"])


MODES = "Send_init", "Ssend_init", "Bsend_init", "Rsend_init"


def light_activities(lane):
    halos = ((3 * lane.shared.size, 5), 2, -1), ((20, 24), 1, (-1, -1)), ((8, 8, 8), 2, (-1, -1, -1))
    return [
        *(kind(lane, *halo) for kind in (Reflect, ReduceShadow) for halo in halos),
        *(Persistent(lane, nbytes, mode) for mode in MODES[:3] for nbytes in (8, 500)),
        *(Partitioned(lane, 96, partitions) for partitions in ((4, 3), (1, 1))),
        *(Nonblocking(lane, nbytes) for nbytes in (0, 300)),
        MovingWall(lane, *halos[1]),
        Boundaries(lane),
        Gmove(lane, (7, 9)),
        Cancelled(lane),
        Generalized(lane),
        PythonOperator(lane),
    ]


def heavy_activities(lane):
    """Above MPI's eager limits, or making all ranks meet."""
    return [
        *(kind(lane, (2 * lane.shared.size, 9000), 1, -1) for kind in (Reflect, ReduceShadow)),
        *(Persistent(lane, 70_000, mode) for mode in MODES),
        Partitioned(lane, 24_000, (12, 8)),
        Partitioned(lane, 480_000, (6, 4)),
        Nonblocking(lane, 200_000),
        Gmove(lane, (130, 150)),
        ShortLivedArray(lane),
        Totals(lane),
        Collective(lane),
        Collective(lane),
    ]
