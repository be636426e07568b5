"""Every target's kernel assembles, with the instructions that we mean it to have."""

import numpy as np
import pytest
from binaries import assert_lean, early_uses_of_sums, sass_of
from machines import ON_GPU
from programs import matmul
from tvm import te, tirx

import tvm_tirx
from tvm_tirx.transform.lower_tiles import memory, stores

BLACKWELLS = ["sm_100a", "sm_103a", "sm_110a"]
LARGE = (8192, 8192, 8192)


def gelu(x):
    return 0.5 * x * (1 + tirx.erf(x * 0.5**0.5))


@pytest.mark.parametrize("arch", ["sm_90a", *BLACKWELLS])
@pytest.mark.parametrize(
    "shape, form",
    [
        (LARGE, {}),
        ((4000, 4104, 4040), {"trans_a": True, "trans_b": False, "out_dtype": "float32"}),
        ((4096, 14336, 4096), {"dtype": "float16", "epilogue": gelu}),
        ((16, 4096, 14336), {}),
        ((512, 512, 128), {"batch": (64,)}),
        (("m", "n", "k"), {"index_dtype": "int64"}),
    ],
)
def test_default_kernels(arch, shape, form):
    report = tvm_tirx.explain(matmul(*shape, **form), arch)
    assert_lean(report)
    sass = sass_of(report)
    for instruction in ["UTMALDG", "UTMASTG", "HGMMA" if arch == "sm_90a" else "UTCHMMA"]:
        assert instruction in sass
    assert " HMMA" not in sass


def test_a_large_product_on_hopper_multicasts_and_reallocates_registers():
    sass = sass_of(tvm_tirx.explain(matmul(*LARGE), "sm_90a"))
    assert "UTMALDG.2D.MULTICAST" in sass
    assert "USETMAXREG" in sass


@pytest.mark.parametrize("arch", BLACKWELLS)
@pytest.mark.parametrize("shape", [LARGE, (4096, 4096, 4096), (4096, 14336, 4096)])
def test_a_large_product_on_blackwell_has_pairs_and_two_rings(arch, shape):
    report = tvm_tirx.explain(matmul(*shape), arch)
    assert report.plan.cta_group == 2
    assert report.plan.stages >= 3
    assert report.plan.accumulators >= 2
    assert "UTCHMMA.2CTA" in sass_of(report)


@pytest.mark.parametrize(
    "arch, field, on, off, instruction",
    [
        ("sm_90a", "cluster_n", 2, 1, "multicast::cluster"),
        ("sm_90a", "eviction_a", "last", "normal", "L2::evict_last"),
        ("sm_90a", "prefetch_descriptors", True, False, "prefetch.tensormap"),
        ("sm_90a", "dependent_launch", True, False, "griddepcontrol.wait"),
        ("sm_90a", "split_k", 2, 1, "st.async"),
        ("sm_90a", "store_stages", 1, 0, "stmatrix"),
        ("sm_90a", "swap", True, False, "x4.trans"),
        ("sm_90a", "tile_n", 40, 64, "m64n40k16"),
        ("sm_100a", "scheduler", "launch_control", "persistent", "clusterlaunchcontrol.try_cancel"),
    ],
)
def test_an_option_shows_in_the_code(arch, field, on, off, instruction):
    base = {"cluster_m": 1, "cluster_n": 1, "split_k": 1, "swap": False, "tile_n": 64}
    for value in (on, off):
        func = matmul(512, 512, 512).with_attr("tvm_tirx.plan", base | {field: value})
        report = tvm_tirx.explain(func, arch)
        assert (instruction in report.ptx) == (value == on)
        assert report.cubin


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_no_load_may_pass_the_wait_for_an_earlier_kernel(arch):
    ptx = tvm_tirx.explain(tvm_tirx.workloads.grouped_matmul(4, 256, 256), arch).ptx
    assert "griddepcontrol.wait" in ptx and "ld.global" in ptx and "ld.global.nc" not in ptx


@pytest.mark.parametrize("swap", [False, True])
def test_float32_sums_of_stream_k_are_not_copied_while_their_wgmma_runs(swap, monkeypatch):
    plan = {"tile_m": 128, "tile_n": 32, "swap": swap, "ping_pong": True, "stream_k": 4}
    func = matmul(1024, 2048, 8192, out_dtype="float32").with_attr("tvm_tirx.plan", plan)
    assert_lean(tvm_tirx.explain(func, "sm_90a"))

    # Stored as bits, they are copied. Then each wgmma must be awaited at once.
    def store_as_bits(address, words):
        return memory.store_shared(address, list(map(memory.as_bits, words)))

    monkeypatch.setattr(stores, "store_shared", store_as_bits)
    report = tvm_tirx.explain(func, "sm_90a")
    assert "C7517" in report.assembler_log
    assert all("gsb0" in line for line in sass_of(report).splitlines() if "HGMMA" in line)
    assert not early_uses_of_sums(report)


@pytest.mark.parametrize("machine", [None, ON_GPU])
def test_the_sums_of_a_lone_wgmma_are_converted_after_their_wait(machine):
    x, w = (te.placeholder((1, 8), "float16") for _ in "xw")
    k = te.reduce_axis((0, 8))
    total = te.compute((1, 1), lambda i, j: te.sum(x[i, k] * w[j, k], k))
    func = te.create_prim_func([x, w, te.compute((1,), lambda i: te.floor(total[i, i]))])
    report = tvm_tirx.explain(func, "sm_90a")
    assert "HGMMA" in sass_of(report) and not early_uses_of_sums(report)
    if machine:
        x, w = np.random.default_rng(0).integers(-9, 9, (2, 1, 8)).astype("float16") / 2
        machine.run(func, [x, w, y := np.full(1, np.nan, "float16")])
        assert y[0] == np.floor(x[0].astype(float) @ w[0])
