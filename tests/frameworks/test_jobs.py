"""Each framework is loaded only in the jobs that these tests start."""

import json
import re
import subprocess
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import pytest

from support.quick_compilers import quick_settings

pytestmark = pytest.mark.frameworks
HERE = Path(__file__).parent
ROOT = HERE.parents[1]


def require(framework):
    if not find_spec(framework):
        pytest.skip(f"needs {framework}")


def run_cases(mpiexec, framework, ranks, *options, **settings):
    require(framework)
    options += tuple(
        f"-pno:{plugin}" for plugin in ("hypothesispytest", "xdist", "pytest_cov")
    )  # slow to load
    arguments = "-m", "pytest", "--with-mpi", "-q", "-x", HERE / f"{framework}_cases.py", *options
    settings |= {"MIDDLEWARE_TIMEOUT": "100", **quick_settings(framework)}
    job = mpiexec(ranks, *arguments, env=settings, timeout=800, cwd=ROOT)
    assert job.returncode == 0 and " passed" in job.stdout, job.stdout + job.stderr
    assert "skipped" not in job.stdout.splitlines()[-1]


@pytest.mark.parametrize("framework", ["jax", "torch"])
def test_all_cases_on_two_ranks(mpiexec, framework):
    run_cases(mpiexec, framework, 2, "-k", "not a_thread_level")


@pytest.mark.parametrize(("framework", "ranks", "level"), [("jax", 4, "multiple"), ("torch", 3, "funneled")])
def test_some_cases_on_more_ranks_by_message(mpiexec, framework, ranks, level):
    chosen = "gradients_of_random or values_of_walls and batch1 or no_cells or a_product or a_thread_level"
    chosen += " or in_different_orders"
    settings = {"MIDDLEWARE_SHARED_MEMORY": "0", "FRAMEWORK_SEEDS": "2", "MPI4PY_RC_THREAD_LEVEL": level}
    run_cases(mpiexec, framework, ranks, "-k", chosen, **settings)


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


def run_to_the_end(mpiexec, imports, ending, **settings):
    require("jax")
    job = mpiexec(2, "-c", LAST_RESULT.format(imports, ending), env=settings | quick_settings("jax"))
    assert (job.returncode, job.stdout.strip()) == (0, "[1.0, 0.0, 0.0, 1.0]"), job.stderr
    assert "Traceback" not in job.stderr
    return job.stderr


def test_a_program_whose_result_is_not_read_runs_before_the_end(mpiexec):
    run_to_the_end(mpiexec, "import jax, middleware as mw, middleware.jax as mj", "")


def test_a_program_runs_before_finalize_and_a_profile_has_all_its_calls(mpiexec, tmp_path):
    imports = "import middleware as mw; mw.barrier(); import jax, middleware.jax as mj"
    step = "lambda x, _: (mj.sendrecv(mj.allreduce(x), 1 - u.nodes.rank, 1 - u.nodes.rank), None)"
    loss = f"lambda x: jax.lax.scan({step}, x, length=5)[0].sum()"
    ending, trace = f"jax.jit(jax.grad({loss}))(jax.numpy.ones(3)); MPI.Finalize()", tmp_path / "trace.json"
    table = run_to_the_end(mpiexec, imports, ending, MIDDLEWARE_TRACE=str(trace))
    events = [each for each in json.loads(trace.read_text())["traceEvents"] if each["ph"] == "X"]
    found = Counter((each["name"], each["args"]["bytes"]) for each in events)
    assert found["reflect", 8] == 2 * 2, found
    for call in "allreduce", "sendrecv":
        assert found[call, 12] == found[f"reverse of {call}", 12] == 2 * 5, found
        assert f"\nreverse of {call} " in table


ONLY_IN_JAX = """import jax, middleware.jax as mj
total = lambda x: mj.allreduce(x).sum()
jax.grad(total)(jax.numpy.ones(3))
"""
COMPILED_IN_TORCH = """import torch, middleware.torch as mt
total = torch.compile(lambda x: mt.allreduce(x).sum(), backend="aot_eager")
total(torch.ones(3, requires_grad=True)).backward()
"""


@pytest.mark.parametrize("framework", ["jax", "torch"])
def test_a_program_that_uses_only_a_framework_has_a_profile_with_its_lines(mpiexec, framework):
    require(framework)
    program = {"jax": ONLY_IN_JAX, "torch": COMPILED_IN_TORCH}[framework]
    job = mpiexec(1, "-c", program, env={"MIDDLEWARE_PROFILE": "1"}, timeout=300)
    assert re.search(r"reverse of allreduce +(<string>:3|\(compiled\)) ", job.stderr), job.stderr
