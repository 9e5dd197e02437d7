"""What `middleware.torch` and `middleware.jax` export, with ndarrays for tensors."""

from types import SimpleNamespace

import numpy as np

from middleware.adjoint.functions import Functions
from middleware.adjoint.maps import REVERSE
from middleware.adjoint.spelling import map_of


def ndarray_functions(maps=None):
    """Each call adds its map to the list `maps`. It takes no pytrees, and walls are constants."""

    def call(words, tensors):
        map = map_of(words, np.dtype)
        if maps is not None:
            maps.append(map)
        return map(tensors)[0]

    leaf = SimpleNamespace(unflatten=lambda leaves: leaves[0])
    framework = SimpleNamespace(
        is_tensor=lambda _: False, tensor=lambda _, x: x, flatten=lambda x: ([""], [x], leaf), call=call
    )
    return Functions(framework)


def reverse_of(map, adjoint):
    """By the last input."""
    return map.then(REVERSE)([adjoint])[0][-1]
