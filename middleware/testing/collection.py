"""Makes one list of tests out of what each rank collected."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from .outcome import Outcome, merge, name_ranks

_MOST_TESTS_NAMED = 10


@dataclass
class Collected:
    """The ids of the tests to run, and the files or classes that failed or were skipped."""

    tests: list[str] = field(default_factory=list)
    problems: dict[str, Outcome] = field(default_factory=dict)

    def problem_of(self, test: str) -> Outcome | None:
        """The error or skip that kept a test from being collected."""
        for nodeid, problem in self.problems.items():
            if nodeid in ("", ".") or test.startswith((f"{nodeid}::", f"{nodeid}/")):
                return problem
        return None


def agree(by_rank: Mapping[int, Collected], size: int) -> Collected:
    """The tests that all ranks have, in the first rank's order. An unexplained difference is an error."""
    agreed = Collected()
    for nodeid in dict.fromkeys(nodeid for one in by_rank.values() for nodeid in one.problems):
        outcomes = {rank: one.problems[nodeid] for rank, one in by_rank.items() if nodeid in one.problems}
        agreed.problems[nodeid] = merge(outcomes, size)
    holders: dict[str, set[int]] = {}
    for rank, one in by_rank.items():
        for test in one.tests:
            holders.setdefault(test, set()).add(rank)
    agreed.tests = [test for test, ranks in holders.items() if len(ranks) == len(by_rank)]
    strays = [
        f"{test}: only on {name_ranks(ranks)}"
        for test, ranks in holders.items()
        if len(ranks) < len(by_rank) and agreed.problem_of(test) is None
    ]
    if strays:
        advice = (
            "Test names and parameter ids must not depend on the rank, the time or an unseeded generator."
        )
        agreed.problems["ranks"] = Outcome.failure(
            f"The ranks collected different tests ({len(strays)} differ)",
            "\n".join([*strays[:_MOST_TESTS_NAMED], "", advice]),
        )
    return agreed
