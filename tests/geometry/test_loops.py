from itertools import product

import numpy as np
import pytest

from middleware.geometry.distributions import Cyclic
from middleware.geometry.grid import Grid
from middleware.geometry.layout import Layout
from middleware.geometry.loops import Iterations
from support.assignments import random_slice
from support.layouts import random_case


def line(dist, size=10, shadow=0):
    return Layout.distribute(size, [dist], Grid.of(4)).with_shadow(shadow)


def parts(layout, *entries, **options):
    return [list(Iterations(layout, (rank,), entries, **options)) for rank in range(4)]


def test_ranks_run_the_iterations_they_own_in_order():
    assert parts(line("block"), range(1, 9, 2)) == [[1], [3, 5], [7], []]
    assert parts(line(Cyclic(2)), range(9, -1, -1)) == [[9, 8, 1, 0], [3, 2], [5, 4], [7, 6]]
    assert parts(line("block"), range(-1, 5), offset=2) == [[-1, 0], [1, 2, 3], [4], []]
    assert list(Iterations(line("block"), None, (), expand=1)) == []


def test_expand_and_margin():
    block, inner = line("block", 12), range(1, 11)
    assert parts(block, inner, expand=(1, 0)) == [[1, 2], [2, 3, 4, 5], [5, 6, 7, 8], [8, 9, 10]]
    assert parts(block, inner, expand=2, unbound=True)[0] == [-1, 0, 1, 2, 3, 4]
    assert parts(block, inner, expand=-1) == [[], [4], [7], []]
    assert parts(block, inner, margin=-1) == [[1, 2], [3, 5], [6, 8], [9, 10]]
    assert parts(block, inner, margin=1) == [[3], [2, 6], [5, 9], [8]]


def widened(mine, indices, width):
    """The loop's indices within `width` of the stretch that is both mine and inside the loop."""
    if width == (0, 0):
        return [i for i in indices if i in mine]
    held = [i for i in mine if indices and min(indices) <= i <= max(indices)]
    return [i for i in indices if held and held[0] - width[0] <= i <= held[-1] + width[1]]


def test_random_loops_equal_a_filtered_serial_loop():
    rng = np.random.default_rng(2)
    for _ in range(250):
        case = random_case(rng, 4)
        layout = case.layout()
        cuts = [random_slice(rng, n, int(rng.integers(n // 2, n + 1))) for n in case.shape]
        ranges = [range(n)[cut] for n, cut in zip(case.shape, cuts, strict=True)]
        widths = [tuple(rng.integers(-2, 3, 2).tolist()) if a.contiguous else (0, 0) for a in layout.axes]
        for node in range(4):
            coords, owned = layout.grid.coords_of(node), case.owned(node)
            plain = set(product(*map(widened, owned, ranges, [(0, 0)] * layout.ndim)))
            wide = set(product(*map(widened, owned, ranges, widths)))
            for options, cells in (
                ({}, plain),
                ({"expand": widths}, wide),
                ({"margin": widths}, plain ^ wide),
            ):
                loop = Iterations(layout, coords, cuts, **options)
                expected = [index for index in product(*ranges) if index in cells]
                assert [i if layout.ndim > 1 else (i,) for i in loop] == expected
                assert len(loop) == len(expected)
                assert sorted(i for box in loop.boxes for i in product(*box.indices)) == sorted(cells)
            for box in Iterations(layout, coords, cuts).boxes:
                for run, cut, mine, width, size in zip(
                    box.indices, box.at(), owned, case.shadow, case.shape, strict=True
                ):
                    stored = np.arange(size) if width == "full" else np.pad(mine, width, constant_values=-1)
                    assert stored[cut].tolist() == list(run)


def test_axes_without_a_range_give_no_variable():
    layout = Layout.distribute((4, 8), ("block", Cyclic(2)), Grid.of(2, 2))
    assert list(Iterations(layout, (1, 0), [range(4)])) == [2, 3]
    assert list(Iterations(layout, (1, 0), [None, range(8)])) == [0, 1, 4, 5]
    assert [list(Iterations(layout, (0, k), [range(4), 2])) for k in (0, 1)] == [[], [0, 1]]


def test_shifted_boxes_stay_inside_the_padded_array():
    (box,) = Iterations(line("block", 12, shadow=1), (1,), ()).boxes
    assert (box.at(-1), box.at(1)) == ((slice(0, 3, 1),), (slice(2, 5, 1),))
    with pytest.raises(IndexError, match="wider shadow"):
        box.at(-2)
    with pytest.raises(ValueError, match="cyclic"):
        Iterations(line("cyclic"), (1,), ()).boxes[0].at(1)


@pytest.mark.parametrize(
    ("dist", "entries", "options", "error"),
    [
        ("block", [range(11)], {}, IndexError),
        ("block", [range(10)], {"offset": 1}, IndexError),
        ("block", [range(2), range(2)], {}, IndexError),
        ("block", [[1, 2]], {}, TypeError),
        ("block", [], {"expand": 1, "margin": 1}, ValueError),
        ("block", [], {"expand": 0.5}, TypeError),
        ("cyclic", [], {"expand": 1}, ValueError),
    ],
)
def test_bad_loops_are_refused(dist, entries, options, error):
    with pytest.raises(error):
        Iterations(line(dist), (0,), entries, **options)
