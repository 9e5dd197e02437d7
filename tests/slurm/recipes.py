"""Runs the commands of docs/slurm.md, each on a new Slurm. Only `ci/matrix slurm` collects this file."""

import os
import re
import shlex
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

from support.manual import ROOT, blocks

VENV = ROOT / ".venvs/slurm"
# A site's `module load` puts its MPI on PATH, where Debian's is already.
ENVIRONMENT = os.environ | {"PATH": "/usr/bin:/bin", "BASH_FUNC_module%%": "() { :; }"}
SOLVER = blocks("../README.md", "middleware", "python")[0]
ONE_RANK_ENDS = """
import signal, sys
from mpi4py import MPI
import middleware as mw
u = mw.zeros(8, shadow=1)
if MPI.COMM_WORLD.rank == 1:
    {}
u.reflect()
print("went on")
"""


def recipe(heading):
    (commands,) = blocks("slurm.md", heading, "sh")
    return commands.replace("~/venvs/solver", shlex.quote(str(VENV)))


def test_the_installation(tmp_path):
    """Comes first, as the others use it. Optimizing mpi4py would take minutes."""
    commands = f"""source {shlex.quote(str(ROOT))}/ci/common.sh
        copy_sources .
        {recipe("Install against the cluster's MPI")}
        pip install pytest pytest-mpi"""
    env = ENVIRONMENT | {"CFLAGS": "-O0 -g0", "PATH": f"/usr/bin:/bin:{os.path.dirname(sys.executable)}"}
    subprocess.run(["bash", "-ec", commands], cwd=tmp_path, env=env, check=True, timeout=900)
    (extension,) = VENV.glob("lib/*/site-packages/mpi4py/MPI.*.so")  # a wheel has one for each MPI
    assert "=> /lib/" in re.search(r"libmpi\.so.*", subprocess.check_output(["ldd", extension], text=True))[0]


@pytest.fixture
def shell(tmp_path):
    """Runs commands on the login node, and gives all their output."""

    def run(commands, succeeds=True):
        commands = f"source {shlex.quote(str(VENV))}/bin/activate\n{commands}"
        result = subprocess.run(
            [ROOT / "ci/slurm", "timeout", "--kill-after=10", "300", "bash", "-ec", commands],
            cwd=tmp_path,
            env=ENVIRONMENT,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
        )
        assert result.returncode != 124 and (result.returncode == 0) == succeeds, result.stdout
        return result.stdout

    return run


def test_the_check_passes_alone_and_as_a_job(shell):
    report = shell(recipe("Check the installation").replace("-N 2", "-N 1"))
    assert re.findall(r"Ranks +(\d+)", report) == ["1", "4"] and report.count("reflect: ok") == 2
    assert "Open MPI" in report and "6 by shared memory" in report


def test_mpich_needs_pmi2_and_the_check_tells_when_it_is_missing(shell):
    check = f"-n 2 {shlex.quote(sys.executable)} -m middleware"
    assert re.search(r"(?s)MPICH.*Ranks +2.*reflect: ok", shell(f"srun --mpi=pmi2 {check}"))
    assert "each is a job of one rank" in shell(f"srun --mpi=none {check}", succeeds=False)


def submit(shell, folder, solver, options="", succeeds=True):
    (folder / "job.sh").write_text(recipe("A batch script"))
    (folder / "solver.py").write_text(solver)
    shell(f"trap 'cat slurm-1.out' EXIT; sbatch --wait --nodes=1 {options} job.sh", succeeds)
    return (folder / "slurm-1.out").read_text()


def test_the_batch_script_runs_a_solver_on_32_ranks(shell, tmp_path):
    assert submit(shell, tmp_path, f"{SOLVER}print(u.nodes.size)").count("32") == 32
    i, j = np.ogrid[:256, :256]
    u = np.exp(-((i - 128) ** 2 + (j - 128) ** 2) / 100)
    for _ in range(100):
        u += 0.2 * (sum(np.roll(u, shift, axis) for axis in (0, 1) for shift in (1, -1)) - 4 * u)
    np.testing.assert_allclose(np.load(tmp_path / "heat.npy"), u, atol=1e-14)


@pytest.mark.parametrize(
    ("ending", "sign"),
    [("sys.exit(1)", "MPI_ABORT"), ("1 / 0", "ZeroDivisionError"), ("signal.raise_signal(9)", "Killed")],
)
def test_a_rank_that_ends_early_ends_the_batch_job(ending, sign, shell, tmp_path):
    output = submit(shell, tmp_path, ONE_RANK_ENDS.format(ending), "--ntasks-per-node=2", succeeds=False)
    assert sign in output and "went on" not in output


@pytest.fixture
def project(tmp_path):
    (tmp_path / "test_sample.py").write_text(blocks("testing.md", "Testing MPI programs", "python")[0])
    return tmp_path


def test_pytest_as_a_step_of_an_allocation(shell, project):
    output = shell(f"salloc -n 4 bash -c {shlex.quote(recipe('Tests').splitlines()[0])}")
    assert output.count("1 passed") == 1
    assert len(list(ElementTree.parse(project / "report.xml").iter("testcase"))) == 1


def test_pytest_launches_steps_in_an_allocation(shell, project):
    assert "3 passed" in shell(f"salloc -n 4 bash -c {shlex.quote(recipe('Tests').splitlines()[1])}")


def test_pytest_launches_steps_from_an_interactive_shell(shell, project):
    (project / "typed").write_text(recipe("Tests").splitlines()[1].replace("srun", "srun --overlap"))
    assert "3 passed" in shell("script --quiet --return --command 'srun -n 4 --pty bash typed' /dev/null")


def test_pytest_ends_a_step_that_hangs_and_goes_on(shell, project):
    (project / "test_hang.py").write_text("""
import pytest
from mpi4py import MPI

@pytest.mark.mpi_ranks(2)
@pytest.mark.mpi_timeout(2)
def test_hang():
    MPI.COMM_WORLD.recv()
""")
    output = shell(f"salloc -n 4 bash -c {shlex.quote(recipe('Tests').splitlines()[1])}", succeeds=False)
    assert "1 failed, 3 passed" in output
