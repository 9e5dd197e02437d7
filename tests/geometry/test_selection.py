import numpy as np
import pytest

from middleware.geometry.selection import Selection, as_slice, pair_axes

WHOLE = Selection.whole((4, 5, 6))


@pytest.mark.parametrize(
    "keys",
    [
        [np.s_[...]],
        [()],
        [np.s_[-1, ..., ::-2]],
        [np.s_[1:99, None, np.int64(2)]],
        [np.s_[3:1], np.s_[:, 0]],
        [np.s_[::-1, None, 1:], np.s_[1::2, 0, -2]],
    ],
)
def test_subscripts_select_what_numpy_does(keys):
    values = np.arange(120).reshape(4, 5, 6)
    selection, expected = WHOLE, values
    for key in keys:
        selection, expected = selection.narrowed(key), expected[key]
    assert selection.shape == expected.shape
    assert values[tuple(map(as_slice, selection.indices))].ravel().tolist() == expected.ravel().tolist()


@pytest.mark.parametrize(
    ("key", "error", "words"),
    [
        (4, IndexError, "out of bounds for axis 0"),
        ((0, -6), IndexError, "out of bounds for axis 1"),
        ((0, 0, 0, 0), IndexError, "too many"),
        ((..., 0, ...), IndexError, "ellips"),
        ([0, 1], TypeError, "not supported"),
        (np.array([1]), TypeError, "not supported"),
        (True, TypeError, "not supported"),
        (1.0, TypeError, "not supported"),
        (np.s_[::0], ValueError, "zero"),
    ],
)
def test_bad_subscripts_are_refused(key, error, words):
    with pytest.raises(error, match=words):
        WHOLE.narrowed(key)


@pytest.mark.parametrize("shape", [(5, 4), (20,), (4,), (2, 4, 5), (0,)])
def test_shapes_that_do_not_broadcast_are_refused(shape):
    with pytest.raises(ValueError, match=r"does not fit target of shape \(4, 5\)"):
        pair_axes(Selection.whole((4, 5)), Selection.whole(shape))
