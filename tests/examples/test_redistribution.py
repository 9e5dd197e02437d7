from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("script", "size", "words"),
    [("fft.py", "--size=5", "from np.fft.fftn"), ("multigrid.py", "--levels=3", "from the direct solution")],
)
def test_the_example_agrees_with_its_serial_result(mpiexec, script, size, words):
    done = mpiexec(4, EXAMPLES / script, size)
    assert done.returncode == 0, done.stderr
    assert words in done.stdout
