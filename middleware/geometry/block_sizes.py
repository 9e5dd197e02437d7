"""Works out what each node owns along an axis whose padded blocks stop at the global ends."""

from collections.abc import Sequence


def owned_sizes(extents: Sequence[int], lo: int, hi: int) -> list[list[int]]:
    """The block sizes that give these padded `extents`: one list if they tell, else none or two."""
    last = len(extents) - 1
    plain = [extent - lo * (k > 0) - hi * (k < last) for k, extent in enumerate(extents)]
    if not last or (min(plain) >= 0 and min(plain[0], plain[-1]) >= max(lo, hi)):
        return [plain]
    # Near a thin end, the shadows of several nodes are cut short.
    sizes = range(max(extents), sum(extents) + 1)
    fewest, most = sum(plain), sum(plain) + len(extents) * (lo + hi)
    return [each for size in sizes if fewest <= size <= most for each in _of_size(extents, lo, hi, size)][:2]


def _of_size(extents: Sequence[int], lo: int, hi: int, size: int) -> list[list[int]]:
    ways: dict[int, list[list[int]]] = {0: [[]]}  # by where the next block starts, two at most
    for extent in extents:
        earlier, ways = ways, {}
        for start, found in earlier.items():
            reach = max(start - lo, 0) + extent
            stops = range(reach - hi, reach - hi + 1 if reach < size else size + 1 if reach == size else 0)
            for stop in (each for each in stops if each >= start):
                ways[stop] = [*ways.get(stop, ()), *([*way, stop - start] for way in found)][:2]
    return ways.get(size, [])
