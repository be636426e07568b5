"""What the examples share."""

import numpy as np
import tvm

import tvm_tirx

_RNG = np.random.default_rng(0)


def random(*shape: int) -> np.ndarray:
    return _RNG.standard_normal(shape).astype("float16")


def run(func: tvm.tirx.PrimFunc, *inputs: np.ndarray) -> list[np.ndarray]:
    """Prints the report, and runs on the GPU or else on the CPU. Returns every argument.

    Each parameter after the inputs is an output, and starts poisoned.
    """
    print(tvm_tirx.explain(func, "sm_90a"))
    device, target = (tvm.cuda(), "cuda") if tvm.cuda().exist else (tvm.cpu(), "llvm")
    outputs = [
        np.full([int(n) for n in x.shape], np.nan if "float" in x.dtype else -1, str(x.dtype))
        for x in func.params[len(inputs) :]
    ]
    tensors = [tvm.runtime.tensor(array, device) for array in (*inputs, *outputs)]
    tvm.compile(func, target, tir_pipeline="tvm_tirx")(*tensors)
    return [tensor.numpy() for tensor in tensors]


def compare(actual: np.ndarray, expected: np.ndarray, atol: float = 1e-3) -> None:
    """Allows one rounding to float16, and `atol` for the steps before it."""
    np.testing.assert_allclose(actual, expected, rtol=2**-11, atol=atol)
    print(f"All {expected.size} elements match NumPy.")


def check(
    func: tvm.tirx.PrimFunc, inputs: list[np.ndarray], expected: np.ndarray, atol: float = 1e-3
) -> None:
    """Runs a function of one output, and compares that with `expected`."""
    compare(run(func, *inputs, np.full(expected.shape, np.nan, "float16"))[-1], expected, atol)
