"""Makes Hypothesis try the same examples on every rank."""

import functools
import inspect
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import pytest

from .markers import rank_counts
from .meeting import Meetings, Note
from .outcome import name_ranks


@contextmanager
def same_examples(item: pytest.Item, seed: int, meetings: Meetings) -> Iterator[None]:
    """For the time of a test's call, if the project uses Hypothesis."""
    hypothesis, test = sys.modules.get("hypothesis"), getattr(item, "function", None)
    if hypothesis is None or not hasattr(hypothesis, "core") or meetings.size == 1:
        yield
        return
    with pytest.MonkeyPatch.context() as patch:
        if hypothesis.core.global_force_seed is None:
            # As --hypothesis-seed does. This also turns off the database, which the ranks would race for.
            patch.setattr(hypothesis.core, "global_force_seed", seed)
            warnings.filterwarnings("ignore", f"The --hypothesis-seed={seed} option has no effect")
            if getattr(test, "is_hypothesis_test", False) and meetings.rank == 0:
                item.add_report_section("call", "seed", f"--hypothesis-seed={seed}")
        if rank_counts(item) and hasattr(test, "hypothesis") and not item.get_closest_marker("xfail"):
            _shrink_together(test, hypothesis, patch, meetings)
        yield


def _shrink_together(test: Any, hypothesis: Any, patch: pytest.MonkeyPatch, meetings: Meetings) -> None:
    """The next example depends on how the last one went, so that must not differ between ranks."""
    settings = test._hypothesis_internal_use_settings
    untimed = hypothesis.settings(
        settings,
        deadline=None,
        suppress_health_check={*settings.suppress_health_check, hypothesis.HealthCheck.too_slow},
    )
    patch.setattr(test, "_hypothesis_internal_use_settings", untimed)
    body = test.hypothesis.inner_test
    if not inspect.iscoroutinefunction(body):
        rejection = hypothesis.errors.UnsatisfiedAssumption
        patch.setattr(test.hypothesis, "inner_test", _failing_together(body, rejection, meetings))


def _failing_together(body: Any, rejection: type[Exception], meetings: Meetings) -> Callable[..., Any]:
    @functools.wraps(body)
    def run_example(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        result, error, text = None, None, ""
        try:
            result = body(*args, **kwargs)
        except rejection:
            raise
        except (Exception, pytest.fail.Exception) as caught:
            error, text = caught, traceback.format_exc()
        note = Note("example", text, text and f"failed an example:\n{text}", text, is_optional=True)
        texts = meetings.meet(note)
        failures = {rank: one for rank, one in texts.items() if one}
        if error is not None and failures == texts:
            raise error
        if failures:  # from one line, since Hypothesis tells failures apart by where they are raised
            raise AssertionError(f"the example failed on {name_ranks(failures)}:\n{failures[min(failures)]}")
        return result

    return run_example
