import threading
from concurrent.futures import Future, ThreadPoolExecutor

import pytest
from mpi4py import MPI

import middleware as mw
from support.requests import EMPTY, envelope, raises_mpi, used_status

pytestmark = pytest.mark.mpi_ranks(1)


def logged(kind, log):
    def query(status, name, end):
        log.append(f"query {name}{end}")
        status.source, status.tag, status.count, status.cancelled = 1, 2, 3, True

    return kind.Start(
        query,
        lambda name, end: log.append(f"free {name}{end}"),
        lambda done, name, end: log.append(f"cancel {done}"),
        args=("a",),
        kwargs={"end": "."},
    )


@pytest.mark.parametrize(
    ("calls", "expected"),
    [
        ("Test Get_status Complete Wait Wait", ["query a.", "free a."]),
        ("Complete Get_status Get_status Test", ["query a."] * 3 + ["free a."]),
        ("Cancel Test Complete Cancel Wait", ["cancel False", "cancel True", "query a.", "free a."]),
        ("Complete Free", ["free a."]),
        ("Free Wait", []),
        ("Free Complete", ["free a."]),
    ],
)
def test_callbacks_run_in_the_order_of_the_standard(calls, expected):
    request = logged(mw.Grequest, log := [])
    for call in calls.split():
        getattr(request, call)()
    assert log == expected and request == MPI.REQUEST_NULL
    if "Complete" not in calls:
        request.Complete()
    assert mw.Request().Test() and log.count("free a.") == 1


def test_the_status_is_what_query_makes_it():
    for request, expected in (logged(mw.Grequest, []), (1, 2, 3)), (mw.Grequest.Start(), EMPTY):
        request.Complete()
        request.Wait(status := used_status())
        assert envelope(status) == expected and status.cancelled == (expected != EMPTY)


def test_misuse_raises():
    request = mw.Grequest.Start()
    request.Complete()
    for _ in range(2):
        with raises_mpi(MPI.ERR_REQUEST, "twice"):
            request.Complete()
        request.Wait()
    with raises_mpi(MPI.ERR_REQUEST, "null"):
        mw.Grequest().Complete()
    with pytest.raises(TypeError, match="poll_fn=3"):
        mw.Grequest.Start(poll_fn=3)


def test_another_thread_may_complete():
    request = mw.Grequest.Start()
    threading.Timer(0.02, request.complete, ["done"]).start()
    assert request.wait() == "done"


def fail(*_):
    raise ValueError(42)


@pytest.mark.parametrize("name", ["query_fn", "free_fn", "poll_fn", "wait_fn"])
@pytest.mark.parametrize("in_a_list", [False, True])
def test_the_exception_of_a_callback_reaches_the_waiter(name, in_a_list):
    frees = []

    def free():
        frees.append(1)
        if name == "free_fn":
            fail()

    request = mw.Grequest.Start(**{name: fail} | {"free_fn": free})
    if name in ("query_fn", "free_fn"):
        request.Complete()
    assert mw.Request().Test()  # an unrelated test is not the waiter
    with raises_mpi(MPI.ERR_IN_STATUS if in_a_list else MPI.ERR_OTHER, f"{name} raised ValueError") as caught:
        mw.Request.Waitall([request]) if in_a_list else request.Wait()
    assert caught.value.__cause__.args == (42,) and frees == [1] and not request


def test_other_calls_raise_for_their_callbacks():
    request = mw.Grequest.Start(query_fn=fail, free_fn=fail, cancel_fn=fail)
    with raises_mpi(MPI.ERR_OTHER, "cancel_fn"):
        request.Cancel()
    request.Complete()
    with raises_mpi(MPI.ERR_OTHER, "query_fn"):
        request.Get_status()
    with raises_mpi(MPI.ERR_OTHER, "free_fn"):
        request.Wait()
    request = mw.Grequest.Start(free_fn=fail)
    request.Free()
    with raises_mpi(MPI.ERR_OTHER, "free_fn"):
        request.Complete()


class Countdown(mw.Grequest):
    def __init__(self, polls):
        self.polls = polls

    def poll_fn(self):
        self.polls -= 1
        if not self.polls:
            self.complete("liftoff")

    def query_fn(self, status):
        status.tag = 9


def test_any_wait_polls_every_request():
    watched, waited = Countdown.Start(polls=5), Countdown.Start(polls=50)
    assert mw.Request.waitall([waited], statuses := []) == ["liftoff"] and statuses[0].tag == 9
    assert isinstance(watched, Countdown) and watched.polls == 0 and watched.Test()


def batch_class(batches, style):
    def wait_fn(requests, timeout):
        batches.append((len(requests), timeout))
        for request in requests:
            request.Complete()

    method = {
        "static": staticmethod(wait_fn),
        "class": classmethod(lambda cls, requests, timeout: wait_fn(requests, timeout)),
        "instance": lambda self, requests, timeout: wait_fn(requests, timeout),
        "plain": wait_fn,
    }[style]
    return type("Batched", (mw.Grequest,), {"wait_fn": method})


def by_async_id(requests):
    mw.join_async(1, *requests)
    mw.wait_async(1)


@pytest.mark.parametrize("style", ["static", "class", "instance", "plain"])
@pytest.mark.parametrize("wait", [mw.Request.Waitall, by_async_id, lambda each: mw.when_all(each).Wait()])
def test_the_wait_of_a_class_is_called_once_for_a_batch(style, wait):
    batches = []
    first, second = batch_class(batches, style), batch_class(batches, style)
    requests = [kind.Start() for kind in (first, second, first, first, second)]
    assert not mw.Request.Testall(requests) and not batches
    wait([*requests, MPI.COMM_SELF.Ibarrier()])
    assert [length for length, _ in batches] == [3, 2] and not any(requests)


def test_waitany_never_lets_a_wait_function_block():
    request = batch_class(batches := [], "static").Start()
    assert mw.Request.Waitany([request]) == 0 and batches == [(1, 0.0)]


def test_a_wait_function_that_returns_early_is_called_again_and_others_advance():
    other = Countdown.Start(polls=3)
    request = mw.Grequest.Start(wait_fn=lambda batch, timeout: other.polls or batch[0].Complete())
    assert request.Wait() and other.Test()


def test_a_future_gives_its_result_or_its_exception():
    with ThreadPoolExecutor(1) as pool:
        good, bad = (mw.Grequest.from_future(pool.submit(int, text)) for text in ("12", "x"))
        assert good.wait() == 12
        with raises_mpi(MPI.ERR_OTHER, "future raised ValueError") as caught:
            bad.Wait()
    assert isinstance(caught.value.__cause__, ValueError)


@pytest.mark.parametrize("running", [False, True])
def test_cancel_reaches_the_future(running):
    future = Future()
    request = mw.Grequest.from_future(future)
    if running:
        future.set_running_or_notify_cancel()
    request.Cancel()
    if running:
        assert not request.Test()
        future.set_result(None)
    assert request.Wait(status := MPI.Status()) and status.cancelled != running
