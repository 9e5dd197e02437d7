"""Cutting a block into the cells whose stencil needs no shadow, and the rest."""

from collections.abc import Sequence

Slices = tuple[slice, ...]


def inner_box(shape: Sequence[int], reach: Sequence[tuple[int, int]]) -> Slices:
    starts = [min(lo, size) for size, (lo, _) in zip(shape, reach, strict=True)]
    return tuple(
        slice(start, max(size - hi, start)) for start, size, (_, hi) in zip(starts, shape, reach, strict=True)
    )


def boundary_boxes(shape: Sequence[int], inner: Slices) -> list[Slices]:
    """Disjoint boxes, none empty, that hold every cell outside `inner`."""
    whole = tuple(slice(0, size) for size in shape)
    boxes = [
        (*inner[:k], side, *whole[k + 1 :])
        for k, size in enumerate(shape)
        for side in (slice(0, inner[k].start), slice(inner[k].stop, size))
    ]
    return [box for box in boxes if all(side.start < side.stop for side in box)]
