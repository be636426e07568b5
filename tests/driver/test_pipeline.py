"""What goes down which path, through TVM's own entry points."""

import subprocess
import sys

import numpy as np
import pytest
import tvm
from graph_kernels import GRAPH_KERNELS, compiled
from machines import GPU, assert_rounded, poison, product_of
from programs import arguments, f32, matmul
from tvm import te, tirx
from tvm.script import tirx as T

import tvm_tirx
from tvm_tirx.planner.portfolio import MOST_KERNELS
from tvm_tirx.target import resolve_target

HOPPER = {"kind": "cuda", "arch": "sm_90a"}


@T.prim_func(s_tir=True)
def double(X: T.Buffer((64,), "float32"), Y: T.Buffer((64,), "float32")):
    for i in range(64):
        Y[i] = 2 * X[i]


@T.prim_func(s_tir=True)
def decay(X: T.Buffer((64,), "float32"), Y: T.Buffer((64,), "float32")):
    Y[0] = X[0]
    for i in range(1, 64):
        Y[i] = T.max(Y[i - 1] / 2, X[i])


@T.prim_func
def explicit(X: T.Buffer((4, 32), "float32", strides=(64, 1)), Y: T.Buffer((4, 32), "float32")):
    T.device_entry()
    row = T.cta_id([4])
    column = T.thread_id([32])
    Y[row, column] = X[row, column] + 1


def mixed_module():
    functions = {"main": matmul(72, 136, 88, "float16"), "double": double}
    functions |= {"decay": decay, "explicit": explicit}
    return tvm.IRModule({n: f.with_attr("global_symbol", n) for n, f in functions.items()})


def cuda_of(lib):
    return "\n".join(module.inspect_source("cuda") for module in lib.imports)


def test_importing_tvm_alone_brings_the_pipeline():
    script = "import tvm; tvm.tirx.get_tir_pipeline('tvm_tirx')"
    subprocess.run([sys.executable, "-W", "error", "-c", script], check=True)


@pytest.mark.filterwarnings("ignore:build is deprecated")
def test_build_and_compile_both_take_it():
    func = matmul(256, 256, 256)
    assert "wgmma" in cuda_of(tvm.build(func, HOPPER, pipeline="tvm_tirx"))
    assert "wgmma" in cuda_of(tvm.compile(func, HOPPER, tir_pipeline="tvm_tirx").mod)


@pytest.mark.parametrize("arch, instruction", [("sm_90", "wgmma"), ("sm_100", "tcgen05.mma")])
def test_a_plain_arch_means_its_a_form(arch, instruction):
    target = tvm.target.Target({"kind": "cuda", "arch": arch})
    lib = tvm.tirx.build(matmul(256, 256, 256), target, pipeline="tvm_tirx")
    assert instruction in cuda_of(lib)
    assert f".target {arch}a" in tvm_tirx.explain(matmul(256, 256, 256), target).ptx


def test_each_function_of_a_module_takes_its_own_path():
    report = tvm_tirx.explain(mixed_module(), HOPPER)
    assert report.plan is not None
    assert "double for sm_90a:\n" in str(report) and str(report).count("Plan(") == 2
    assert "decay for sm_90a: left to TVM" in str(report)
    assert "explicit TIRx, which is compiled as written" in str(report)
    assert "X_ptr_[((((int)blockIdx.x) * 64)" in report.cuda  # its declared stride
    for kernel in ("main_kernel", "double_kernel", "decay_kernel", "explicit_kernel"):
        assert f".entry {kernel}" in report.ptx


@pytest.mark.gpu
def test_each_function_of_a_module_is_right():
    module = mixed_module()
    lib = tvm.tirx.build(module, "cuda", pipeline="tvm_tirx")
    results = {}
    for name in ("main", "double", "decay", "explicit"):
        results[name] = args = arguments(module[name])
        poison(args[-1])
        GPU.call(lib[name], args)
    a, b, c = results["main"]
    assert_rounded(c, product_of(a, b), 88)
    np.testing.assert_array_equal(results["double"][1], 2 * results["double"][0])
    x, y = results["decay"]
    np.testing.assert_array_equal(y, [x[0], *np.maximum(y[:-1] / 2, x[1:])])
    np.testing.assert_array_equal(results["explicit"][1], results["explicit"][0] + 1)


FALLBACKS = [
    ((64, 64, 64), "sm_80", "sm_80 has neither wgmma nor tcgen05"),
    ((64, 64, 64), "sm_120", "sm_120 has neither wgmma nor tcgen05"),
    ((64, 64, 510, "float4_e2m1fn", "float32"), "sm_100a", "TMA cannot address A"),
]


@pytest.mark.parametrize("shape, arch, reason", FALLBACKS)
def test_a_fallback_says_why_and_assembles(shape, arch, reason):
    report = tvm_tirx.explain(matmul(*shape), arch)
    assert report.plan is None
    assert reason in report.fallback_reason and reason in str(report)
    assert report.cubin.startswith(b"\x7fELF")


@pytest.mark.parametrize(
    "shape, arch, reason", [*FALLBACKS, ((64, 64, 0), "sm_100a", "0 elements")]
)
def test_a_plan_is_never_dropped_silently(shape, arch, reason):
    with pytest.raises(tvm_tirx.ScheduleError, match=reason):
        tvm_tirx.lower(matmul(*shape).with_attr("tvm_tirx.plan", {"stages": 2}), arch)


def test_a_product_with_no_terms_is_zero():
    func = matmul(64, 64, 0, "float16")
    assert tvm_tirx.explain(func, HOPPER).plan.threads
    poison((args := arguments(func))[-1])
    GRAPH_KERNELS.run(func, args)
    assert not args[-1].view("uint16").any()


@pytest.mark.parametrize("k", [37, 0])
def test_the_cpu_is_a_target_like_any_other(k):
    func = matmul("m", "n", "k", "float16")
    a, b, c = arguments(func, {"m": 5, "n": 7, "k": k})
    if not k:
        # PyTorch gives an empty tensor strides of 1.
        a, b = (np.lib.stride_tricks.as_strided(x, strides=(2, 2)) for x in (a, b))
    poison(c)
    tvm.tirx.build(func, "llvm", pipeline="tvm_tirx")["main"](a, b, c)
    assert_rounded(c, product_of(a, b), k)


def test_a_private_function_from_relax_can_be_built_alone():
    func = matmul(256, 256, 256).without_attr("global_symbol")
    assert tvm.tirx.build(func, HOPPER, pipeline="tvm_tirx").implements_function("main")


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_the_lowered_module_is_explicit_tirx_that_parses_back_and_builds(arch):
    lowered = tvm_tirx.lower(matmul(512, 512, 512), arch)
    parsed = tvm.script.from_source(lowered.script())
    assert "T.tvm_tirx.TensorMapEncodeTiledAttr(" in lowered.script()
    assert tvm_tirx.explain(parsed, arch).cubin.startswith(b"\x7fELF")


def test_a_symbolic_m_gets_a_few_kernels_chosen_by_size():
    report = tvm_tirx.explain(matmul("m", 4096, 4096), HOPPER)
    assert 2 <= len(report.plans) <= MOST_KERNELS
    assert report.plans[0].tile_m * report.plans[0].tile_n < report.plan.tile_m * report.plan.tile_n
    assert "if m <= " in repr(report)


def sum_of_products(depths, name="x"):
    """Those of one depth share their left operand."""
    left = {k: te.placeholder((512, k), "float16", f"{name}{k}") for k in depths}
    right = [te.placeholder((512, k), "float16", f"{name} {i}") for i, k in enumerate(depths)]

    def product(b):
        k = te.reduce_axis((0, b.shape[1]))
        a = left[int(b.shape[1])]
        return te.compute((512, 512), lambda i, j: te.sum(f32(a[i, k]) * f32(b[j, k]), k))

    products = [product(b) for b in right]
    total = te.compute((512, 512), lambda i, j: sum(tirx.tanh(p[i, j]) for p in products))
    return te.create_prim_func([*left.values(), *right, total])


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
@pytest.mark.parametrize("depths", [(4096, 16, 4096), (512,) * 9])
def test_several_products_become_one_kernel(arch, depths):
    report = tvm_tirx.explain(sum_of_products(depths), arch)
    assert report.plan is not None and report.cubin


def test_a_function_that_no_plan_fits_is_cut_into_several():
    report = tvm_tirx.explain(sum_of_products(range(64, 320, 16)), "sm_90a")
    assert len(report.plans) > 1 and "left to TVM" not in repr(report)


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
@pytest.mark.parametrize("name", ["0.weight", "权重", "a;b*/"])
def test_names_stay_out_of_the_way_of_the_source(arch, name):
    assert tvm_tirx.explain(sum_of_products([64], name), arch).cubin


def test_a_function_in_parts_is_the_entry_whatever_its_name():
    @T.prim_func
    def smoothed(X: T.Buffer((64, 64), "float32"), Y: T.Buffer((64, 64), "float32")):
        H = T.alloc_buffer((64, 64), "float32")
        for i, j in T.grid(64, 64):
            H[i, j] = X[i, j] * 2.0
        for i, j in T.grid(64, 63):
            H[i, j + 1] = H[i, j] * 0.5 + H[i, j + 1]
        for i, j in T.grid(64, 64):
            Y[i, j] = H[j, i]

    assert len(compiled(smoothed, "sm_90a").parts) > 1
    lower, *_ = tvm.tirx.get_tir_pipeline("tvm_tirx")
    target = resolve_target("sm_90a").with_host("llvm")
    mod = lower(tvm.tirx.transform.BindTarget(target)(tvm.IRModule.from_expr(smoothed)))
    entries = (x for x, func in mod.functions_items() if "tirx.is_entry_func" in func.attrs)
    assert [x.name_hint for x in entries] == ["smoothed"]
