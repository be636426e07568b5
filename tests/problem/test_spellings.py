"""However a product is spelled, the recognised problem computes what NumPy does."""

import numpy as np
import pytest
from interpreter import run
from programs import SPELLINGS, arguments

TOLERANCES = {"float16": 4e-3, "bfloat16": 3e-2}


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("name", SPELLINGS)
def test_spelling(name, dtype):
    func = SPELLINGS[name].build(dtype)
    args = arguments(func)
    expected = SPELLINGS[name].expected(args)
    run(func, args)
    for actual, wanted in zip(args[-len(expected) :], expected, strict=True):
        tolerance = TOLERANCES[dtype]
        np.testing.assert_allclose(actual.astype(np.float64), wanted, tolerance, tolerance)
