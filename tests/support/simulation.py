"""Runs every rank's plan in one process, on one array per rank."""

import numpy as np


def cells(section):
    """Index arrays for a section's cells, in its own order."""
    index = [np.full(section.shape, start) for start in section.origin]
    for loop, turns in zip(section.loops, np.indices(section.shape), strict=True):
        index[loop.axis] += loop.step * turns
    assert all((along >= 0).all() for along in index)
    return tuple(index)


def check_pairing(plans):
    for rank, plan in enumerate(plans):
        assert all(move.peer != rank for move in (*plan.sends, *plan.receives))
        for peer, other in enumerate(plans):
            sent = [move[1:] for move in other.sends if move.peer == rank]
            assert sent == [move[1:] for move in plan.receives if move.peer == peer]


def simulate(plans, arrays, operands):
    """The arrays after the plans have copied, writing no cell twice."""
    check_pairing(plans)
    results = [array.copy() for array in arrays]
    for plan, result in zip(plans, results, strict=True):
        writes = [
            (move.target, arrays[move.peer][cells(move.source)]) for move in (*plan.receives, *plan.copies)
        ]
        written = np.zeros(result.shape)
        for target, values in (*writes, *((fill.target, operands[fill.operand]) for fill in plan.fills)):
            assert target.size > 0
            result[cells(target)] = values
            np.add.at(written, cells(target), 1)
        assert written.max(initial=0) <= 1
    return results


def simulate_adding(plans, arrays):
    check_pairing(plans)
    results = [array.copy() for array in arrays]
    for plan, result in zip(plans, results, strict=True):
        for move in (*plan.receives, *plan.copies):
            np.add.at(result, cells(move.target), arrays[move.peer][cells(move.source)])
    return results
