import os
import subprocess
import sys
from dataclasses import dataclass
from textwrap import dedent
from xml.etree import ElementTree

import pytest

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
        self.folder, self.mpiexec = folder, mpiexec
        (folder / "pytest.ini").write_text("[pytest]\n")

    def write(self, prelude=PRELUDE, **files):
        for name, source in files.items():
            (self.folder / f"{name}.py").write_text(prelude + dedent(source))

    def under_mpiexec(self, ranks, *options):
        arguments = ["-m", "pytest", "--with-mpi", "--color=no", "--junitxml=report.xml", *options]
        return self._read(self.mpiexec(ranks, *arguments, cwd=self.folder))

    def plain(self, *options):
        command = [sys.executable, "-m", "pytest", "--junitxml=report.xml", *options]
        done = subprocess.run(
            command, cwd=self.folder, env=dict(os.environ), capture_output=True, text=True, timeout=120
        )
        return self._read(done)

    def _read(self, done):
        print(done.stdout, done.stderr)
        cases, report = {}, self.folder / "report.xml"
        for case in ElementTree.parse(report).iter("testcase") if report.exists() else []:
            verdict = next((part for part in case if part.tag != "properties"), ElementTree.Element("passed"))
            assert case.get("name") not in cases
            cases[case.get("name")] = (verdict.tag, verdict.get("message"), verdict.text)
        return Run(done.returncode, done.stdout + done.stderr, cases)


@pytest.fixture
def project(tmp_path, mpiexec):
    return Project(tmp_path, mpiexec)
