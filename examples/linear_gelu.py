"""Y = gelu(X @ W.T + bias), written as plain loops and built for Hopper and for Blackwell."""

import math

import ml_dtypes
import numpy as np
import tvm
from tvm.script import tirx as T

import tvm_tirx

N, K = 512, 256


@T.prim_func
def linear_gelu(x: T.handle, w: T.handle, b: T.handle, y: T.handle):
    M = T.int32()
    X = T.match_buffer(x, (M, K), "bfloat16")
    W = T.match_buffer(w, (N, K), "bfloat16")
    bias = T.match_buffer(b, (N,), "float32")
    Y = T.match_buffer(y, (M, N), "bfloat16")
    for i, j in T.grid(M, N):
        total: T.float32 = bias[j]
        for k in range(K):
            total += T.float32(X[i, k]) * T.float32(W[j, k])
        Y[i, j] = T.bfloat16(0.5 * total * (1 + T.erf(total / math.sqrt(2))))


def build(arch: str) -> None:
    report = tvm_tirx.explain(linear_gelu, {"kind": "cuda", "arch": arch})
    print(f"{report}\n  assembled to a cubin of {len(report.cubin)} bytes\n")


def run(x: np.ndarray, w: np.ndarray, bias: np.ndarray) -> np.ndarray:
    y = np.full((len(x), N), np.nan, ml_dtypes.bfloat16)
    if not tvm.cuda().exist:
        print("There is no GPU, so the Blackwell kernel runs in a simulator on the CPU.")
        print("Its first build takes a few minutes.", flush=True)
        tvm_tirx.simulate(linear_gelu, "sm_100a", x, w, bias, y)
        return y
    print(f"Running on {tvm.cuda().device_name}.")
    lib = tvm.compile(linear_gelu, "cuda", tir_pipeline="tvm_tirx")
    tensors = [tvm.runtime.tensor(array, tvm.cuda()) for array in (x, w, bias, y)]
    lib["linear_gelu"](*tensors)
    return tensors[-1].numpy()


def main() -> None:
    build("sm_90a")
    build("sm_100a")
    rng = np.random.default_rng(0)
    x = rng.standard_normal((200, K)).astype(ml_dtypes.bfloat16)
    w = (rng.standard_normal((N, K)) / math.sqrt(K)).astype(ml_dtypes.bfloat16)
    bias = rng.standard_normal(N, np.float32)
    y = run(x, w, bias).astype(np.float64)

    total = x.astype(np.float64) @ w.astype(np.float64).T + bias
    expected = 0.5 * total * (1 + np.vectorize(math.erf)(total / math.sqrt(2)))
    np.testing.assert_allclose(y, expected, rtol=2**-8, atol=1e-5)
    print(f"All {y.size} elements match NumPy to bfloat16's rounding.")


if __name__ == "__main__":
    main()
