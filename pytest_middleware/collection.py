"""Makes one list of tests out of what each rank collected."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pytest

from .outcome import Outcome, merge
from .pairing import Entry, Step, pair


@dataclass
class Collected:
    """A rank's tests, and the files or classes that failed or were skipped."""

    tests: list[Entry] = field(default_factory=list)
    problems: dict[str, Outcome] = field(default_factory=dict)


class Agreed(NamedTuple):
    """The steps to run, each with the test of its first rank, and the problems to report."""

    steps: list[tuple[Entry, Step]]
    problems: dict[str, Outcome]

    def problem_of(self, test: str) -> Outcome | None:
        """The error or skip that kept a test from being collected."""
        return next((one for nodeid, one in self.problems.items() if _contains(nodeid, test)), None)


def _contains(nodeid: str, test: str) -> bool:
    return nodeid in ("", ".") or test.startswith((f"{nodeid}::", f"{nodeid}/"))


def _first(entries: list[Entry]) -> Entry:
    _, *others = dict.fromkeys(entry.function for entry in entries)
    return entries[0]._replace(partners=tuple(function.rpartition("::")[2] for function in others))


def agree(by_rank: Mapping[int, Collected], size: int) -> Agreed:
    """A file that fails on one rank does so for all. One that skips still runs on the others."""
    tests = {rank: one.tests for rank, one in by_rank.items()}
    steps = [(_first([tests[rank][index] for rank, index in step.items()]), step) for step in pair(tests)]
    problems = {}
    for nodeid in dict.fromkeys(nodeid for one in by_rank.values() for nodeid in one.problems):
        outcomes = {rank: one.problems[nodeid] for rank, one in by_rank.items() if nodeid in one.problems}
        problem = merge(outcomes, size)
        outside = [(test, step) for test, step in steps if not _contains(nodeid, test.collected_id)]
        if problem.status == "failed" or len(outside) == len(steps):
            steps, problems[nodeid] = outside, problem
    return Agreed(steps, problems)


class AbsentTest(pytest.Item):
    """Stands for a test that only other ranks have, so that this rank keeps in step and can report it."""

    def __init__(self, *, entry: Entry, **arguments: Any) -> None:
        super().__init__(name=entry.nodeid.rpartition("::")[2], nodeid=entry.nodeid, **arguments)
        self.location = entry.location

    def runtest(self) -> None:
        """Other ranks run it."""


def items_for(
    steps: list[tuple[Entry, Step]], rank: int, items: list[pytest.Item], session: pytest.Session
) -> list[pytest.Item]:
    """This rank's item for each step."""
    nodes: dict[str, Any] = {node.nodeid: node for item in items for node in item.listchain()[:-1]}
    chosen = []
    for entry, step in steps:
        if rank in step:
            chosen.append(items[step[rank]])
        else:  # under the same parents, so that all ranks end their fixtures in the same step
            parent = next((nodes[one] for one in reversed(entry.parents) if one in nodes), session)
            chosen.append(AbsentTest.from_parent(parent, entry=entry))
    return chosen
