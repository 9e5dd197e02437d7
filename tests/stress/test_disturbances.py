"""What real programs do around the library: fork, lag, use threads and signals, meet limits, and exit."""

from pathlib import Path

import pytest


@pytest.fixture
def job(mpiexec):
    def run(*arguments, shared="1"):
        env = {"MIDDLEWARE_CHECK": "0", "MIDDLEWARE_SHARED_MEMORY": shared}
        return mpiexec(2, Path(__file__).with_name("disturbed.py"), *arguments, env=env)

    return run


@pytest.mark.parametrize(
    "scenario",
    [
        "a_child_frees_garbage",
        "a_child_reads_but_cannot_communicate",
        "after_finalize",
        "a_sender_with_a_slow_root",
        "a_receiver_that_has_started_holds_nobody_up",
        "a_python_operator_in_another_thread",
        "reports_beside_a_growing_tuple",
        "mailboxes_share_a_quarter_of_the_address_space",
    ],
)
def test_the_job_ends_well(job, scenario):
    result = job(scenario)
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr


def test_async_collectives_of_unequal_sizes_stay_inside_their_arrays(job):
    result = job("unequal_async_collectives")
    assert result.stdout.count("intact") == 2, result.stderr


@pytest.mark.parametrize("shared", "10")
def test_a_wait_for_a_rank_that_has_exited_raises(job, shared):
    result = job("waits_for_a_rank_that_has_exited", shared=shared)
    assert result.returncode != 0 and "told" in result.stdout, result.stderr
    assert "reflect of array 0 (4 x 5 float64) waiting for rank 1: rank 1 exited" in result.stderr


def test_a_rank_that_exits_early_says_so_if_it_is_kept_waiting(job):
    result = job("exits_before_a_plain_call")
    assert result.returncode == 0 and result.stderr.count("middleware: ") == 1, result.stderr
    assert "rank 1: left by sys.exit" in result.stderr


@pytest.mark.parametrize(
    "arguments",
    ["times_out_in_its_own_exit_hook", "times_out_in_our_exit_hook", "times_out_in_our_exit_hook finalize"],
)
def test_a_timeout_at_exit_fails_the_job(job, arguments):
    result = job(*arguments.split())
    assert result.returncode != 0 and "TimeoutError" in result.stderr, result.stderr


def test_an_unrelated_error_in_an_exit_hook_loses_no_message(job):
    result = job("an_exit_hook_fails_for_reasons_of_its_own")
    assert result.returncode == 0 and "KeyError: 'its own'" in result.stderr, result.stderr
