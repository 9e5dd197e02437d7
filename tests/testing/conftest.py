import os
import subprocess
import sys
from dataclasses import dataclass
from textwrap import dedent
from xml.etree import ElementTree

import pytest

OTHER_PLUGINS = {"xdist", "xdist.looponfail", "pytest_cov", "hypothesispytest", "zarr"}
PRELUDE = """\
import os, time
import pytest
from mpi4py import MPI
comm = MPI.COMM_WORLD
"""


@dataclass
class Run:
    status: int
    output: str
    cases: dict  # name: (kind, message, text), from the JUnit file

    @property
    def kinds(self):
        return {name: case[0] for name, case in self.cases.items()}


class Project:
    """A user's project in a folder of its own, on which we run pytest."""

    def __init__(self, folder, mpiexec):
        self.folder, self.mpiexec, self.plugins = folder, mpiexec, set()
        self.configure("")

    def write(self, prelude=PRELUDE, **files):
        for name, source in files.items():
            path = self.folder / f"{name}.py"
            path.parent.mkdir(exist_ok=True)
            path.write_text(prelude + dedent(source))

    def configure(self, lines):
        (self.folder / "pytest.ini").write_text("[pytest]\n" + dedent(lines))

    def _pytest(self, options):
        """Only the plugins that a test names are loaded, since each slows every rank's start."""
        (self.folder / "report.xml").unlink(missing_ok=True)
        unused = [word for name in sorted(OTHER_PLUGINS - self.plugins) for word in ("-p", f"no:{name}")]
        return ["-m", "pytest", "--color=no", "--junitxml=report.xml", *unused, *options]

    def under_mpiexec(self, ranks, *options, with_mpi=True):
        arguments = self._pytest([*["--with-mpi"] * with_mpi, *options])
        return self._read(self.mpiexec(ranks, *arguments, cwd=self.folder, timeout=120))

    def plain(self, *options):
        command = [sys.executable, *self._pytest(options)]
        done = subprocess.run(
            command, cwd=self.folder, env=dict(os.environ), capture_output=True, text=True, timeout=120
        )
        return self._read(done)

    def _read(self, done):
        print(done.stdout, done.stderr)
        return Run(done.returncode, done.stdout + done.stderr, self.read_cases("report.xml"))

    def read_cases(self, name):
        cases, report = {}, self.folder / name
        for case in ElementTree.parse(report).iter("testcase") if report.exists() else []:
            verdict = next((part for part in case if part.tag != "properties"), ElementTree.Element("passed"))
            assert case.get("name") not in cases
            cases[case.get("name")] = (verdict.tag, verdict.get("message"), verdict.text)
        return cases


@pytest.fixture
def project(tmp_path, mpiexec):
    return Project(tmp_path, mpiexec)
