"""What each pass makes of a small tile program."""

from itertools import pairwise

import pytest
from plans import PAIR, PLAIN
from programs import matmul
from tvm import ir, tirx

from tvm_tirx.driver import passes
from tvm_tirx.driver.pipeline import bind_target, compile_module
from tvm_tirx.ir import as_operation, collect
from tvm_tirx.tile_ir.ops import Dot, Elementwise, Load, Store, shape, tile_ops
from tvm_tirx.transform import channels
from tvm_tirx.transform.kernel import Kernel
from tvm_tirx.transform.layouts import SharedLayout


def after(last, arch="sm_90a", trans_b=True, **plan):
    func = matmul(384, 256, 256, trans_b=trans_b).with_attr("tvm_tirx.plan", PLAIN | plan)
    (done,) = compile_module(bind_target(func, arch)).values()
    func = done.variants[0].program
    for run in passes.PASSES[: passes.PASSES.index(last) + 1] if last else ():
        func = run(func)
    return func


def ops_of(func, kind):
    return [op for op in tile_ops(func.body) if isinstance(op, kind)]


def calls_in(node):
    return [call.op.name for call in collect(node, ir.Call)]


def test_the_tile_program_has_no_thread_barrier_or_stage():
    program = after(None)
    assert [type(op) for op in tile_ops(program.body)] == [Elementwise, Load, Load, Dot, Store]
    assert {stmt.buffer.scope() for stmt in collect(program.body, tirx.AllocBuffer)} == {"tile"}
    assert not collect(program.body, tirx.ScopeIdDefStmt)
    assert not any("ptx" in name for name in calls_in(program.body))


def test_distribute_shares_what_neighbours_both_load_and_guards_the_overhang():
    func = after(passes.distribute, cluster_m=2)
    assert [load.shared_along for load in ops_of(func, Load)] == ["", "m"]
    assert "< 3" in str(ops_of(func, Store)[0].enabled)


def test_distribute_halves_b_for_a_pair():
    func = after(passes.distribute, "sm_100a", **PAIR)
    assert [shape(load.tile) for load in ops_of(func, Load)] == [(128, 64), (32, 64)]


@pytest.mark.parametrize("arch, home", [("sm_90a", "fragment"), ("sm_100a", "tmem")])
def test_assign_layouts_picks_memories_and_swizzles(arch, home):
    kernel = Kernel.of(after(passes.assign_layouts, arch, trans_b=False, tile_n=96))
    (dot,) = ops_of(kernel.func, Dot)
    atoms = [SharedLayout.of(kernel.allocations[tile]).atom.name for tile in (dot.a, dot.b)]
    assert atoms == ["K_SW128", "MN_SW64"]
    assert dot.result.scope() == home


@pytest.mark.parametrize(
    "arch, expected",
    [
        ("sm_90a", {"operands": ("tma", "wgmma")}),
        ("sm_100a", {"operands": ("tma", "tcgen05"), "accumulators": ("tcgen05", "threads")}),
    ],
)
def test_specialise_warps_makes_a_channel_of_each_crossing(arch, expected):
    kernel = Kernel.of(after(passes.specialise_warps, arch, store_stages=0))
    found = {c.name: (c.filler, c.drainer) for c in channels.channels_of(kernel).values()}
    assert found == expected
    prefetches, roles = (stmt for stmt in kernel.device if isinstance(stmt, tirx.IfThenElse))
    assert "tvm_tirx.prefetch" in calls_in(prefetches)
    assert "tvm_tirx.load" not in calls_in(roles.then_case)
    assert "tvm_tirx.store" not in calls_in(roles.else_case)


def test_plan_memory_keeps_rings_aligned_and_apart():
    kernel = Kernel.of(after(passes.plan_memory, tile_n=40, tile_k=32, split_k=2))
    slots = {name: channel.slots for name, channel in channels.channels_of(kernel).items()}
    spans = []
    for tile, allocation in kernel.allocations.items():
        if tile.scope() == "shared":
            notes, layout = allocation.annotations, SharedLayout.of(allocation)
            assert notes["offset"] % layout.alignment_bytes == 0
            assert (
                notes["step"] % layout.alignment_bytes == 0 and notes["step"] >= layout.size_bytes
            )
            spans.append(
                (notes["offset"], notes["offset"] + notes["step"] * slots[notes["channel"]])
            )
    spans.sort()
    assert len(spans) == 4
    assert all(end <= start for (_, end), (start, _) in pairwise(spans))


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_only_lower_channels_writes_barriers(arch):
    tiles_lowered = after(passes.lower_tiles, arch)
    assert not list(tile_ops(tiles_lowered.body))
    assert not any("mbarrier" in name for name in calls_in(tiles_lowered.body))
    lowered = passes.lower_channels(tiles_lowered)
    assert any("mbarrier" in name for name in calls_in(lowered.body))
    left = {type(as_operation(call)).__name__ for call in collect(lowered.body, ir.Call)}
    assert left == {"NoneType", "SmCount", "TensorMap", "Box"}


def test_the_launcher_encodes_each_map_once_from_its_attrs():
    func = after(passes.build_launcher, tile_n=72)
    encodings = [call for call in collect(func.body, ir.Call) if "encode" in call.op.name]
    # A, B and its last tile, and C's subtiles of 64 and of 8 columns.
    assert sorted(call.attrs.swizzle for call in encodings) == [0, 3, 3, 3, 3]


def test_an_operation_stays_a_key_however_many_others_are_viewed():
    program = after(None)
    held = list(tile_ops(program.body))
    store = held[-1].statement()
    for _ in range(2000):
        assert list(tile_ops(as_operation(store).statement()))
    assert list(tile_ops(program.body)) == held
