from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "particles.py"


def test_a_restart_at_another_rank_count_matches_the_serial_run(mpiexec, tmp_path):
    for ranks, options, told in [(4, [], "0 to 10"), (3, ["--steps=20", "--restart"], "10 to 20")]:
        done = mpiexec(ranks, EXAMPLE, *options, cwd=tmp_path)
        assert done.returncode == 0, done.stdout + done.stderr
        assert f"Steps {told}" in done.stdout
        assert "total mass 4000.000" in done.stdout
        assert "matches the serial solution" in done.stdout
