"""The plugin's hooks in a plain pytest run: tests marked `mpi_ranks` run in jobs, one per rank count."""

import os
from collections.abc import Generator, Iterable
from contextlib import suppress
from typing import Any, TypeVar

import pytest

from . import coverage_data, settings
from .job import Job
from .launcher import launched_rank
from .markers import rank_counts, time_limit
from .outcome import Outcome
from .pairing import collected_id

Node = TypeVar("Node")


class LaunchedTest(pytest.Item):
    """Stands for a test at one rank count. Its reports are overwritten with those from the job."""

    def __init__(self, *, test: pytest.Item, ranks: int, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.test, self.ranks = test, ranks
        self.own_markers.extend(test.own_markers)
        self.keywords.update({marker.name: marker for marker in test.own_markers})
        # What the hooks in a conftest.py tend to read.
        for name in ("cls", "fixturenames", "function", "module", "originalname"):
            if hasattr(test, name):
                setattr(self, name, getattr(test, name))

    def runtest(self) -> None:
        """The job runs it."""

    def reportinfo(self) -> tuple[os.PathLike[str] | str, int | None, str]:
        path, line, title = self.test.reportinfo()
        return path, line, title.removesuffix(self.test.name) + self.name


def _one_per_rank_count(nodes: Iterable[Node]) -> list[Node | LaunchedTest]:
    expanded: list[Node | LaunchedTest] = []
    for node in nodes:
        if not isinstance(node, pytest.Item) or isinstance(node, LaunchedTest) or not rank_counts(node):
            expanded.append(node)
            continue
        time_limit(node)  # refuse a bad marker before any test runs
        stem = f"{node.name[:-1]}-" if node.name.endswith("]") else f"{node.name}["
        parent: Any = node.parent
        for ranks in rank_counts(node):
            name = f"{stem}{ranks}rank{'s' if ranks > 1 else ''}]"
            nodeid = f"{parent.nodeid}::{name}"
            expanded.append(
                LaunchedTest.from_parent(parent, name=name, nodeid=nodeid, test=node, ranks=ranks)
            )
    return expanded


class Launching:
    """Does nothing in a project that has no `mpi_ranks` marker."""

    def __init__(self) -> None:
        self._job: Job | None = None

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_make_collect_report(self) -> Generator[None, Any, None]:
        """Expand this early, so that the new ids work on the command line and with --last-failed."""
        result = yield
        if result.excinfo is None:
            report = result.get_result()
            # A bad marker is refused later, since an old-style wrapper must not raise.
            with suppress(pytest.UsageError):
                report.result[:] = _one_per_rank_count(report.result)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        items[:] = _one_per_rank_count(items)  # those that other hooks have marked since
        if counts := settings.option(config, "mpi_ranks"):
            unwanted = {item for item in items if isinstance(item, LaunchedTest) and item.ranks not in counts}
            config.hook.pytest_deselected(items=list(unwanted))
            items[:] = [item for item in items if item not in unwanted]

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        session.items.sort(key=lambda item: item.ranks if isinstance(item, LaunchedTest) else 0)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, None]:
        result = yield
        if isinstance(item, LaunchedTest) and result.excinfo is None:
            report = result.get_result()
            self._outcome(item, report.when).apply_to(report)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._close_job()
        if any(isinstance(item, LaunchedTest) for item in session.items):
            coverage_data.combine_leftovers(session.config)

    def _outcome(self, item: LaunchedTest, phase: str) -> Outcome:
        if phase == "setup":
            if launched_rank():
                return Outcome.skip(item, "only rank 0 launches it; add --with-mpi to run it in this job")
            try:
                self._find_job(item)
            except OSError as error:
                return Outcome.failure(f"Cannot launch {item.ranks} ranks: {error}")
        job = self._job
        if job is None:
            return Outcome("passed")
        outcome = job.outcome(item.test, phase)
        if item.config.getoption("capture", None) == "no":
            print(job.new_output(), end="")
        if outcome is None:
            return self._after_death(job, phase)
        if phase == "teardown" and collected_id(item.test) == job.tests[-1]:
            outcome = outcome if job.exits_cleanly() else job.death()
            self._close_job()
        return outcome

    def _after_death(self, job: Job, phase: str) -> Outcome:
        """Blame the first phase that is missing. A job that never got going fails all its tests."""
        outcome = job.death()
        if job.has_answered:
            self._close_job()
        elif phase == "teardown":
            return Outcome("passed")
        return outcome

    def _find_job(self, item: LaunchedTest) -> None:
        job = self._job
        if job and job.ranks == item.ranks and job.will_answer_for(item.test):
            return
        self._close_job()
        # A pytest-xdist worker does not know which tests it will be given next.
        later = [item] if hasattr(item.config, "workerinput") else item.session.items
        batch = [one for one in later[later.index(item) :] if isinstance(one, LaunchedTest)]
        self._job = Job(item.config, item.ranks, [one.test for one in batch if one.ranks == item.ranks])

    def _close_job(self) -> None:
        if self._job:
            self._job.close()
        self._job = None
