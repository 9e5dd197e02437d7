"""A pytest plugin and assertions for MPI programs. Importing this does not start MPI."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from ..arrays.array import Array

__all__ = ["assert_array_equal"]

# For `-p middleware.testing`. Naming the plugin here keeps pytest out of a plain import.
pytest_plugins = ["middleware.testing.plugin"]


def assert_array_equal(actual: "Array", expected: "ArrayLike", *, rtol: float = 0, atol: float = 0) -> None:
    """Raise AssertionError on every rank, naming the first wrong global index, unless the owned cells match.

    NaN equals NaN. Collective over the array's nodes; on other ranks it does nothing.

    Parameters
    ----------
    actual : Array
        The array to check. Its shadows are ignored.
    expected : array_like
        The whole array, given on every rank, or a scalar.
    rtol, atol : float
        The relative and the absolute tolerance, which work as in `np.isclose`.

    Examples
    --------
    >>> from middleware.testing import assert_array_equal
    >>> u = mw.zeros(8)
    >>> u.local = u.indices()[0] / 10
    >>> assert_array_equal(u, 0.1 * np.arange(8), rtol=1e-12)
    """
    __tracebackhide__ = True
    from .assertions import compare

    if complaint := compare(actual, expected, rtol, atol):
        raise AssertionError(complaint)
