"""One launch of pytest on several ranks, seen from the plain pytest run that started it."""

import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from time import monotonic, sleep

import pytest

from .launcher import start_python, stop
from .markers import time_limit
from .orders import Orders
from .outcome import Outcome
from .pairing import collected_id

# The job enforces the time limits itself. Beyond them, it gets this long to start, report or exit.
_EXTRA_SECONDS = 90.0


class Job:
    """Runs `tests` on `ranks` ranks, and hands out their outcomes as they come."""

    def __init__(self, config: pytest.Config, ranks: int, tests: list[pytest.Item]) -> None:
        self.ranks = ranks
        self.tests = [collected_id(test) for test in tests]
        self._folder = Path(tempfile.mkdtemp(prefix="job-", dir=_shared_folder(config)))
        files = list(dict.fromkeys(str(test.path) for test in tests))
        self._orders = Orders.write(self._folder, ranks, files, self.tests)
        self._outcomes: dict[tuple[str, str], Outcome] = {}
        self._bytes_shown = 0
        arguments = ["-m", "pytest", f"--middleware-orders={self._folder}", *config.invocation_params.args]
        try:
            with (self._folder / "output").open("wb") as output:
                self._process = start_python(
                    ranks, arguments, cwd=config.invocation_params.dir, output=output
                )
        except OSError:
            shutil.rmtree(self._folder)
            raise

    @property
    def has_answered(self) -> bool:
        return bool(self._outcomes)

    def outcome(self, test: pytest.Item, phase: str) -> Outcome | None:
        """Wait for a phase of a test. None means that the job ended without it."""
        deadline = monotonic() + time_limit(test) + _EXTRA_SECONDS
        while (collected_id(test), phase) not in self._outcomes:
            running = self._is_running(deadline)
            self._outcomes |= self._orders.new_answers()
            if not running:
                break
        return self._outcomes.get((collected_id(test), phase))

    def will_answer_for(self, test: pytest.Item) -> bool:
        """False if the test is not in this job, or the one before it failed and brought the job down."""
        if collected_id(test) not in self.tests:
            return False
        index = self.tests.index(collected_id(test))
        if index == 0 or self.outcome(test, "setup") is not None:
            return True
        before = [one for (nodeid, _), one in self._outcomes.items() if nodeid == self.tests[index - 1]]
        return not any(one.status == "failed" for one in before)

    def exits_cleanly(self) -> bool:
        """Wait for the end. A non-zero status is in order only if a test failed or none was left to run."""
        deadline = monotonic() + _EXTRA_SECONDS
        while self._is_running(deadline):
            pass
        explained = any(one.status == "failed" for one in self._outcomes.values())
        return explained or self._process.returncode in (0, pytest.ExitCode.NO_TESTS_COLLECTED)

    def death(self) -> Outcome:
        """A failure that shows how the job ended."""
        output = (self._folder / "output").read_text(errors="replace")
        return Outcome.failure(
            f"The job of {self.ranks} ranks ended with status {self._process.poll()}", output
        )

    def new_output(self) -> str:
        with (self._folder / "output").open("rb") as file:
            file.seek(self._bytes_shown)
            output = file.read()
        self._bytes_shown += len(output)
        return output.decode(errors="replace")

    def close(self) -> None:
        stop(self._process)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _is_running(self, deadline: float) -> bool:
        if self._process.poll() is not None:
            return False
        if monotonic() > deadline:
            stop(self._process)
            with (self._folder / "output").open("a") as output:
                output.write("\nThe job was stopped, since it stayed silent well past its time limit.\n")
        sleep(0.02)
        return True


def _shared_folder(config: pytest.Config) -> Path | None:
    """pytest's cache lies beside the tests, so other hosts see it, unlike the temporary folder."""
    with suppress(AttributeError, OSError):  # the cache is switched off, or read-only
        return config.cache.mkdir("mpi-jobs")
    return None
