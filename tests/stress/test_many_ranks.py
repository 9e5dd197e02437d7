"""Collectives on more ranks than hear each other at once."""

from pathlib import Path

import pytest

PROGRAM = Path(__file__).parents[1] / "support" / "collectives.py"


@pytest.mark.parametrize("ranks", [9, 17, 32])
def test_every_rank_gets_the_same_bits(ranks, mpiexec):
    result = mpiexec(ranks, PROGRAM, timeout=200)
    assert result.returncode == 0 and result.stdout.count("right") == ranks, result.stderr
