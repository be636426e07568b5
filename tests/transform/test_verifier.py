"""The verifier refuses a kernel that has lost any one wait or fence, or whose counts are off."""

import re
from functools import cache, reduce
from itertools import count

import pytest
import tvm_ffi
from plans import OPTIONS, PAIR, PLAIN
from programs import matmul
from tvm import ir, tirx
from tvm.script import tirx as T

import tvm_tirx
from tvm_tirx import ProtocolError, tile, workloads
from tvm_tirx.driver.passes import PASSES, verify
from tvm_tirx.driver.pipeline import bind_target, compile_module
from tvm_tirx.ir import collect
from tvm_tirx.transform import lower_channels

HOPPER, BLACKWELL = "sm_90a", "sm_100a"


def product(plan, k=256):
    return matmul(512, 512, k).with_attr("tvm_tirx.plan", PLAIN | plan)


@T.prim_func
def gathered(
    X: T.Buffer((512, 64), "float16"),
    rows: T.Buffer((128,), "int32"),
    W: T.Buffer((64, 64), "float16"),
    Y: T.Buffer((128, 64), "float16"),
):
    made = tile.make_tensor_descriptor(Y.ptr_to([0, 0]), (128, 64), (64, 1), (128, 64))
    x = tile.gather(X, tile.load(rows, [0], (128,)), 0, 64)
    made.store([0, 0], tile.dot(x, tile.load(W, [0, 0], (64, 64))).astype("float16"))


@T.prim_func
def in_runs(
    X: T.Buffer((512, 64), "float16"),
    starts: T.Buffer((9,), "int32"),
    W: T.Buffer((64, 64), "float16"),
    Y: T.Buffer((128, 64), "float16"),
):
    row = tile.arange(128)
    rows = tile.where(row < starts[8], tile.load(starts, [row // 16]) + row % 16, -1)
    x = tile.gather(X, rows, 0, 64)
    tile.store(Y, [0, 0], tile.dot(x, tile.load(W, [0, 0], (64, 64))).astype("float16"))


PROGRAMS = {
    "multicast": lambda: product(OPTIONS["cluster_of_four"]),
    "ping_pong": lambda: product(OPTIONS["ping_pong"]),
    "split_k": lambda: product(OPTIONS["split_k"]),
    "copied": lambda: product({}, k=255),
    "a_by_threads": lambda: product({"read_a": "ldmatrix"}),
    "gathered": lambda: gathered,
    "in_runs": lambda: in_runs,
    "attention": lambda: workloads.attention(64, block=(128, 128)),
}
ON_BLACKWELL = {
    "pair": lambda: product(PAIR | {"scheduler": "launch_control"}),
    "attention": lambda: workloads.attention(128, target=BLACKWELL),  # Its consumers take turns.
}
CASES = [(name, arch) for name in PROGRAMS for arch in (HOPPER, BLACKWELL)] + [("pair", BLACKWELL)]


@cache
def kernel_of(name, arch):
    programs = PROGRAMS | ON_BLACKWELL if arch == BLACKWELL else PROGRAMS
    (done,) = compile_module(bind_target(programs[name](), arch)).values()
    passes = PASSES[: PASSES.index(verify) + 1]
    return reduce(lambda func, run: run(func), passes, done.variants[0].program)


def mutants(kernel, pattern, change):
    """The kernel with one call changed, for each call whose name matches."""

    def matches(stmt):
        return isinstance(stmt.value, ir.Call) and re.search(pattern, stmt.value.op.name)

    def mutant(chosen, numbers):
        def rewrite(stmt):
            is_chosen = matches(stmt) and next(numbers) == chosen
            return tirx.Evaluate(change(stmt.value)) if is_chosen else stmt

        return tvm_ffi.structural_map(kernel, (tirx.Evaluate, rewrite))

    found = list(filter(matches, collect(kernel.body, tirx.Evaluate)))
    assert found
    return [(stmt, mutant(number, count())) for number, stmt in enumerate(found)]


def accepted(mutants):
    def is_accepted(kernel):
        try:
            return bool(verify(kernel))
        except ProtocolError:
            return False

    return [(i, str(stmt)) for i, (stmt, kernel) in enumerate(mutants) if is_accepted(kernel)]


def with_operand(place, change):
    def changed(call):
        args = list(call.args)
        args[place] = change(args[place])
        return ir.Call(call.op, args, call.attrs, ret_ty=call.ty)

    return changed


@pytest.mark.parametrize("name, arch", CASES)
def test_no_wait_or_fence_may_go(name, arch):
    pattern = "wait|fence|(warp|cta)_sync|commit_group|cluster_arrive"
    assert not accepted(mutants(kernel_of(name, arch), pattern, lambda _: 0))


@pytest.mark.parametrize("name, arch", [case for case in CASES if "copied" not in case])
def test_bytes_must_balance(name, arch):
    kernel = kernel_of(name, arch)
    assert not accepted(mutants(kernel, "expect_tx", with_operand(1, lambda size: size + 16)))
    assert not accepted(mutants(kernel, "g2s|st_async|try_cancel", lambda _: 0))


@pytest.mark.parametrize("name, arch", CASES)
def test_arrivals_must_balance(name, arch):
    counts = mutants(kernel_of(name, arch), r"\.mbarrier_init", with_operand(1, lambda n: n + 1))
    # The turns of ping-pong and the inbox of split K leave their second barriers unused.
    assert len(accepted(counts)) == (name in ("ping_pong", "split_k"))


@pytest.mark.parametrize("name", ["ping_pong", "attention"])
def test_a_wait_must_leave_no_more_running_than_it_does(name):
    laxer = with_operand(0, lambda running: running + 1)
    assert not accepted(mutants(kernel_of(name, HOPPER), "wait_group", laxer))


def test_it_runs_in_every_build(monkeypatch):
    monkeypatch.setattr(lower_channels._Ring, "_between_proxies", lambda *_: None)
    with pytest.raises(ProtocolError, match="no proxy fence comes before the tma store on staging"):
        tvm_tirx.lower(product({}), HOPPER)
