"""What each primitive does to the generated code, what is refused, and what can be inspected."""

import pickle
import re

import pytest
import tvm
from programs import matmul
from schedulable import softmax, transposed_sum
from tvm import te

import tvm_tirx
from tvm_tirx import Schedule, ScheduleError

TILED = "s['sum'].split('m', 128); s['sum'].split('n', 64); s['sum'].split('k', 64)"
FUNCTIONS = {"gemm": lambda: matmul(1024, 512, 256), "sum": transposed_sum, "softmax": softmax}
PLAIN_A = f"{TILED}; a = s['A'].cache_after('plain')"


def scheduled(function, script, arch="sm_90a"):
    schedule = Schedule(FUNCTIONS[function](), arch)
    exec(script, {"s": schedule})
    return schedule


def code(function, script, arch):
    return tvm_tirx.lower(scheduled(function, script, arch).func, arch).script()


A_SHARED = f"{TILED}; a = s['A'].cache_after()"
ROWS_FIRST = f"{TILED}; s['C'].reorder('mi', 'ni')"

# The steps before, the step, and what it brings into the code.
EFFECTS = [
    ("gemm", "s['C'].split('m', 128)", "s['C'].split('n', 72)", "m64n72k16"),
    ("gemm", "s['C'].split('m', 128)", "s['C'].split('n', 13, inner=False)", "m64n40k16"),
    ("gemm", TILED, "s['C'].split('mi', 1, False)", r"warp_id\(\[8\]"),
    ("gemm", TILED, "s['C'].split('no', 3)", r"Div\(work, 24\)"),
    ("gemm", TILED, "s['C'].split(s['C'].merge('mo', 'no'), 2)", "owner"),
    ("gemm", "s['A'].split('k', 16)", "s['A'].merge('ko', 'ki')", r"for step in T.unroll"),
    ("gemm", ROWS_FIRST, "s['C'].reorder('ni', 'mi')", "m64n128k16"),
    ("gemm", TILED, "s['sum'].set_allocation_domain('n', 'm')", "m64n128k16"),
    (
        "gemm",
        f"{TILED}; s['C'].split('mo', 2)",
        "s['C'].parallelize('moi', 'cluster')",
        "multicast",
    ),
    ("gemm", TILED, "s['C'].parallelize('mo', 'block')", r"clusters: .* = 64\n"),
    ("gemm", TILED, "s['sum'].rfactor(s['sum'].split('ko', 2, False)[0])", "st_async"),
    ("gemm", TILED, "s['A'].cache_after('tma', 'last')", "evict_last"),
    ("gemm", TILED, "s['A'].cache_after('ldmatrix')", "ldmatrix"),
    ("gemm", A_SHARED, "a.cache_after('plain')", r'ptx.ld\(.*"shared".*"b16"'),
    ("gemm", TILED, "s['A'].cache_after('plain')", "A_flat"),
    ("gemm", PLAIN_A, "a.parallelize('ki', 'vector')", r'ptx.ld\(.*"global".*"v4"'),
    ("gemm", PLAIN_A, "a.parallelize('ki', 'bulk')", "A_map"),
    ("gemm", PLAIN_A, "a.set_allocation_domain('k', 'm')", r"ptx.wgmma\(.*, 1, 1, 1, 0, "),
    ("gemm", A_SHARED, "a.swizzle('mi', 'ki', 2)", r"swizzle=1\b.*A_map"),
    ("gemm", A_SHARED, "a.set_stages(5)", r"slot in T.unroll\(5\)"),
    ("gemm", TILED, "s['C'].cache_before('plain')", "C_flat"),
    ("gemm", TILED, "s['C'].cache_before('tma', 'last')", "evict_last"),
    ("gemm", TILED, "s['C'].cache_before().cache_before('plain')", r'ptx.st\(.*"shared".*"b16"'),
    (
        "sum",
        "s['Y'].split(s['Y'].split('m', 64)[1], 1, False); x = s['X'].cache_after('plain')",
        "x.set_memory_type('shared')",
        r'ptx.st\(.*"shared"',
    ),
    (
        "softmax",
        "s['X'].cache_after()",
        "s['max'].rfactor(s['max'].split('n', 8, False)[0])",
        r"uint32\(16\).*bfly",
    ),
]
ON_BLACKWELL = [
    ("gemm", f"{TILED}; s['C'].split('mo', 2)", "s['C'].parallelize('moi', 'mma')", "cta_group::2"),
    ("gemm", A_SHARED, "a.cache_after().set_memory_type('tensor')", r'tcgen05.*"16x128b"'),
    ("gemm", TILED, "s['sum'].set_stages(3)", r"slot in T.unroll\(3\)"),
]
CASES = [("sm_90a", *case) for case in EFFECTS] + [("sm_100a", *case) for case in ON_BLACKWELL]


@pytest.mark.parametrize("arch, function, before, step, pattern", CASES, ids=[x[3] for x in CASES])
def test_a_step_shows_in_the_code(arch, function, before, step, pattern):
    old, new = (code(function, script, arch) for script in (before, f"{before}\n{step}"))
    assert re.search(pattern, new) and not re.search(pattern, old)


REFUSALS = [
    ("gemm", "s['C'].split('n', 100)", r"step 1, s\['C'\].split\('n', 100\): .*MMA's width"),
    ("gemm", "s['C'].split('k', 64)", "a loop of C must be one of 'm', 'n', not 'k'"),
    ("gemm", "s['C'].split(7, 64)", "not 7"),
    ("gemm", "s['C'].split('m', 0)", "from 1 to 65535"),
    ("gemm", "s['C'].split('m', 1.5)", "only names and integers"),
    ("gemm", f"{TILED}; s['C'].reorder('mi', 'no')", "step 4, .*no is .* must run outside mi"),
    ("gemm", f"{TILED}; s['C'].merge('mi', 'ni')", "only batches and loops over tiles merge"),
    ("gemm", f"{TILED}; s['C'].parallelize('mi', 'cluster')", "cannot be bound to cluster"),
    ("gemm", f"{TILED}; s['C'].split('mo', 16)[1].parallelize('cluster')", "the limit is 8"),
    ("gemm", f"{A_SHARED}; a.set_stages(12)", "bytes of shared memory"),
    ("gemm", f"{A_SHARED}; a.set_stages(3); s['B'].cache_after().set_stages(4)", "already 3"),
    ("gemm", f"{A_SHARED}; a.set_allocation_domain('k', 'm')", "only a plain copy can transpose"),
    ("gemm", "s['A'].cache_after('plain', 'first')", "only TMA takes a hint"),
    ("gemm", "s['sum'].set_memory_type('tensor')", "sm_90a needs sum in local memory"),
    ("gemm", "s['A'].set_memory_type('shared')", "can only be in global memory"),
    (
        "gemm",
        "s['sum'].split('k', 2, False); s['C'].split('m', 64); s.plan('sm_90a')",
        "step 1, .* need rfactor",
    ),
    ("softmax", "s['Y'].split('m', 64)[0].parallelize('mma')", "cannot be bound to mma"),
    ("softmax", "s['Y'].split('n', 3, False)", "parts must divide its 640"),
]


@pytest.mark.parametrize("function, script, reason", REFUSALS, ids=[x[2] for x in REFUSALS])
def test_a_refusal_names_the_step_and_the_reason(function, script, reason):
    with pytest.raises(ScheduleError, match=reason) as refusal:
        scheduled(function, script)
    assert re.match(r"step \d+, s\[", str(refusal.value))


def test_a_build_checks_what_depends_on_the_target():
    schedule = scheduled("gemm", f"{TILED}; s['sum'].set_stages(2); s['C'].cache_before()", None)
    assert tvm_tirx.explain(schedule.func, "sm_100a").plan.accumulators == 2
    with pytest.raises(ScheduleError, match=r"step 4, .*needs Blackwell"):
        tvm_tirx.explain(schedule.func, "sm_90a")
    with pytest.raises(ScheduleError, match="given a schedule, but sm_80"):
        tvm_tirx.explain(schedule.func, "sm_80")


def test_a_function_that_is_no_problem_is_refused():
    x, r = te.placeholder((64, 64), "float32", "X"), te.reduce_axis((0, 64), "r")
    with pytest.raises(ScheduleError, match="cannot be scheduled"):
        Schedule(te.create_prim_func([x, te.compute((64,), lambda i: te.min(x[i, r], r))]))


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
@pytest.mark.parametrize(
    "shape", [(4096, 4096, 4096), (16, 4096, 4096), (128, 128, 32768), ("m", 8192, 512)]
)
def test_the_automatic_choice_prints_as_a_schedule(shape, arch):
    func = matmul(*shape)
    automatic = Schedule.automatic(func, arch)
    exec(str(automatic), {"s": (edited := Schedule(func, arch))})
    assert edited.steps == automatic.steps
    assert edited.plan(arch) == tvm_tirx.explain(func, arch).plan


@pytest.mark.parametrize("shape", [(2048, 2048, 2047), (64, 64, 63), (512, 512, 512, "float32")])
def test_it_keeps_the_copies_that_tma_cannot_make(shape):
    plan = Schedule.automatic(matmul(*shape), "sm_90a").plan("sm_90a")
    default = tvm_tirx.explain(matmul(*shape), "sm_90a").plan
    assert (plan.copy_a, plan.copy_b) == (default.copy_a, default.copy_b) != ("tma", "tma")


@pytest.mark.parametrize("function", [transposed_sum, softmax, lambda: softmax(9, 100_000)])
def test_so_does_that_for_a_row_kernel(function):
    automatic = Schedule.automatic(function(), "sm_90a")
    assert automatic.plan("sm_90a") == Schedule(function()).plan("sm_90a")


def test_a_schedule_and_its_plan_give_one_kernel():
    schedule = scheduled("gemm", f"{PLAIN_A}; a.cache_after()")
    planned = FUNCTIONS["gemm"]().with_attr("tvm_tirx.plan", schedule.plan("sm_90a"))
    tvm.ir.assert_structural_equal(*(tvm_tirx.lower(f, "sm_90a") for f in (schedule.func, planned)))


STORED = '{"format": "tvm_tirx schedule", "version": 1, "steps": [["C", "split", "n", 72]]}'


def test_a_stored_schedule_replays():
    schedule = Schedule(FUNCTIONS["gemm"]()).replay(STORED)
    assert schedule.to_json() == STORED and str(schedule) == "s['C'].split('n', 72)"
    assert Schedule(pickle.loads(pickle.dumps(schedule.func))).steps == schedule.steps


@pytest.mark.parametrize(
    "old, new, reason",
    [
        ("}", "", "not JSON"),
        ("tvm_tirx", "other", "not a schedule"),
        ("1,", "2,", "version 2"),
        ("72", "[72]", "damaged"),
        pytest.param("72", "[" * 100_000, "not JSON", id="deep"),
        pytest.param("1,", "[" * 900 + "]" * 900 + ",", r"version \[+\.\.\.", id="deep_version"),
        ("split", "__init__", "the primitive must be one of"),
        (", 72", "", "missing a required argument"),
    ],
)
def test_a_damaged_schedule_is_refused(old, new, reason):
    with pytest.raises(ScheduleError, match=reason):
        Schedule(FUNCTIONS["gemm"]()).replay(STORED.replace(old, new))


def test_tensors_axes_and_expressions_can_be_inspected():
    s = scheduled("gemm", "s['sum'].split('k', 2, False); s['sum'].rfactor('ko')")
    a, total, partial = s["A"], s["sum"], s["sum_partial"]
    assert (a.shape, a.ndim, a.dtype, a.size(1), a.size()) == (
        (1024, 256),
        2,
        "bfloat16",
        256,
        2**18,
    )
    assert a.definition is None and a.uses == [partial.definition]
    assert partial.definition.inputs == (a, s["B"]) and partial.definition.outputs == (partial,)
    assert str(total.uses) == '[C = T.Cast("bfloat16", sum)]'
    assert str(a.root_domain) == "[dim0: 1024, dim1: 256]"
    assert str(partial.root_domain) == "[m: 1024, n: 512, reduce k: 256]"
    assert str(partial.logical_domain) == "[m: 1024, n: 512, ko: 2, reduce k: 128]"
    assert str(total) == "sum: float32 in local memory, [m: 1024, n: 512, reduce ko: 2]"
    assert (partial.axis(-1).extent, partial.axis(-1).is_reduction) == (128, True)
    assert str(scheduled("sum", "")["X"].allocation_domain) == "[n: 200, m: 136]"
    cache = a.cache_after()
    assert a.uses == [cache.definition] and cache.uses == [partial.definition]
