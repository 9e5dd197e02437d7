from pathlib import Path


def test_every_checkpoint_holds_the_right_block(mpiexec):
    done = mpiexec(2, Path(__file__).parents[2] / "examples" / "background_write.py")
    assert done.returncode == 0, done.stderr
    assert "2 ranks each wrote 6 checkpoints" in done.stdout
