"""What a phase of a test came to, as plain data that can travel between processes and be merged."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import pytest

Report = pytest.TestReport | pytest.CollectReport
NOT_COLLECTED = "not collected"  # the reason for which a rank skips a test that it lacks


@dataclass
class Outcome:
    """The parts of a pytest report that the summary and the JUnit file show."""

    status: Literal["passed", "failed", "skipped"]
    message: str = ""
    traceback: str = ""
    path: str = ""
    line: int = 0
    xfail_reason: str | None = None
    duration: float = 0.0
    sections: list[tuple[str, str]] = field(default_factory=list)
    properties: list[tuple[str, str]] = field(default_factory=list)

    @classmethod
    def failure(cls, message: str, details: str = "") -> "Outcome":
        return cls("failed", message, f"{message}\n\n{details}".strip())

    @classmethod
    def skip(cls, item: pytest.Item, reason: str) -> "Outcome":
        path, line, _ = item.location
        return cls("skipped", reason, path=path, line=(line or 0) + 1)

    @classmethod
    def of(cls, report: Report) -> "Outcome":
        outcome = cls(
            report.outcome,
            xfail_reason=getattr(report, "wasxfail", None),
            duration=getattr(report, "duration", 0.0),
            sections=list(report.sections),
            properties=[(name, str(value)) for name, value in getattr(report, "user_properties", [])],
        )
        if isinstance(report.longrepr, tuple):
            outcome.path, outcome.line, outcome.message = report.longrepr
        elif report.longrepr is not None:
            outcome.traceback = report.longreprtext
            if crash := getattr(report.longrepr, "reprcrash", None):
                outcome.path, outcome.line, outcome.message = crash.path, crash.lineno, crash.message
            else:
                outcome.message = outcome.traceback.rpartition("\n")[2]
        return outcome

    def apply_to(self, report: Report) -> None:
        """Make a report say this."""
        vars(report).pop("wasxfail", None)
        vars(report).update(outcome=self.status, longrepr=None, sections=_pairs(self.sections))
        if isinstance(report, pytest.TestReport):
            report.duration = self.duration
            report.user_properties = list(_pairs(self.properties))
        if self.xfail_reason is not None:
            vars(report)["wasxfail"] = self.xfail_reason
        if self.traceback:
            vars(report)["longrepr"] = _Traceback(self)
        elif self.status != "passed":
            report.longrepr = (self.path, self.line, self.message)


def _pairs(pairs: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    return [(first, second) for first, second in pairs]  # JSON turns tuples into lists


@dataclass
class _Crash:
    path: str
    lineno: int
    message: str

    def __str__(self) -> str:
        return f"{self.path}:{self.lineno}: {self.message}"


class _Traceback:
    """A ready-made traceback, with the attributes that pytest looks for in its own."""

    def __init__(self, outcome: Outcome) -> None:
        self.text = outcome.traceback
        self.reprcrash = _Crash(outcome.path, outcome.line, outcome.message)

    def __str__(self) -> str:
        return self.text

    def toterminal(self, writer: Any) -> None:
        for line in self.text.splitlines():
            writer.line(line, red=line.startswith("E "), bold=line.startswith("E "))


def name_ranks(ranks: Iterable[int]) -> str:
    """'rank 2', or 'ranks 0, 1, 3'."""
    numbers = [str(rank) for rank in sorted(ranks)]
    return f"rank{'s' if len(numbers) > 1 else ''} {', '.join(numbers)}"


def merge(by_rank: Mapping[int, Outcome], size: int) -> Outcome:
    """One outcome for all ranks: a failure anywhere wins, then an expected failure, then a pass."""
    by_rank = dict(sorted(by_rank.items()))
    passed, failed, skipped = (
        {rank: one for rank, one in by_rank.items() if one.status == status}
        for status in ("passed", "failed", "skipped")
    )
    xfailed = {rank: one for rank, one in skipped.items() if one.xfail_reason is not None}
    if xfailed:  # a test that is expected to fail need not do so on every rank
        failed = {
            rank: one for rank, one in failed.items() if not one.traceback.startswith("[XPASS(strict)]")
        }
    reasoned = {rank: one for rank, one in skipped.items() if one.message != NOT_COLLECTED}
    merged = replace(next(iter((failed or xfailed or passed or reasoned or skipped).values())))
    if failed:
        merged.message = f"{name_ranks(failed)}: {merged.message}"
        merged.traceback = _join_tracebacks(failed, size)
    elif merged.status == "skipped":
        alike = xfailed or [rank for rank, one in skipped.items() if one.message == merged.message]
        merged.message += f" (on {name_ranks(alike)})" if len(alike) < size else ""
    merged.duration = max(one.duration for one in by_rank.values())
    merged.sections = [
        (f"{title} (rank {rank})", text) for rank, one in by_rank.items() for title, text in one.sections
    ]
    merged.properties = list(dict.fromkeys(pair for one in by_rank.values() for pair in one.properties))
    return merged


def merge_setups(by_rank: Mapping[int, Outcome], size: int) -> Outcome:
    """As `merge`, but an expected failure on one rank does not keep the test from the others."""
    merged = merge(by_rank, size)
    if merged.status == "skipped" and any(one.status == "passed" for one in by_rank.values()):
        return Outcome("passed", duration=merged.duration, sections=merged.sections)
    return merged


def _join_tracebacks(failed: Mapping[int, Outcome], size: int) -> str:
    """One traceback for each line that failed; other ranks that failed there add only their message."""
    by_place: dict[tuple[str, int | str], list[int]] = {}
    for rank, one in failed.items():
        by_place.setdefault((one.path, one.line or one.traceback), []).append(rank)
    parts = []
    for ranks in by_place.values():
        first = failed[ranks[0]]
        parts.append(f"Failed on {name_ranks(ranks)} of {size}:\n\n{first.traceback}")
        parts += [f"On rank {r}: {failed[r].message}" for r in ranks if failed[r].message != first.message]
    return "\n\n".join(parts)
