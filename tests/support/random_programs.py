"""Random programs in which the ranks send, keep and drop different values, and their serial counterparts.

Each rank has three registers and a parameter, all shaped as its padded block. The serial program has the same
for all ranks, stacked, and spells each communication out with the framework's own operations.
"""

import math
from typing import NamedTuple

import numpy as np
from mpi4py import MPI

import middleware as mw

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
REGISTERS, PARAMETER, CONSTANT, STEPS = 3, 3, 4, 2
KINDS = "reflect", "reduce_shadow", "allreduce", "max", "prod", "sendrecv", "gmove"


class Local(NamedTuple):
    target: int
    first: int
    second: int


class Call(NamedTuple):
    kind: str
    sources: list[int]
    targets: list[int | None]
    """By rank. None drops the result."""


class Block(NamedTuple):
    wrappers: list[str]
    """By rank."""
    body: list


def random_program(rng, wrappers, depth=2):
    """Each of the `wrappers` is a tuple of names that mean the same, from which each rank picks its own."""
    body = []
    for _ in range(rng.integers(2, 4)):
        choice = rng.random()
        if choice < 0.4 and depth:
            names = rng.choice(wrappers[rng.integers(len(wrappers))], SIZE).tolist()
            body.append(Block(names, random_program(rng, wrappers, depth - 1)))
            continue
        sources = rng.integers(PARAMETER + 1, size=SIZE).tolist() if choice < 0.9 else [CONSTANT] * SIZE
        targets = [each if each < REGISTERS else None for each in rng.integers(5, size=SIZE).tolist()]
        body += [
            Call(str(rng.choice(KINDS)), sources, targets),
            Local(*rng.integers(REGISTERS, size=3).tolist()),
        ]
    return body


def point_of(seed):
    """The registers and the parameter of all ranks, a direction, and the register that each loss uses."""
    rng = np.random.default_rng(seed)
    point, direction = rng.standard_normal((2, REGISTERS + 1, SIZE, 5))
    return point, direction, rng.integers(REGISTERS, size=SIZE).tolist()


class Parallel:
    """`wrap(name, function, registers)` runs a block. With `dropped`, a list, it collects all results."""

    def __init__(self, functions, xp, wrap, like, dropped=None):
        self.m, self.xp, self.wrap, self.like, self.dropped = functions, xp, wrap, like, dropped

    def loss(self, program, used, x):
        return (self.run(program, tuple(x[:REGISTERS]), x[PARAMETER])[used[RANK]] ** 2).sum()

    def run(self, program, registers, parameter):
        registers = list(registers)
        for each in program:
            if isinstance(each, Local):
                registers[each.target] = mixed(self.xp, registers[each.first], registers[each.second])
            elif isinstance(each, Block):

                def body(registers, statements=each.body):
                    return self.run(statements, registers, parameter)

                registers = list(self.wrap(each.wrappers[RANK], body, tuple(registers)))
            else:
                constant = self.xp.arange(5, dtype=parameter.dtype) * (RANK + 1)
                result = self.call(each.kind, [*registers, parameter, constant][each.sources[RANK]])
                if (target := each.targets[RANK]) is not None:
                    registers[target] = mixed(self.xp, result, registers[target])
                if self.dropped is not None:
                    self.dropped.append(result)
        return tuple(registers)

    def call(self, kind, x):
        m, (u, backwards) = self.m, self.like
        if kind in ("reflect", "reduce_shadow"):
            return getattr(m, kind)(x, u, periodic=True)
        if kind == "sendrecv":
            return m.sendrecv(
                x, RANK + 1 if RANK + 1 < SIZE else MPI.PROC_NULL, RANK - 1 if RANK else MPI.PROC_NULL
            )
        if kind == "gmove":
            return m.gmove(x, x, u, backwards)
        return m.allreduce(x, {"allreduce": MPI.SUM, "max": MPI.MAX, "prod": MPI.PROD}[kind])


def likes():
    u = mw.zeros(3 * SIZE, shadow=1)
    return u, u[::-1]


def mixed(xp, first, second):
    return xp.sin(first) + 0.5 * second


def serial_loss(xp, program, used, x):
    registers = _serially(xp, program, [list(each) for each in x[:REGISTERS]], list(x[PARAMETER]))
    return sum((registers[register][rank] ** 2).sum() for rank, register in enumerate(used))


def _serially(xp, program, registers, parameter):
    constant = [xp.arange(5, dtype=parameter[0].dtype) * (rank + 1) for rank in range(SIZE)]
    for each in program:
        if isinstance(each, Local):
            pairs = zip(registers[each.first], registers[each.second], strict=True)
            registers[each.target] = [mixed(xp, *pair) for pair in pairs]
        elif isinstance(each, Block):
            for _ in range(STEPS if each.wrappers[0] in ("scan", "for", "while") else 1):
                _serially(xp, each.body, registers, parameter)
        else:
            sent = [
                [*registers, parameter, constant][source][rank] for rank, source in enumerate(each.sources)
            ]
            for rank, target in enumerate(each.targets):
                if target is not None:
                    result = _model(xp, each.kind, sent, rank)
                    registers[target][rank] = mixed(xp, result, registers[target][rank])
    return registers


def _model(xp, kind, blocks, rank):
    x, left, right, opposite = blocks[rank], blocks[rank - 1], blocks[(rank + 1) % SIZE], blocks[-1 - rank]
    if kind == "reflect":
        return xp.stack([left[3], x[1], x[2], x[3], right[1]])
    if kind == "reduce_shadow":
        return xp.stack([x[0], x[1] + left[4], x[2], x[3] + right[0], x[4]])
    if kind == "gmove":
        return xp.stack([x[0], opposite[3], opposite[2], opposite[1], x[4]])
    if kind == "sendrecv":
        return left * min(rank, 1)
    if kind == "prod":
        return math.prod(blocks)
    return sum(blocks) if kind == "allreduce" else xp.amax(xp.stack(blocks), 0)
