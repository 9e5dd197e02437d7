"""The plugin's hooks inside an MPI job: the ranks run each test together, and rank 0 reports for all."""

import math
import os
from collections.abc import Generator
from pathlib import Path
from typing import Any, Literal

import pytest

from . import ending
from .collection import Collected, agree
from .markers import configured_seconds, rank_counts, time_limit
from .meeting import Deadlock, Meetings, Note
from .orders import Orders
from .outcome import Outcome, merge

_LEAST_SECONDS_OUTSIDE_TESTS = 60.0
Phase = Literal["setup", "call", "teardown"]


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
        self._failed_subtests: list[Outcome] = []
        self._interruption = ""
        self._speaks = self._rank == 0 and orders is None
        if not self._speaks:
            config.option.xmlpath = None
            config.option.cacheclear = False
        if config.option.basetemp and (self._size > 1 or orders):  # each process empties its own
            Path(config.option.basetemp).mkdir(parents=True, exist_ok=True)
            config.option.basetemp = os.path.join(config.option.basetemp, f"rank{self._rank}of{self._size}")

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

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_make_collect_report(self) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        """Hold back errors and skips until the ranks have compared theirs."""
        report = yield
        if not report.passed and self._collected is not None and (self._size > 1 or self._orders):
            self._collected.problems[report.nodeid] = Outcome.of(report)
            Outcome("passed").apply_to(report)
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, None, None]:
        yield
        wanted = {item for item in items if self._size in (rank_counts(item) or [self._size])}
        self._config.hook.pytest_deselected(items=[item for item in items if item not in wanted])
        items[:] = [item for item in items if item in wanted]
        if self._orders:
            _keep_in_order(items, self._orders.tests)
        for item in items:
            time_limit(item)  # refuse a bad marker before any test runs
        _keep_in_order(items, self._share_collection([item.nodeid for item in items]).tests)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection(self) -> Generator[None, object, object]:
        try:
            return (yield)
        except pytest.UsageError:  # a test named on the command line may be in a file that is held back
            self._log_problems(self._collected or Collected())
            raise
        finally:
            self._collected = None

    def _share_collection(self, tests: list[str]) -> Collected:
        mine = Collected(tests, (self._collected or Collected()).problems)
        errors = "\n".join(one.traceback for one in mine.problems.values() if one.status == "failed")
        note = Note("collection", mine, "failed to collect" if errors else "", errors)
        agreed: Collected = self._meetings.meet(note, lambda by_rank: agree(by_rank, self._size))
        self._collected = None
        self._meetings.start_clock(math.inf)
        self._log_problems(agreed)
        if self._orders and self._rank == 0:
            missing = Outcome.failure(f"This test is not collected on all of {self._size} ranks")
            for test in set(self._orders.tests) - set(agreed.tests):
                self._orders.answer(test, "setup", agreed.problem_of(test) or missing)
                self._orders.answer(test, "teardown", Outcome("passed"))
        return agreed

    def _log_problems(self, collected: Collected) -> None:
        for nodeid, problem in collected.problems.items():
            report = pytest.CollectReport(nodeid, "passed", None, [])
            problem.apply_to(report)
            self._config.hook.pytest_collectreport(report=report)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        self._item, self._phase = item, "setup"
        ending.write_provisional_junit(self._config, item.nodeid)
        self._meetings.start_clock(time_limit(item))
        result = yield
        self._item = None
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        self._in_test_body = True
        try:
            yield
        finally:
            self._in_test_body = False

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """Merge each phase's outcome, so that a test is called only if its setup passed on every rank."""
        report = yield
        mine = Outcome.of(report)
        if self._in_test_body:  # a subtest, which the other ranks need not have
            self._failed_subtests += [mine] if report.failed else []
            return report
        if self._failed_subtests and not report.failed:
            mine = self._failed_subtests[0]
        self._failed_subtests = []
        trouble = "" if mine.status == "passed" else mine.status
        note = Note(f"{report.nodeid} {report.when}", mine, trouble, mine.traceback)
        merged = self._meetings.meet(note, lambda by_rank: merge(by_rank, self._size))
        if self._size > 1:
            merged.apply_to(report)
        self._answer(report.nodeid, report.when, merged)
        self._phase = "call" if report.when == "setup" and report.passed else "teardown"
        return report

    def _answer(self, test: str, phase: str, outcome: Outcome) -> None:
        if self._orders and self._rank == 0:
            self._orders.answer(test, phase, outcome)

    def pytest_enter_pdb(self) -> None:
        self._meetings.start_clock(math.inf)

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self._interruption = f" on {excinfo.exconly()}"

    def pytest_internalerror(self, excrepr: object) -> None:
        self._interruption = f" on an internal error:\n{excrepr}"

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        """Leave together and with one status: launchers kill the job when the first rank exits non-zero."""
        self._session = None
        self._meetings.start_clock(self._limit)
        yield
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
            self._log_problems(Collected([], {**problems, "job": outcome}))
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
        self._answer(item.nodeid, phase, outcome)
        self._config.hook.pytest_runtest_logreport(report=report)


def _contents(deadlock: Deadlock, kind: type) -> dict[int, Any]:
    return {rank: note.content for rank, note in deadlock.notes.items() if isinstance(note.content, kind)}


def _keep_in_order(items: list[pytest.Item], tests: list[str]) -> None:
    position = {test: index for index, test in enumerate(tests)}
    items[:] = sorted((item for item in items if item.nodeid in position), key=lambda i: position[i.nodeid])
