"""The composite request, which chains the steps of a generator."""

import pytest
from mpi4py import MPI

import middleware as mw
from middleware.requests.composite import Composite, OwnWait, PersistentComposite
from support.requests import completed, raises_mpi

pytestmark = pytest.mark.mpi_ranks(1)


def test_the_steps_after_an_own_wait_run_only_at_that_wait(comm):
    child, log = mw.Grequest.Start(), []

    def steps():
        yield OwnWait([child])
        log.append(bool(child))
        yield child
        return "result"

    request = Composite(steps(), "test", driven=True)._launch()
    assert not request.Test()
    child.Complete()
    completed().Wait()
    assert not log
    assert request.wait() == "result" and log == [True] and not child


def test_the_error_of_a_request_is_raised_at_its_yield(comm):
    def steps():
        with raises_mpi(MPI.ERR_OTHER, "poll_fn"):
            yield mw.Grequest.Start(poll_fn=lambda _: 1 / 0)
        return "went on"

    assert Composite(steps(), "test")._launch().wait() == "went on"


def test_a_persistent_one_makes_new_steps_at_each_start(comm):
    log, unfinished = [], set()

    def steps():
        log.append("start")
        yield OwnWait()
        log.append("wait")

    with PersistentComposite(steps, "test", lambda: log.append("free"), unfinished=unfinished) as request:
        for _ in range(2):
            request.Start()
            assert log[-1] == "start" and unfinished == {request}
            request.Wait()
            assert not unfinished
    assert log == ["start", "wait", "start", "wait", "free"]
