import os
from pathlib import Path


def test_calls_after_finalize_raise(mpiexec, tmp_path):
    support = {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.getenv("PYTHONPATH")]))
    }
    done = mpiexec(2, Path(__file__).with_name("finalized_job.py"), cwd=tmp_path, env=support)
    assert done.returncode == 0, f"{done.stdout.splitlines()[-2:]}\n{done.stderr}"
