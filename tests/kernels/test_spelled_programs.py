"""Each way of spelling a product, with its epilogue, becomes one right kernel."""

import math

import numpy as np
import pytest
from machines import GPU, SIMULATOR, on_each_machine, poison, product_of
from programs import SPELLINGS, arguments, matmul
from tvm import tirx

import tvm_tirx

# These programs round their intermediate values to 16 bits, and the reference does not.
TOLERANCES = {"float16": 4e-3, "bfloat16": 3e-2}
READ_THEIR_OUTPUT = {"added_to_the_output", "alpha_and_beta"}
# One of each kind of epilogue and view. The recogniser's tests show the rest to be like these.
SIMULATED = [
    "alpha_and_beta",
    "relax_broadcast_batches",
    "relax_linear_and_gelu",
    "row_scale_and_causal_mask",
    "slices_at_an_offset",
    "swiglu",
    "symbolic_sizes_and_stride",
    "topi_dense_with_bias_and_residual",
    "two_outputs",
    "two_products_in_one_loop",
]


def check_spelling(machine, name, dtype):
    func = SPELLINGS[name].build(dtype)
    assert tvm_tirx.explain(func, machine.arch).fallback_reason is None
    args = arguments(func)
    expected = SPELLINGS[name].expected(args)
    outputs = args[-len(expected) :]
    for output, wanted in zip(outputs, expected, strict=True):
        if name not in READ_THEIR_OUTPUT:
            # Whatever the program leaves alone must keep its value.
            untouched = output.astype(np.float64) == wanted
            kept = output[untouched]
            poison(output)
            output[untouched] = kept
    machine.run(func, args)
    for output, wanted in zip(outputs, expected, strict=True):
        tolerance = TOLERANCES[dtype]
        np.testing.assert_allclose(output.astype(np.float64), wanted, tolerance, tolerance)


@pytest.mark.parametrize("name", SIMULATED)
def test_in_the_simulator(name):
    check_spelling(SIMULATOR, name, "float16")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("name", SPELLINGS)
def test_on_the_gpu(name, dtype):
    check_spelling(GPU, name, dtype)


@pytest.mark.parametrize("name", SPELLINGS)
def test_assembles_for_hopper(name):
    report = tvm_tirx.explain(SPELLINGS[name].build("bfloat16"), "sm_90a")
    assert "wgmma.mma_async" in report.ptx
    assert report.cubin.startswith(b"\x7fELF")


@on_each_machine
def test_functions_in_the_epilogue(machine):
    """The simulator has formulas of ours for these, and a GPU has CUDA's."""

    def epilogue(x):
        root = tirx.sqrt(tirx.exp2(tirx.tanh(x)))
        return root + tirx.erf(x) + tirx.ceil(tirx.floor(x * x + 0.5) / 3)

    func = matmul(128, 16, 16, "float16", "float32", epilogue=epilogue)
    a, b, c = args = [np.round(arg * 8) / 8 for arg in arguments(func)]  # so the sums are exact
    poison(c)
    machine.run(func, args)
    x = product_of(a, b)
    steps = np.ceil(np.floor(x * x + 0.5) / 3)
    expected = np.sqrt(2 ** np.tanh(x)) + np.vectorize(math.erf)(x) + steps
    np.testing.assert_allclose(c, expected, rtol=1e-6, atol=1e-6)
