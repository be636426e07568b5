"""Kernels in a part of the GPU."""

from contextlib import contextmanager

import pytest
import tvm_ffi
from cuda.bindings import driver
from machines import GPU
from programs import matmul
from tvm.script import tirx as T

import tvm_tirx
from tvm_tirx import tile

pytestmark = pytest.mark.gpu
torch = pytest.importorskip("torch")
_IGNORE_COSCHEDULING = 1


def checked(status, *results):
    assert status == driver.CUresult.CUDA_SUCCESS
    return results[0] if len(results) == 1 else results


@contextmanager
def green_context(sms, flags):
    """Makes it current, with a stream of its own, and sees that it is still current afterwards."""
    torch.cuda.synchronize()
    kind = driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
    whole = checked(*driver.cuDeviceGetDevResource(0, kind))
    parts = checked(*driver.cuDevSmResourceSplitByCount(1, whole, flags, sms))[0]
    green = checked(
        *driver.cuGreenCtxCreate(checked(*driver.cuDevResourceGenerateDesc(parts, 1)), 0, 1)
    )
    stream = checked(*driver.cuGreenCtxStreamCreate(green, 1, 0))
    checked(*driver.cuCtxPushCurrent(context := checked(*driver.cuCtxFromGreenCtx(green))))
    try:
        with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda:0"), int(stream)):
            yield
        assert int(checked(*driver.cuCtxGetCurrent())) == int(context)
        checked(*driver.cuStreamSynchronize(stream))
    finally:
        driver.cuCtxPopCurrent()
        driver.cuStreamDestroy(stream)
        driver.cuGreenCtxDestroy(green)


@pytest.mark.parametrize(
    "sms, flags", [(8, 0), (2, _IGNORE_COSCHEDULING), (16, _IGNORE_COSCHEDULING)]
)
@pytest.mark.parametrize("plan", [{"stream_k": 0}, {"stream_k": 1}])
def test_a_product_that_splits_k_over_more_ctas_than_can_run_at_once(sms, flags, plan):
    func = matmul(64, 64, 16384, "float16", "float32").with_attr("tvm_tirx.plan", plan)
    assert plan["stream_k"] or tvm_tirx.explain(func, GPU.arch).plan.cluster_size > 2
    kernel, (a, b) = GPU.build(func), torch.randint(-2, 3, (2, 64, 16384), device="cuda").half()
    for in_part in (True, False, True):
        c = torch.full((64, 64), torch.nan, device="cuda")
        if in_part:
            with green_context(sms, flags):
                kernel(*map(tvm_ffi.from_dlpack, (a, b, c)))
        else:
            kernel(a, b, c)
        assert torch.equal(c.double(), a.double() @ b.double().T)


def test_a_row_that_is_spread_over_more_ctas_than_can_run_at_once():
    @T.prim_func
    def main(X: T.Buffer((2, 49152), "int32"), Y: T.Buffer((2, 49152), "int32")):
        for m in T.parallel(2):
            tile.store(Y, [m, 0], tile.cumsum(tile.load(X, [m, 0], (49152,)), 0))

    assert tvm_tirx.explain(main, GPU.arch).plan.cluster_size > 2
    x = torch.randint(-9, 10, (2, 49152), dtype=torch.int32, device="cuda")
    kernel, y = GPU.build(main), torch.full_like(x, -1)
    with green_context(2, _IGNORE_COSCHEDULING):
        kernel(*map(tvm_ffi.from_dlpack, (x, y)))
    assert torch.equal(y.long(), x.cumsum(1))


def test_the_fallback_stays_in_the_context():
    @T.prim_func
    def main(X: T.Buffer((64,), "int32")):
        for i in range(1, 64):
            X[i] = T.max(X[i - 1] + 1, X[i])

    assert tvm_tirx.explain(main, GPU.arch).fallback_reason
    kernel, x = GPU.build(main), torch.ones(64, dtype=torch.int32, device="cuda")
    with green_context(8, 0):
        kernel(tvm_ffi.from_dlpack(x))
    assert x.tolist() == list(range(1, 65))
