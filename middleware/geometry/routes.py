"""The hops by which the ranks of a team fold their values, each in the same order.

A few ranks all hear each other at once. More are cut into groups whose first rank folds for the rest, within
each host and then between hosts, until few are left; the result goes back down the same way. So the number of
hops grows as the logarithm of the ranks, and only one rank of each host talks to other hosts.
"""

from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import NamedTuple

MOST_IN_A_GROUP_OF_A_HOST, MOST_IN_A_GROUP_OF_HOSTS = 8, 4


class Hop(NamedTuple):
    """Each entry is (rank, part). The `inputs` of one part, the rank's own too, are folded in order."""

    sends: Sequence[tuple[int, int]]
    inputs: Sequence[tuple[int, int]]


def is_one_hop(hosts: Sequence[Hashable]) -> bool:
    """Whether all ranks hear each other at once. `hosts` has each rank's."""
    count = len(set(hosts))
    return (
        len(hosts) <= MOST_IN_A_GROUP_OF_A_HOST
        if count == 1
        else len(hosts) == count <= MOST_IN_A_GROUP_OF_HOSTS
    )


def opening_hops(hosts: Sequence[Hashable], rank: int) -> list[Hop]:
    """Those that fold a small value. In all of them together, a rank sends to no other rank twice."""
    groups: list[Sequence[int]] = []
    left = [each for each, host in enumerate(hosts) if host == hosts[rank]]
    is_one_host = len(left) == len(hosts)
    while len(left) > (MOST_IN_A_GROUP_OF_A_HOST if is_one_host else 1):
        left = _leaders(left, MOST_IN_A_GROUP_OF_A_HOST, rank, groups)
    if not is_one_host:
        left = sorted(set(dict(zip(reversed(hosts), reversed(range(len(hosts))), strict=True)).values()))
        while len(left) > MOST_IN_A_GROUP_OF_HOSTS:
            left = _leaders(left, MOST_IN_A_GROUP_OF_HOSTS, rank, groups)
    up = [_whole((), group) if rank == group[0] else _whole(group[:1], ()) for group in groups]
    down = [
        _whole(group[1:], ()) if rank == group[0] else _whole((), group[:1]) for group in reversed(groups)
    ]
    across = [_whole([each for each in left if each != rank], left)] if rank in left else []
    return [*up, *across, *down]


def bulk_hops(size: int, rank: int) -> list[Hop]:
    """Those for a chunk of a large value: each rank folds the part with its number, and sends it to all."""
    others = [(rank + distance) % size for distance in range(1, size)]
    return [
        Hop([(each, each) for each in others], [(each, rank) for each in range(size)]),
        Hop([(each, rank) for each in others], [(each, each) for each in others]),
    ]


def _leaders(ranks: list[int], most: int, rank: int, joined: list[Sequence[int]]) -> list[int]:
    """Cuts `ranks` into the fewest groups, and adds that of `rank` to those that it has `joined`."""
    count = -(-len(ranks) // most)
    groups = [ranks[begin:end] for begin, end in pairwise(k * len(ranks) // count for k in range(count + 1))]
    joined += [group for group in groups if rank in group and len(group) > 1]
    return [group[0] for group in groups]


def _whole(sends: Sequence[int], inputs: Sequence[int]) -> Hop:
    return Hop([(each, 0) for each in sends], [(each, 0) for each in inputs])
