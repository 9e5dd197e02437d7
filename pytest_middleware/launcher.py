"""Starts and stops MPI jobs from a process that is not part of one."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

# Open MPI refuses more ranks than cores, and then spins, unless told otherwise. Other MPIs ignore these.
_OVERSUBSCRIBE = {
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_mpi_yield_when_idle": "1",
}
_JOB_VARIABLE = re.compile(
    r"PMI_|PMIX_(?!MCA_)|HYDI_|MPI_LOCAL|PRTE_LAUNCHED"
    r"|OMPI_(?!MCA_|ALLOW_)|OMPI_MCA_(orte_|ess|pmix|initial_wdir|num_procs)"
)
_SECONDS_TO_STOP = 5


def launched_rank() -> int | None:
    """The rank that an MPI launcher gave this process, or the shell that it runs in."""
    ranks = [os.environ.get(name, "") for name in ("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK")]
    return next((int(rank) for rank in ranks if rank.isdigit()), None)


def was_launched() -> bool:
    return launched_rank() is not None


def _environment() -> dict[str, str]:
    """Ours, without what ties a process to the job that we are in. os.environ lacks what MPI_Init adds."""
    is_in_job = was_launched()
    return {name: text for name, text in os.environ.items() if not (is_in_job and _JOB_VARIABLE.match(name))}


def find_launcher() -> list[str]:
    """The command in MIDDLEWARE_MPIEXEC, else the mpiexec installed beside Python, else the one on PATH."""
    if command := shlex.split(os.environ.get("MIDDLEWARE_MPIEXEC", "")):
        return command
    found = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
    if found is None:
        raise FileNotFoundError("no mpiexec on PATH: install an MPI, or set MIDDLEWARE_MPIEXEC to a launcher")
    return [found]


def start_python(
    ranks: int,
    arguments: Sequence[str],
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    output: IO[bytes] | int = subprocess.PIPE,
) -> subprocess.Popen[str]:
    """Start this Python as a job of `ranks` ranks."""
    return subprocess.Popen(
        [*find_launcher(), "-n", str(ranks), sys.executable, *arguments],
        env={**_OVERSUBSCRIBE, **_environment(), **(env or {})},
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        text=True,
        errors="replace",
    )


def run_python(
    ranks: int,
    arguments: Sequence[str],
    env: Mapping[str, str] | None = None,
    timeout: float | None = None,
    cwd: Path | None = None,
) -> subprocess.CompletedProcess[str]:
    """Run this Python as a job of `ranks` ranks. Past `timeout`, end it and raise TimeoutExpired."""
    with start_python(ranks, arguments, env, cwd) as job:
        try:
            stdout, stderr = job.communicate(timeout=timeout)
        except BaseException as error:
            error.add_note(stop(job))
            raise
    return subprocess.CompletedProcess(job.args, job.returncode, stdout, stderr)


def stop(job: subprocess.Popen[str]) -> str:
    """End a job and return its piped output. SIGTERM comes first, as only that lets mpiexec end the ranks."""
    job.terminate()
    try:
        return "".join(filter(None, job.communicate(timeout=_SECONDS_TO_STOP)))
    except subprocess.TimeoutExpired:
        job.kill()
        job.wait()
        return "The launcher ignored SIGTERM and was killed."
