"""Leaves a report and an exit status behind, however a job ends."""

import atexit
import math
import os
import signal
import threading
from pathlib import Path
from xml.etree import ElementTree

import pytest


def write_provisional_junit(config: pytest.Config, step: str) -> None:
    """Leave a file that says where the job was. pytest replaces it, unless a crash kills the job first."""
    if not config.getoption("xmlpath", None):
        return
    path = config.invocation_params.dir / Path(os.path.expandvars(config.option.xmlpath)).expanduser()
    suites = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        suites, "testsuite", name="pytest", tests="1", errors="1", failures="0", skipped="0", time="0"
    )
    case = ElementTree.SubElement(suite, "testcase", classname="mpi", name="job", time="0")
    ElementTree.SubElement(case, "error", message=f"The job died during {step!r}; see its output")
    path.parent.mkdir(parents=True, exist_ok=True)
    ElementTree.ElementTree(suites).write(path, encoding="utf-8", xml_declaration=True)


def finish_session_now(session: pytest.Session, reason: str, caller: object) -> None:
    """Write the summary and the JUnit file, though a test is still running."""
    plugins = session.config.pluginmanager
    session.shouldfail = reason
    session.exitstatus = pytest.ExitCode.TESTS_FAILED
    # The runner would tear down fixtures, which may be collective; tmpdir would delete the evidence.
    left_out = [caller, plugins.get_plugin("runner"), plugins.get_plugin("tmpdir")]
    finish = plugins.subset_hook_caller("pytest_sessionfinish", left_out)
    finish(session=session, exitstatus=session.exitstatus)
    flush_terminal(session.config)


def flush_terminal(config: pytest.Config) -> None:
    if reporter := config.pluginmanager.get_plugin("terminalreporter"):
        reporter.flush()


def stop_capturing(config: pytest.Config) -> list[tuple[str, str]]:
    """Give the terminal back, and return what the running test has printed."""
    capture = config.pluginmanager.get_plugin("capturemanager")
    if capture is None:
        return []
    capture.suspend(in_=True)
    out, err = capture.read_global_capture()
    return [(f"Captured {name} (rank 0)", text) for name, text in [("stdout", out), ("stderr", err)] if text]


def limit_shutdown(seconds: float) -> None:
    """Die of SIGALRM if leaving takes this long: a failed test can block a thread, or MPI_Finalize."""
    if seconds >= 2**31:
        return

    def set_alarm() -> None:
        signal.alarm(math.ceil(seconds))

    def set_alarm_after_main_thread() -> None:
        threading.main_thread().join()
        set_alarm()

    # Python joins threads before it runs exit handlers, and finalizes MPI after them.
    threading.Thread(target=set_alarm_after_main_thread, daemon=True).start()
    atexit.register(set_alarm)
