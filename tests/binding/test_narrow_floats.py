"""The kernels for floats of 16 bits against NumPy, with every value on either side."""

from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

from middleware.binding import _core
from middleware.binding.programs import Operation, Step, build_program, numpy_program
from middleware.geometry.cells import Cells


@pytest.mark.parametrize("dtype", [np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)], ids=str)
@pytest.mark.parametrize("weights", [(1, 1), (2, -1), (-7, 3)])
def test_sums_round_as_in_numpy(dtype, weights):
    every, rng = np.arange(1 << 16, dtype=np.uint16), np.random.default_rng(0)
    near = every ^ rng.integers(1 << 12, size=every.size, dtype=np.uint16)
    target = np.tile(every, 3).view(dtype)
    source = np.concatenate([rng.permutation(every), near, near ^ 0x8000]).view(dtype)
    steps = [Step(*(Cells(k, dtype, 0, target.shape, (2,)) for k in range(2)), Operation.ADD, weights)]
    program, expected = build_program(steps), target.copy()
    assert isinstance(program, _core.Program)
    program(bytearray(), _core.Work((target, source), 0, 1))
    numpy_program(steps)(b"", SimpleNamespace(arrays=(expected, source)))
    with np.errstate(invalid="ignore"):
        is_nan = np.isnan(expected)
        np.testing.assert_array_equal(np.isnan(target), is_nan)
    np.testing.assert_array_equal(target.view(np.uint16)[~is_nan], expected.view(np.uint16)[~is_nan])
