"""The plugin's hooks in a plain pytest run: tests marked `mpi_ranks` run in jobs, one per rank count."""

import os
from collections.abc import Generator, Iterable
from typing import Any, TypeVar

import pytest

from .job import Job
from .launcher import was_launched
from .markers import rank_counts, time_limit
from .outcome import Outcome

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

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_make_collect_report(self) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        """Expand this early, so that the new ids work on the command line and with --last-failed."""
        report = yield
        report.result[:] = _one_per_rank_count(report.result)
        return report

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        items[:] = _one_per_rank_count(items)  # those that other hooks have marked since
        if counts := config.getoption("mpi_ranks"):
            unwanted = {item for item in items if isinstance(item, LaunchedTest) and item.ranks not in counts}
            config.hook.pytest_deselected(items=list(unwanted))
            items[:] = [item for item in items if item not in unwanted]

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        session.items.sort(key=lambda item: item.ranks if isinstance(item, LaunchedTest) else 0)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if isinstance(item, LaunchedTest):
            self._outcome(item, report.when).apply_to(report)
        return report

    def pytest_sessionfinish(self) -> None:
        self._close_job()

    def _outcome(self, item: LaunchedTest, phase: str) -> Outcome:
        if phase == "setup":
            if was_launched():
                path, line, _ = item.location
                return Outcome("skipped", "under mpiexec, add --with-mpi", path=path, line=(line or 0) + 1)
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
        if phase == "teardown" and item.test.nodeid == job.tests[-1]:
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
