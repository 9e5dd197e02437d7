"""Time `migrate`, `take` and `put` beside a stable `argsort` and `Alltoallv`.

mpiexec -n 2 python migrate.py [--geomean X] [--worst Y]
"""

import sys
from functools import partial

import numpy as np
from timing import WORLD, race, repeat, show, verdict

import middleware as mw

RANK, SIZE = WORLD.rank, WORLD.size
ROWS, SHARE_LEAVING = [10**3, 10**4, 10**5, 10**6], 1 / 20
TABLES = {"x": [()], "x, v, id": [(3,), (3,), ()]}


def sorted_by(ranks: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The order of the rows, and how many go to and come from each rank."""
    sent, received = np.bincount(ranks, minlength=SIZE), np.empty(SIZE, np.intp)
    WORLD.Alltoall(sent, received)
    return np.argsort(ranks, stable=True), sent, received


def to_all(rows: np.ndarray, sent: np.ndarray, received: np.ndarray) -> np.ndarray:
    new, width = np.empty((received.sum(), *rows.shape[1:]), rows.dtype), rows.strides[0] // rows.itemsize
    WORLD.Alltoallv((rows, (sent * width).tolist()), (new, (received * width).tolist()))
    return new


def migrate_by_hand(ranks: np.ndarray, *columns: np.ndarray) -> list[np.ndarray]:
    order, *counts = sorted_by(ranks)
    return [to_all(column.take(order, 0), *counts) for column in columns]


def take_by_hand(block: np.ndarray, index: np.ndarray) -> np.ndarray:
    owners, local = np.divmod(index, len(block))
    order, sent, received = sorted_by(owners)
    cells = np.empty(len(index))
    cells[order] = to_all(block[to_all(local[order], sent, received)], received, sent)
    return cells


def put_by_hand(block: np.ndarray, index: np.ndarray, values: np.ndarray) -> None:
    np.add.at(block, *migrate_by_hand(*np.divmod(index, len(block)), values))


def compare(name: str, rows: int, by_hand: partial, ours: partial) -> float:
    micros = race({"mpi4py": repeat(by_hand), "ours": repeat(ours)}, batches=5 if rows > 10**5 else 21)
    show(name, rows, *micros.values(), speedup := micros["mpi4py"] / micros["ours"])
    return speedup


def main() -> int:
    rng, speedups = np.random.default_rng(RANK), []
    show("call", "rows", "mpi4py, us", "ours", "x mpi4py")
    for name, shapes in TABLES.items():
        for rows in ROWS:
            ranks = np.where(rng.random(rows) < SHARE_LEAVING, (RANK + 1) % SIZE, RANK)
            table = ranks, *(rng.random((rows, *shape)) for shape in shapes)
            assert all(map(np.array_equal, migrate_by_hand(*table), mw.migrate(*table)))
            speedups.append(
                compare(name, rows, partial(migrate_by_hand, *table), partial(mw.migrate, *table))
            )
    u = mw.zeros(mw.Template(SIZE * ROWS[-1], ["block"]))
    for rows in ROWS:
        index, values, block = rng.integers(0, u.shape[0], rows), rng.random(rows), u.local.copy()
        put_by_hand(block, index, values)
        u.put((index,), values, "sum")
        assert (block == u.local).all() and (take_by_hand(block, index) == u.take((index,))).all()
        compare("take", rows, partial(take_by_hand, block, index), partial(u.take, (index,)))
        compare(
            "put", rows, partial(put_by_hand, block, index, values), partial(u.put, (index,), values, "sum")
        )
    return verdict("migrate", "argsort and Alltoallv", speedups)


if __name__ == "__main__":
    sys.exit(main())
