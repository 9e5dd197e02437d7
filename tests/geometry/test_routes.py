"""The hops of a tally, played through for all ranks at once."""

import math
import random
from collections import defaultdict, deque

import pytest

from middleware.geometry.routes import bulk_hops, is_one_hop, opening_hops


def play(hosts):
    """Each rank's result, as a nested tuple that shows the order of the folds; and the longest chain."""
    routes = [deque(opening_hops(hosts, rank)) for rank in range(len(hosts))]
    values, depths, wires, has_sent = list(range(len(hosts))), [0] * len(hosts), defaultdict(deque), set()
    while any(routes):
        moved = False
        for rank, route in enumerate(routes):
            if route and rank not in has_sent:
                has_sent.add(rank)
                moved = True
                for peer, _ in route[0].sends:
                    assert (rank, peer) not in wires or not wires[rank, peer]
                    wires[rank, peer].append((values[rank], depths[rank] + 1))
            if route and all(peer == rank or wires[peer, rank] for peer, _ in route[0].inputs):
                own, moved = (values[rank], depths[rank]), True
                inputs = [
                    own if peer == rank else wires[peer, rank].popleft() for peer, _ in route.popleft().inputs
                ]
                if inputs:
                    values[rank] = inputs[0][0] if len(inputs) == 1 else tuple(value for value, _ in inputs)
                    depths[rank] = max(depth for _, depth in inputs)
                has_sent.remove(rank)
        assert moved
    assert not any(wires.values())
    return values, max(depths)


def leaves(value):
    return [leaf for each in value for leaf in leaves(each)] if isinstance(value, tuple) else [value]


def machines(size):
    choose = random.Random(size)
    yield [7] * size
    yield list(range(size))
    yield [rank % 2 for rank in range(size)]
    yield [rank // 12 for rank in range(size)]
    yield [choose.randrange(size // 3 + 1) for _ in range(size)]


@pytest.mark.parametrize("size", [*range(1, 34), 65, 200, 513])
def test_all_ranks_fold_every_value_once_in_one_order_and_in_few_hops(size):
    for hosts in machines(size):
        values, depth = play(hosts)
        assert all(value == values[0] for value in values)
        assert sorted(leaves(values[0])) == list(range(size))
        assert depth <= math.log2(size) + 3 and (depth <= 1) == is_one_hop(hosts)


@pytest.mark.parametrize("size", [4, 9, 32, 100])
def test_one_rank_of_a_host_talks_to_other_hosts_and_nobody_to_a_rank_twice(size):
    for hosts in machines(size):
        talkers = []
        for rank in range(size):
            peers = [peer for hop in opening_hops(hosts, rank) for peer, _ in hop.sends]
            assert len(peers) == len(set(peers))
            talkers += [hosts[rank]] * any(hosts[peer] != hosts[rank] for peer in peers)
        assert len(talkers) == len(set(talkers))


@pytest.mark.parametrize("size", [1, 2, 5])
def test_every_part_that_is_sent_in_bulk_is_expected(size):
    for hops in zip(*(bulk_hops(size, rank) for rank in range(size)), strict=True):
        sent = {(rank, peer, part) for rank, hop in enumerate(hops) for peer, part in hop.sends}
        assert sent == {
            (p, rank, part) for rank, hop in enumerate(hops) for p, part in hop.inputs if p != rank
        }
