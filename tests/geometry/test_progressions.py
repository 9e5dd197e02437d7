import random
from itertools import product

import pytest

from middleware.geometry.progressions import Comb, find_parts, intersect


def holds(comb, k):
    x = comb.start + comb.step * k
    return 0 <= (x % comb.period if comb.period else x) < comb.width


def stored_at(comb, k):
    x = comb.start + comb.step * k
    return x // comb.period * comb.width + x % comb.period if comb.period else x


def random_comb(rng):
    step = rng.choice([1, 1, -1, 0, rng.randint(-5, 5), rng.randint(-90, 90)])
    if rng.random() < 0.25:
        return Comb(rng.randint(-200, 200), step, rng.randint(0, 400))
    width = rng.choice([1, 2, 3, rng.randint(1, 40)])
    return Comb(rng.randint(-99, 99), step, width, width * rng.randint(1, 5))


def test_nests_hold_each_common_position_once_and_are_affine_in_storage():
    rng = random.Random(1)
    for _ in range(2000):
        combs = [random_comb(rng) for _ in range(rng.randint(1, 2))]
        length = rng.choice([rng.randint(0, 12), rng.randint(0, 500)])
        found = []
        for nest in intersect(combs, length):
            assert all(count > 0 for _, count in nest.loops)
            found += [k for run in nest.runs() for k in run]
            for comb in combs:
                origin = stored_at(comb, nest.first)
                steps = [stored_at(comb, nest.first + stride) - origin for stride, _ in nest.loops]
                for turns in product(*({0, count // 2, count - 1} for _, count in nest.loops)):
                    k = nest.first + sum(t * stride for t, (stride, _) in zip(turns, nest.loops, strict=True))
                    assert stored_at(comb, k) == origin + sum(
                        t * s for t, s in zip(turns, steps, strict=True)
                    )
        assert sorted(found) == [k for k in range(length) if all(holds(c, k) for c in combs)], (combs, length)


@pytest.mark.parametrize(
    ("combs", "most"),
    [
        ([Comb(-5, 1, 10**11), Comb(0, 1, 1, 4)], 1),
        ([Comb(-5, 1, 10**11), Comb(0, 1, 64, 256)], 3),
        ([Comb(0, 1, 1, 10**6), Comb(0, 1, 1, 10**6 - 1)], 1),
        ([Comb(0, 1, 1, 2), Comb(0, 1, 10**6 + 1, 2 * 10**6 + 2)], 4),
        ([Comb(0, 1, 1000, 2000), Comb(0, 1, 10**9, 2 * 10**9)], 3),
        ([Comb(0, -1, 10**6, 4 * 10**6), Comb(7, 1, 10**6, 4 * 10**6)], 4),
        ([Comb(0, 1, 100, 200), Comb(0, 1, 101, 202)], 203),
        ([Comb(0, 1_236_067, 10**6, 2 * 10**6)], 3000),
    ],
)
def test_few_nests_cover_a_trillion_positions(combs, most):
    assert 0 < len(list(intersect(combs, 10**12))) <= most


def test_parts_are_found_without_visiting_the_others():
    asked = []

    def touches(parts):
        asked.append(parts)
        return any(part in parts for part in (0, 77, 999_999))

    assert list(find_parts(range(10**6), touches)) == [0, 77, 999_999]
    assert len(asked) < 130
