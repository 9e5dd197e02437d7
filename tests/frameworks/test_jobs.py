"""Each framework is loaded only in the jobs that these tests start."""

import re
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

pytestmark = pytest.mark.frameworks
HERE = Path(__file__).parent
ROOT = HERE.parents[1]


def require(framework):
    if not find_spec(framework):
        pytest.skip(f"needs {framework}")


def run_cases(mpiexec, framework, ranks, *options, **settings):
    require(framework)
    arguments = "-m", "pytest", "--with-mpi", "-q", "-x", HERE / f"{framework}_cases.py", *options
    job = mpiexec(ranks, *arguments, env={"MIDDLEWARE_TIMEOUT": "100", **settings}, timeout=800, cwd=ROOT)
    assert job.returncode == 0 and " passed" in job.stdout, job.stdout + job.stderr


@pytest.mark.parametrize("framework", ["jax", "torch"])
def test_all_cases_on_two_ranks(mpiexec, framework):
    run_cases(mpiexec, framework, 2)


@pytest.mark.parametrize(("framework", "ranks"), [("jax", 4), ("torch", 3)])
def test_some_cases_on_more_ranks_by_message(mpiexec, framework, ranks):
    chosen = "gradients_of_random or values_of_walls and batch1 or no_cells or a_product"
    run_cases(mpiexec, framework, ranks, "-k", chosen, MIDDLEWARE_SHARED_MEMORY="0", FRAMEWORK_SEEDS="2")


def test_our_declarations_agree_with_the_header_of_jaxlib():
    require("jaxlib")
    theirs = Path(find_spec("jaxlib").submodule_search_locations[0], "include")
    command = "gcc", "-fsyntax-only", f"-I{theirs}", f"-I{ROOT / 'middleware/binding'}", HERE / "xla_frame.c"
    subprocess.run(command, check=True)


LAST_RESULT = """
{}
from mpi4py import MPI
u = mw.zeros(4, shadow=1, periodic=True)
slow = jax.jit(lambda a: (a @ a @ a)[0, :4] * 0 + u.nodes.rank)
run = jax.jit(lambda x: mj.reflect(x, u))
for _ in range(2):
    result = run(slow(jax.numpy.ones((1000, 1000))))
if u.nodes.rank == 0:
    print(result.tolist())
{}
"""


@pytest.mark.parametrize(
    ("imports", "ending"),
    [
        ("import jax, middleware as mw, middleware.jax as mj", ""),
        ("import middleware as mw; mw.barrier(); import jax, middleware.jax as mj", "MPI.Finalize()"),
    ],
)
def test_a_program_whose_result_is_not_read_runs_before_the_end(mpiexec, imports, ending):
    require("jax")
    job = mpiexec(2, "-c", LAST_RESULT.format(imports, ending))
    assert (job.returncode, job.stdout.strip()) == (0, "[1.0, 0.0, 0.0, 1.0]"), job.stderr
    assert "Traceback" not in job.stderr


ON_ANOTHER_THREAD = """
from concurrent.futures import ThreadPoolExecutor
import torch, middleware as mw, middleware.torch as mt
loss = mt.reflect(torch.ones(4, requires_grad=True), mw.zeros(2, shadow=1), periodic=True).sum()
loss.backward(retain_graph=True)
print(ThreadPoolExecutor().submit(loss.backward).exception())
"""


def test_a_backward_pass_on_another_thread_needs_a_thread_level(mpiexec):
    require("torch")
    job = mpiexec(1, "-c", ON_ANOTHER_THREAD, env={"MPI4PY_RC_THREAD_LEVEL": "funneled"})
    assert "below THREAD_SERIALIZED" in job.stdout, job.stdout + job.stderr


@pytest.mark.parametrize(
    ("framework", "example", "options"),
    [
        ("jax", "sea_floor", ["--size=24", "--iterations=40"]),
        ("torch", "denoise", ["--size=33", "--steps=100"]),
    ],
)
def test_the_examples_learn_and_match_a_serial_run(mpiexec, tmp_path, framework, example, options):
    require(framework)
    job = mpiexec(2, ROOT / "examples" / f"{example}.py", *options, cwd=tmp_path, timeout=200)
    assert job.returncode == 0 and " match" in job.stdout, job.stdout + job.stderr
    before, after = map(float, re.search(r"fell from (\S+) to (\S+)\. ", job.stdout).groups())
    assert after < before / 2 and (tmp_path / f"{example}.png").stat().st_size
