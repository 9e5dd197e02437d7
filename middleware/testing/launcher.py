"""Starts MPI jobs from a process that is not part of one."""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

# Open MPI refuses more ranks than cores, and then spins, unless told otherwise. Other MPIs ignore these.
_OVERSUBSCRIBE = {
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_mpi_yield_when_idle": "1",
}
_SECONDS_TO_STOP = 5


def find_launcher() -> list[str]:
    """The command in MIDDLEWARE_MPIEXEC, else the mpiexec installed beside Python, else the one on PATH."""
    if command := shlex.split(os.environ.get("MIDDLEWARE_MPIEXEC", "")):
        return command
    found = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
    if found is None:
        raise FileNotFoundError("no mpiexec on PATH: install an MPI, or set MIDDLEWARE_MPIEXEC to a launcher")
    return [found]


def run_python(
    ranks: int,
    arguments: Sequence[str],
    env: Mapping[str, str] | None = None,
    timeout: float | None = None,
    cwd: Path | None = None,
) -> subprocess.CompletedProcess[str]:
    """Run this Python as a job of `ranks` ranks. Past `timeout`, end it and raise TimeoutExpired."""
    command = [*find_launcher(), "-n", str(ranks), sys.executable, *arguments]
    # os.environ lacks the variables that MPI_Init may have added to this process; they would confuse the job.
    with subprocess.Popen(
        command,
        env={**_OVERSUBSCRIBE, **os.environ, **(env or {})},
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
    ) as job:
        try:
            stdout, stderr = job.communicate(timeout=timeout)
        except BaseException as error:
            error.add_note(_stop(job))
            raise
    return subprocess.CompletedProcess(command, job.returncode, stdout, stderr)


def _stop(job: subprocess.Popen[str]) -> str:
    """End a job and return its output. SIGTERM comes first, since only that lets mpiexec end the ranks."""
    job.terminate()
    try:
        return "".join(job.communicate(timeout=_SECONDS_TO_STOP))
    except subprocess.TimeoutExpired:
        job.kill()
        return "The launcher ignored SIGTERM and was killed."
