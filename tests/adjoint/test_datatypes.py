"""Active data with derived datatypes, against what MPI does with the same buffers."""

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from middleware.adjoint.buffers import parse
from support.derivatives import LEFT, RANK, RIGHT, SIZE, check, mix

pytestmark = pytest.mark.mpi_ranks(2)
DOUBLE, struct = MPI.DOUBLE, MPI.Datatype.Create_struct


@pytest.fixture
def committed():
    made = []
    yield lambda datatype: made.append(datatype.Commit()) or datatype
    for datatype in made:
        datatype.free()


def random_type(rng, base, depth, committed):
    if depth == 0:
        return base
    inner, size = random_type(rng, base, depth - 1, committed), base.size
    count, length, stride = (int(each) for each in rng.integers([1, 1, -3], 4))
    lengths, places = rng.integers(0, 3, count).tolist(), rng.integers(-3, 6, count).tolist()
    in_bytes, order = [size * each for each in places], [MPI.ORDER_C, MPI.ORDER_F][rng.integers(2)]
    cyclic, block, default = MPI.DISTRIBUTE_CYCLIC, MPI.DISTRIBUTE_BLOCK, MPI.DISTRIBUTE_DFLT_DARG
    makers = [
        inner.Dup,
        lambda: inner.Create_contiguous(count),
        lambda: inner.Create_vector(count, length, stride),
        lambda: inner.Create_hvector(count, length, stride * size),
        lambda: inner.Create_indexed([1, *lengths], [0, *places]),
        lambda: inner.Create_hindexed([1, *lengths], [0, *in_bytes]),
        lambda: inner.Create_indexed_block(length, places),
        lambda: inner.Create_hindexed_block(length, in_bytes),
        lambda: inner.Create_subarray([3, 4], [count, length], [3 - count, 1], order),
        lambda: inner.Create_darray(4, count, [5, 3], [cyclic, block], [2, default], [2, 2], order),
        lambda: inner.Create_resized(-size, count * size),
        lambda: struct([1, *lengths], [0, *in_bytes], [inner, *[base, inner, base][:count]]),
    ]
    return committed(makers[rng.integers(len(makers))]())


def test_random_datatypes_select_the_cells_that_mpi_packs(committed):
    rng, tape = np.random.default_rng(RANK), mw.Tape()
    for dtype in "fdD":
        x = tape.active(np.arange(20_000).astype(dtype))
        for _ in range(60):
            datatype = random_type(rng, MPI.Datatype.fromcode(dtype), rng.integers(1, 4), committed)
            packed, cells = np.empty(2 * datatype.size // x.value.itemsize, dtype), x[10_000:]
            MPI.COMM_SELF.Sendrecv([cells.value, (2, 1), datatype], 0, 0, packed)
            found = parse(tape, "buf", [cells, (2, 1), datatype], writable=False)
            np.testing.assert_array_equal(found.read(found.value), packed)


@pytest.mark.parametrize("order", "CF")
def test_messages(order, committed):
    column = committed(DOUBLE.Create_vector(4, 1, 6))
    box = committed(DOUBLE.Create_subarray([4, 6], [2, 2], [1, 3]))
    repeats = committed(DOUBLE.Create_indexed([2, 1, 1], [7, 8, 0]))
    fields = committed(struct([1, 2], [16, 80], [DOUBLE, committed(DOUBLE.Create_vector(2, 1, 2))]))

    def program(calls, x, y):
        corner = y[0, 1:2] if order == "C" else y[1:2, 0]
        calls.Sendrecv([x, 1, box], RIGHT, 0, [corner, 1, column], LEFT, 0)
        calls.Sendrecv([y, 1, repeats], RIGHT, 0, [x, 1, fields], LEFT, 0, status := MPI.Status())
        assert status.Get_elements(DOUBLE) == 4
        requests = [calls.Recv_init([y, box], LEFT), calls.Send_init([x, (1, 1), repeats], RIGHT)]
        for _ in range(2):
            mw.Prequest.Startall(requests)
            mw.Request.Waitall(requests)
            mix(calls, x, y)
        calls.Sendrecv_replace([x, 1, column], RIGHT, 0, LEFT, 0)

    check(program, [np.zeros((4, 6), order=order) for _ in range(2)])


def test_collectives_and_partitions(committed):
    column = committed(committed(DOUBLE.Create_vector(3, 1, SIZE)).Create_resized(0, 8))

    def program(calls, x, a, b):
        calls.Allgather(x, [a, 1, column])
        calls.Ialltoall([a, 1, column], b).Wait()
        calls.Scatterv([b, ([1] * SIZE, [0] * SIZE), column], x, 1)
        calls.Bcast([a, (1, 1), column])
        send, receive = calls.Psend_init([a, 1, column], SIZE, RIGHT), calls.Precv_init(b, 3, LEFT, 0)
        with send, receive:
            mw.Prequest.Startall([receive, send])
            send.Pready_range(0, SIZE - 1)
            mw.Request.Waitall([receive, send])

    check(program, [np.zeros(3), np.zeros((3, SIZE)), np.zeros((3, SIZE))])


def test_a_datatype_may_be_freed_before_the_reverse():
    tape, ends = mw.Tape(), DOUBLE.Create_vector(2, 1, 3).Commit()
    x = tape.active(np.ones(4))
    tape.Allreduce(MPI.IN_PLACE, [x, 1, ends])
    ends.Free()
    x.adjoint = 1
    tape.reverse()
    assert x.value.tolist() == x.adjoint.tolist() == [SIZE, 1, 1, SIZE]
    with pytest.raises(ValueError, match="null or freed"):
        tape.Send([x, 1, ends], RIGHT)


def test_datatypes_that_do_not_fit_are_refused(committed):
    tape, pair = mw.Tape(), committed(DOUBLE.Create_vector(2, 1, 4))
    x = tape.active(np.zeros(8))
    for error, text, spec in [
        (TypeError, "nor made of that alone", [x, 1, committed(struct([1, 1], [0, 8], [DOUBLE, MPI.LONG]))]),
        (TypeError, "nor made of that alone", [x, 1, committed(MPI.FLOAT.Create_contiguous(2))]),
        (ValueError, "cuts through cells", [x, 1, committed(DOUBLE.Create_hvector(2, 1, 12))]),
        (ValueError, "names a cell twice", [x, 1, committed(DOUBLE.Create_indexed([2, 1], [0, 1]))]),
        (ValueError, "reaches cells 0 to 9 of 8", [x, 2, pair]),
        (ValueError, "reaches cells -1 to 0 of 8", [x, 1, committed(DOUBLE.Create_vector(2, 1, -1))]),
        (ValueError, "pass a larger buffer", [x, 10**12, pair]),
        (ValueError, "do not divide into items", [x, pair]),
        (ValueError, "must be contiguous", [x[::2], 1, pair]),
    ]:
        with pytest.raises(error, match=text):
            tape.Irecv(spec, LEFT)
        with pytest.raises(error, match=text):
            tape.Bcast(spec if RANK else x)
