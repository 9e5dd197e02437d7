"""Random assignments `target[key] = source[key]` that NumPy accepts."""

import numpy as np


def random_slice(rng, size, length):
    """Any slice that picks `length` of `size` indices."""
    if length == 0:
        return slice(size + 1, None)
    step = int(rng.integers(1, (size - 1) // (length - 1) + 1)) if length > 1 else int(rng.integers(1, 4))
    span = (length - 1) * step
    low = int(rng.integers(size - span))
    if rng.random() < 0.3:
        return slice(low + span, low - 1 if low else None, -step)
    return slice(low - size * int(rng.integers(2)), low + span + 1, step)


def random_keys(rng, target_shape, source_shape):
    """Two keys whose sections broadcast, with dropped, new and stretched axes among them."""
    most = min(len(target_shape), len(source_shape))
    paired = most if rng.random() < 0.7 else int(rng.integers(most + 1))
    takers, givers = (sorted(rng.permutation(len(shape))[:paired]) for shape in (target_shape, source_shape))
    target, source = (
        [int(rng.integers(-size, size)) for size in shape] for shape in (target_shape, source_shape)
    )
    for taker, giver in zip(takers, givers, strict=True):
        room = min(target_shape[taker], source_shape[giver])
        length = room if rng.random() < 0.6 else int(rng.integers(rng.random() > 0.1, room + 1))
        target[taker] = random_slice(rng, target_shape[taker], length)
        source[giver] = random_slice(rng, source_shape[giver], 1 if rng.random() < 0.1 else length)
    for axis in range(takers[0] if takers else len(target_shape)):
        if rng.random() < 0.5:
            target[axis] = slice(None)
    if rng.random() < 0.1:
        source.insert(0, None)
    return (*target, ...), (*source, ...)


def numbered(shape, first=0):
    return np.arange(first, first + np.prod(shape), dtype=float).reshape(shape)
