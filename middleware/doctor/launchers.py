"""Spots a launcher from another MPI than the library's. With one, every rank runs as a job of its own."""

import os
import re
import shutil
import subprocess
from typing import NamedTuple

# What `--version` prints, by family. Intel MPI, MVAPICH and Cray MPICH start the way MPICH does.
_SIGNS = {"Open MPI": ("Open MPI", "OpenRTE"), "MPICH": ("HYDRA", "MPICH", "Intel(R) MPI", "MVAPICH")}
_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
ADVICE = "Use the launcher that came with mpi4py's MPI, or choose another MPI with MPI4PY_LIBMPI."


class Origin(NamedTuple):
    """The MPI that a library or launcher belongs to."""

    family: str
    major: str  # Open MPI changed its start-up protocol between major versions

    @classmethod
    def of(cls, version_text: str) -> "Origin | None":
        family = next((name for name, signs in _SIGNS.items() if any(s in version_text for s in signs)), None)
        version = re.search(r"(\d+)\.\d+", version_text)
        return cls(family, version[1] if version and family == "Open MPI" else "") if family else None

    def __str__(self) -> str:
        return f"{self.family} {self.major}".strip()


def launchers_on_path() -> dict[str, Origin | None]:
    """`mpiexec` and `mpirun` as the shell finds them."""
    return {path: _ask(path) for path in filter(None, map(shutil.which, ("mpiexec", "mpirun")))}


def _ask(launcher: str) -> Origin | None:
    try:
        answer = subprocess.run(
            [launcher, "--version"], stdin=subprocess.DEVNULL, capture_output=True, timeout=20, check=False
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    return Origin.of((answer.stdout + answer.stderr).decode(errors="replace"))


def announced_size() -> tuple[str, int] | None:
    """The variable in which a launcher told this process the job's size, and that size."""
    for name in _SIZE_VARIABLES:
        if os.environ.get(name, "").isdigit():
            return name, int(os.environ[name])
    return None


def running_under() -> str | None:
    """The family of the launcher that started this process, if it shows."""
    if "OMPI_COMM_WORLD_SIZE" in os.environ:
        return "Open MPI"
    return "MPICH" if "PMI_SIZE" in os.environ else None
