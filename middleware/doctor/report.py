"""Prints the report a line at a time, so that a crash or hang shows where it happened."""

import argparse
import os
import platform
import sys
import traceback
from importlib.metadata import PackageNotFoundError, version

import mpi4py

from .launchers import ADVICE, Origin, announced_size, launchers_on_path, running_under

_DESCRIPTION = """Reports the MPI, thread level, hosts, transports and GPU support, and runs a short
self-test. Run it alone to check the launchers on PATH, and under mpiexec or srun to check a job. The exit
status is 1 if something is wrong."""


def main() -> int:
    """Collective over COMM_WORLD."""
    argparse.ArgumentParser("python -m middleware", description=_DESCRIPTION).parse_args()
    os.environ.setdefault("MIDDLEWARE_TIMEOUT", "60")
    mpi4py.rc.initialize, mpi4py.rc.finalize = False, True  # the wrong launcher can crash MPI_Init
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        return _problem(f"mpi4py finds no MPI library. Load one, or `pip install mpich`.\n{error}")
    library = Origin.of(MPI.Get_library_version())
    name = "{} {}.{}.{}".format(MPI.get_vendor()[0], *MPI.get_vendor()[1])
    if library and running_under() not in (None, library.family):
        _complain(
            f"Warning: the launcher seems to belong to a different MPI ({running_under()}) than mpi4py's "
            f"({name}). {ADVICE}"
        )
    launchers = {} if announced_size() else launchers_on_path()
    MPI.Init_thread()
    variable, size = announced_size() or ("", MPI.COMM_WORLD.size)
    if size > 1 == MPI.COMM_WORLD.size:
        return _problem(
            f"the launcher started {size} processes ({variable}), but each is a job of one rank: it belongs "
            f"to a different MPI than mpi4py's, {name}. {ADVICE} With srun, try another --mpi option."
        )
    try:
        wrong = _report(name, launchers)
    except Exception:
        traceback.print_exc()
        if MPI.COMM_WORLD.size > 1:
            MPI.COMM_WORLD.Abort(1)
        return 1
    for path, origin in launchers.items():
        if library and origin not in (None, library):
            wrong = _problem(f"{path} belongs to a different MPI ({origin}) than mpi4py's ({name}). {ADVICE}")
    return wrong


def _report(library: str, launchers: dict[str, Origin | None]) -> int:
    from mpi4py import MPI

    from ..context.agreement import gather_objects
    from ..requests.diagnosis import name_ranks
    from ..requests.lifetime import require_mpi
    from . import facts
    from .self_test import CHECKS

    def show(title: str, text: object) -> None:
        if MPI.COMM_WORLD.rank == 0:
            print(f"{title:<13} {text}", flush=True)

    try:
        require_mpi("python -m middleware")  # reads the settings, so that the first exchange has a timeout
    except ValueError as error:
        return _problem(str(error))
    show("middleware", f"{_version('mpi4py-middleware')} in {os.path.dirname(os.path.dirname(__file__))}")
    show("Python", f"{platform.python_version()}, mpi4py {mpi4py.__version__}, NumPy {_version('numpy')}")
    show("MPI", "{} (standard {}.{})".format(library, *MPI.Get_version()))
    for path, origin in launchers.items():
        show("Launcher", f"{path} ({origin or 'of unknown origin'})")
    show("Thread level", facts.thread_level())
    show("Ranks", MPI.COMM_WORLD.size if announced_size() else "1; run this under mpiexec to test more")
    show("Hosts", facts.hosts())
    show("Transports", facts.transports())
    show("GPU", facts.gpu_support())
    status = 0
    for title, check in CHECKS.items():
        verdicts = gather_objects(MPI.COMM_WORLD, check(), f"the self-test of {title}")
        wrong = [rank for rank, right in enumerate(verdicts) if not right]
        show("Self-test", f"{title}: " + (f"WRONG DATA on {name_ranks(wrong)}" if wrong else "ok"))
        status |= bool(wrong)
    return status


def _version(distribution: str) -> str:
    try:
        return version(distribution)
    except PackageNotFoundError:
        return "(not installed)"


def _complain(text: str) -> None:
    sys.stderr.write(text + "\n")  # in one piece, since other ranks write too
    sys.stderr.flush()


def _problem(text: str) -> int:
    _complain(f"PROBLEM: {text}")
    return 1
