"""Decides which tests of different ranks run together, in one step.

Mostly all ranks collect the same tests. But an id may hold the rank, and a rank may have tests of its own.
"""

from collections import Counter
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import pytest

from .markers import time_limit

_COLLECTED_ID = pytest.StashKey[str]()
Step = dict[int, int]  # for each rank that takes part, its test's index in its own list


def remember_id(item: pytest.Item) -> None:
    item.stash[_COLLECTED_ID] = item.nodeid


def collected_id(item: pytest.Item) -> str:
    """A test's id from before any hook changed it."""
    return item.stash.get(_COLLECTED_ID, item.nodeid)


class Entry(NamedTuple):
    """What the other ranks learn of a test."""

    nodeid: str
    collected_id: str
    parents: tuple[str, ...]  # their ids, outermost first
    location: tuple[str, int | None, str]
    seconds: float
    partners: tuple[str, ...] = ()  # the names of other functions that other ranks run in its place

    @classmethod
    def of(cls, item: pytest.Item) -> "Entry":
        parents = tuple(node.nodeid for node in item.listchain()[:-1])
        return cls(item.nodeid, collected_id(item), parents, item.location, time_limit(item))

    @property
    def function(self) -> str:
        """The id without the parameters."""
        parent = self.parents[-1]
        return parent + self.collected_id.removeprefix(parent).partition("[")[0]


def pair(by_rank: Mapping[int, list[Entry]]) -> list[Step]:
    """The steps, in the first rank's order."""
    (first, first_labels), *others = _label(by_rank).items()
    steps = {label: {first: index} for index, label in enumerate(first_labels)}
    order = list(steps.values())
    for rank, labels in others:
        for index, label in enumerate(labels):
            if label in steps:
                steps[label].setdefault(rank, index)
        # A test that no earlier rank has takes the place of one that this rank lacks, or else gets its own.
        places = {step[rank]: step for step in order if rank in step}
        for index, label in enumerate(labels):
            if index not in places:
                place = order.index(places[index - 1]) + 1 if index else 0
                if place == len(order) or rank in order[place]:
                    order.insert(place, {})
                order[place][rank] = index
                places[index] = steps[label] = order[place]
    return order


def _label(by_rank: Mapping[int, list[Entry]]) -> dict[int, list[Hashable]]:
    """Label a function's cases by id, or by position if the ranks have equally many under other ids."""
    ids: dict[str, dict[int, list[str]]] = {}
    for rank, entries in by_rank.items():
        for entry in entries:
            ids.setdefault(entry.function, {}).setdefault(rank, []).append(entry.collected_id)
    by_position = {
        function
        for function, cases in ids.items()
        if len(set(map(len, cases.values()))) == 1 and len(set(map(frozenset, cases.values()))) > 1
    }
    labels: dict[int, list[Hashable]] = {rank: [] for rank in by_rank}
    for rank, entries in by_rank.items():
        seen: Counter[str] = Counter()
        for entry in entries:
            name = entry.function if entry.function in by_position else entry.collected_id
            seen[name] += 1
            labels[rank].append((name, seen[name]))
    return labels
