"""Which tests of different ranks run in one step."""

import random

import pytest

from pytest_middleware.pairing import Entry, pair


def paired(*by_rank):
    lists = [names.split() for names in by_rank]
    entries = [[Entry(name, name, ("",), ("", 0, ""), 1) for name in names] for names in lists]
    steps = pair(dict(enumerate(entries)))
    return [
        [names[step[rank]] if rank in step else "-" for step in steps] for rank, names in enumerate(lists)
    ]


@pytest.mark.parametrize(
    ("collected", "expected"),
    [
        (["a b", "b a"], ["a b", "a b"]),
        (["a a", "a a"], ["a a", "a a"]),
        (["f[0] f[1]", "f[1] f[2]"], ["f[0] f[1]", "f[1] f[2]"]),
        (["f[0] f[1] f[2]", "f[0] f[2]"], ["f[0] f[1] f[2]", "f[0] - f[2]"]),
        (["x a", "a y"], ["x a -", "- a y"]),
        (["a send b", "a receive b"], ["a send b", "a receive b"]),
        (["", "a b", "b c"], ["- - -", "a b -", "- b c"]),
    ],
)
def test_pairs(collected, expected):
    assert paired(*collected) == [names.split() for names in expected]


def test_every_test_runs_once():
    draw = random.Random(0)
    for _ in range(500):
        lists = [draw.choices(["a", "b", "c", "f[0]", "f[1]", "f[2]"], k=draw.randrange(7)) for _ in range(3)]
        for names, steps in zip(lists, paired(*map(" ".join, lists)), strict=True):
            assert sorted(name for name in steps if name != "-") == sorted(names)
