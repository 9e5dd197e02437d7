"""The plugin's hooks inside an MPI job: the ranks run each test together, and rank 0 reports for all."""

import math
import os
import secrets
from collections.abc import Generator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import pytest

from . import coverage_data, ending
from .collection import AbsentTest, Agreed, Collected, agree, items_for
from .examples import same_examples
from .markers import rank_counts, time_limit
from .meeting import HELP_WANTED, Deadlock, Meetings, Note
from .orders import Orders
from .outcome import NOT_COLLECTED, Outcome, merge, merge_setups
from .pairing import Entry, Step
from .settings import configured_seconds

_LEAST_SECONDS_OUTSIDE_TESTS = 60.0
Phase = Literal["setup", "call", "teardown"]
_STEP = pytest.StashKey[Entry]()  # the same on all ranks, unlike the id


class InJob:
    """Collective over COMM_WORLD to make. `orders` is given if a plain pytest run launched the job."""

    def __init__(self, config: pytest.Config, orders: Orders | None) -> None:
        self._config = config
        self._orders = orders
        self._limit = max(configured_seconds(config, "mpi_timeout"), _LEAST_SECONDS_OUTSIDE_TESTS)
        self._meetings = Meetings(configured_seconds(config, "mpi_grace"), self._limit, self._report_deadlock)
        self._rank, self._size = self._meetings.rank, self._meetings.size
        self._session: pytest.Session | None = None
        self._collected: Collected | None = Collected()
        self._item: pytest.Item | None = None
        self._phase: Phase = "setup"
        self._in_test_body = False
        self._own_skip: Outcome | None = None
        self._seed = 0
        self._failed_subtests: list[Outcome] = []
        self._interruption = ""
        self._speaks = self._rank == 0 and orders is None
        if not self._speaks:
            config.option.xmlpath = None
            config.option.cacheclear = False
        if config.option.basetemp and (self._size > 1 or orders):  # each process empties its own
            Path(config.option.basetemp).mkdir(parents=True, exist_ok=True)
            name = f"{os.environ.get('PYTEST_XDIST_WORKER', '')}rank{self._rank}of{self._size}"
            config.option.basetemp = os.path.join(config.option.basetemp, name)

    @pytest.hookimpl(trylast=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        plugins = config.pluginmanager
        if not self._speaks and (reporter := plugins.get_plugin("terminalreporter")):
            nowhere = open(os.devnull, "w")  # noqa: SIM115
            config.add_cleanup(nowhere.close)
            plugins.unregister(reporter)
            plugins.register(type(reporter)(config, nowhere), "terminalreporter")
        if self._orders:  # the launching run keeps the cache, and has applied --last-failed and its kin
            for name in ("lfplugin", "nfplugin", "stepwiseplugin"):
                plugins.set_blocked(name)

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._session = session
        ending.write_provisional_junit(self._config, "collection")

    def pytest_report_header(self) -> str:
        return f"MPI ranks: {self._size}"

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_make_collect_report(self) -> Generator[None, Any, None]:
        """Hold back errors and skips until the ranks have compared theirs."""
        result = yield
        if result.excinfo is None and self._collected is not None and (self._size > 1 or self._orders):
            report = result.get_result()
            if not report.passed:
                self._collected.problems[report.nodeid] = Outcome.of(report)
                Outcome("passed").apply_to(report)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, session: pytest.Session, items: list[pytest.Item]
    ) -> Generator[None, Any, None]:
        if (yield).excinfo:
            return
        wanted = {item for item in items if self._size in (rank_counts(item) or [self._size])}
        self._config.hook.pytest_deselected(items=[item for item in items if item not in wanted])
        items[:] = [item for item in items if item in wanted]
        agreed = self._share_collection(items)
        steps = self._ordered_steps(agreed, self._orders) if self._orders else agreed.steps
        items[:] = items_for(steps, self._rank, items, session)
        for item, (entry, _) in zip(items, steps, strict=True):
            item.stash[_STEP] = entry

    @pytest.hookimpl(trylast=True, specname="pytest_collection_modifyitems")
    def pytest_check_markers(self, items: list[pytest.Item]) -> None:
        """Refuse a bad marker before any test runs."""
        for item in items:
            rank_counts(item), time_limit(item)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_collection(self) -> Generator[None, Any, None]:
        error = (yield).excinfo
        # A test named on the command line may be in a file that is held back.
        if error and isinstance(error[1], pytest.UsageError) and self._collected:
            self._log_problems(self._collected.problems)
        self._collected = None

    def _share_collection(self, items: list[pytest.Item]) -> Agreed:
        mine = Collected([Entry.of(item) for item in items], (self._collected or Collected()).problems)
        errors = "\n".join(one.traceback for one in mine.problems.values() if one.status == "failed")
        note = Note("collection", mine, "failed to collect" if errors else "", errors)
        verdict: tuple[Agreed, int] = self._meetings.meet(
            note, lambda by_rank: (agree(by_rank, self._size), secrets.randbits(64))
        )
        agreed, self._seed = verdict
        self._collected = None
        self._meetings.start_clock(math.inf)
        self._log_problems(agreed.problems)
        return agreed

    def _ordered_steps(self, agreed: Agreed, orders: Orders) -> list[tuple[Entry, Step]]:
        """The steps that the launching run asks for. It is told of those that cannot be run."""
        steps = {entry.collected_id: (entry, step) for entry, step in agreed.steps}
        missing = Outcome.failure(f"This test is not collected in a job of {self._size} ranks")
        for test in set(orders.tests) - set(steps):
            self._answer(test, "setup", agreed.problem_of(test) or missing)
            self._answer(test, "teardown", Outcome("passed"))
        return [steps[test] for test in dict.fromkeys(orders.tests) if test in steps]

    def _log_problems(self, problems: dict[str, Outcome]) -> None:
        for nodeid, problem in problems.items():
            report = pytest.CollectReport(nodeid, "passed", None, [])
            problem.apply_to(report)
            self._config.hook.pytest_collectreport(report=report)

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_runtestloop(self) -> Generator[None, Any, None]:
        """Ends just before pytest-cov's wrapper, which combines the data that it finds."""
        error = (yield).excinfo
        self._meetings.start_clock(self._limit)
        if coverage_data.is_measured(self._config) and not error:
            if not self._speaks:
                coverage_data.save_without_report(self._config)
            self._meetings.meet(Note("coverage", None))

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, None]:
        self._item, self._phase = item, "setup"
        ending.write_provisional_junit(self._config, item.nodeid)
        self._meetings.start_clock(_step(item).seconds)
        if (yield).excinfo is None:
            self._item = None

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, Any, None]:
        if self._own_skip:
            pytest.skip()
        with same_examples(item, self._seed, self._meetings):
            self._in_test_body = True
            yield
            self._in_test_body = False

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, None]:
        """Merge each phase's outcome. If no setup fails, the ranks that do not skip a test call it."""
        result = yield
        if result.excinfo:
            return
        report = result.get_result()
        if self._in_test_body:  # a subtest, which the other ranks need not have
            self._failed_subtests += [Outcome.of(report)] if report.failed else []
            return
        mine = self._own_outcome(item, report)
        trouble = "" if mine.status == "passed" else mine.status
        step = f"{_step(item).collected_id} {report.when}"
        note = Note(step, mine, trouble, mine.traceback, is_skip=mine.status == "skipped")
        decide = partial(merge_setups if report.when == "setup" else merge, size=self._size)
        merged = self._meetings.meet(replace(note, can_help=note.is_skip and report.when == "setup"), decide)
        if merged == HELP_WANTED:
            _set_up_shared_fixtures(item)
            merged = self._meetings.meet(note, decide)
        if self._size > 1:
            merged.apply_to(report)
            report.nodeid += "".join(f" + {name}" for name in _step(item).partners)
        self._answer(_step(item).collected_id, report.when, merged)
        self._phase = "call" if report.when == "setup" and report.passed else "teardown"
        self._own_skip = mine if self._phase == "call" and mine.status == "skipped" else None

    def _own_outcome(self, item: pytest.Item, report: pytest.TestReport) -> Outcome:
        subtests, self._failed_subtests = self._failed_subtests, []
        if isinstance(item, AbsentTest) and report.when == "setup":
            return Outcome.skip(item, NOT_COLLECTED)
        return self._own_skip or (subtests[0] if subtests and not report.failed else Outcome.of(report))

    def _answer(self, test: str, phase: str, outcome: Outcome) -> None:
        if self._orders and self._rank == 0:
            self._orders.answer(test, phase, outcome)

    def pytest_enter_pdb(self) -> None:
        self._meetings.start_clock(math.inf)

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self._interruption = f" on {excinfo.exconly()}"

    def pytest_internalerror(self, excrepr: object) -> None:
        self._interruption = f" on an internal error:\n{excrepr}"

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, Any, None]:
        """Leave together and with one status: launchers kill the job when the first rank exits non-zero."""
        self._session = None
        self._meetings.start_clock(self._limit)
        if (yield).excinfo:
            return
        ending.flush_terminal(self._config)
        left_early = self._interruption or session.exitstatus not in (0, 1, 5)
        note = Note(
            "exit", int(session.exitstatus), f"left the run{self._interruption}" if left_early else ""
        )
        session.exitstatus = self._meetings.meet(note, lambda codes: next(filter(None, codes.values()), 0))
        ending.limit_shutdown(_LEAST_SECONDS_OUTSIDE_TESTS / 2 if session.exitstatus else self._limit)

    def pytest_unconfigure(self) -> None:
        self._meetings.close()

    def _report_deadlock(self, deadlock: Deadlock) -> None:
        """On rank 0, in any thread: report the step that cannot finish, and then the whole run."""
        printed = ending.stop_capturing(self._config)
        outcome = Outcome.failure(f"The job was ended: {deadlock.reason}", deadlock.stacks)
        if self._session is None:  # the summary is out already, or there is nothing to sum up
            os.write(2, f"\n{outcome.traceback}\n".encode(errors="replace"))
            return
        if outcomes := _contents(deadlock, Outcome):
            known = merge(outcomes, self._size)
            outcome.sections = known.sections
            if known.status == "failed":
                outcome.message, outcome.path, outcome.line = known.message, known.path, known.line
                outcome.traceback = f"{known.traceback}\n\n{outcome.traceback}"
        outcome.sections += printed
        if self._item is None:
            collected = {0: self._collected or Collected(), **_contents(deadlock, Collected)}
            problems = agree(
                {r: Collected([], c.problems) for r, c in collected.items()}, self._size
            ).problems
            self._log_problems({**problems, "job": outcome})
            for test in self._orders.tests if self._orders else []:
                details = "\n\n".join(one.traceback for one in [*problems.values(), outcome])
                self._answer(test, "setup", Outcome.failure("Collection did not finish", details))
                self._answer(test, "teardown", Outcome("passed"))
        else:
            self._log_phase(self._item, self._phase, outcome)
            if self._phase != "teardown":
                self._log_phase(self._item, "teardown", Outcome("passed"))
        ending.finish_session_now(self._session, "MPI job aborted; any later tests did not run", self)

    def _log_phase(self, item: pytest.Item, phase: Phase, outcome: Outcome) -> None:
        report = pytest.TestReport(item.nodeid, item.location, {}, "passed", None, phase)
        outcome.apply_to(report)
        self._answer(_step(item).collected_id, phase, outcome)
        self._config.hook.pytest_runtest_logreport(report=report)


def _contents(deadlock: Deadlock, kind: type) -> dict[int, Any]:
    return {rank: note.content for rank, note in deadlock.notes.items() if isinstance(note.content, kind)}


def _step(item: pytest.Item) -> Entry:
    return item.stash[_STEP] if _STEP in item.stash else Entry.of(item)


def _set_up_shared_fixtures(item: Any) -> None:
    """The others may be in a collective fixture, which this rank would join only in its next test."""
    with suppress(Exception, pytest.skip.Exception, pytest.fail.Exception):  # the next user gets the error
        item.session._setupstate.setup(item.parent)
        for name in item.fixturenames:
            if name != "request" and item._fixtureinfo.name2fixturedefs[name][-1].scope != "function":
                item._request.getfixturevalue(name)
