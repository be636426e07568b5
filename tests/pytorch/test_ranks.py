"""Sharded operators and schedules, in two processes that talk through gloo."""

import os
import subprocess
import sys

import numpy as np
import pytest
import tvm
from programs import arguments, matmul
from tvm import te, topi

import tvm_tirx
from tvm_tirx import Schedule, ScheduleError


def sharded(func, axis, devices=2):
    schedule = Schedule(func, "sm_90a")
    schedule["sum"].set_device_mesh(devices)
    schedule["sum"].parallelize(axis, "device")
    return schedule


def on_cpu(func, *arrays):
    """A schedule is for a GPU."""
    tensors = [tvm.runtime.tensor(np.ascontiguousarray(array)) for array in arrays]
    tvm.compile(func.without_attr("tvm_tirx.schedule"), "llvm", tir_pipeline="tvm_tirx")(*tensors)
    return tensors[-1].numpy()


@pytest.mark.parametrize(
    "axis, expected",
    [
        ("m", [("shard", 0), ("replicated", None), ("shard", 0)]),
        ("n", [("replicated", None), ("shard", 1), ("shard", 1)]),
        ("k", [("shard", 1), ("shard", 0), ("partial", None)]),
    ],
)
def test_the_ranks_together_compute_the_whole(axis, expected):
    func = matmul(48, 64, 96, "float16", "float32", trans_b=False, epilogue=lambda x: x * 2)
    schedule, arrays = sharded(func, axis), arguments(func)
    places = list(schedule.placements.values())
    assert [(place.kind, place.dim) for place in places] == expected

    def result(rank):
        assert tvm_tirx.explain(schedule.for_rank(rank), "sm_90a").plan
        own = (
            x if at.dim is None else np.split(x, 2, at.dim)[rank]
            for x, at in zip(arrays, places, strict=True)
        )
        return on_cpu(schedule.for_rank(rank), *own)

    results = [result(0), result(1)]
    whole = sum(results) if axis == "k" else np.concatenate(results, places[-1].dim)
    np.testing.assert_allclose(whole, 2 * arrays[0].astype("float64") @ arrays[1], atol=1e-4)


def test_each_rank_starts_on_its_own_rows():
    schedule = sharded(matmul(1024, 512, 64), "n", devices=4)
    schedule["C"].split("m", 128)
    schedule["C"].swizzle1d("mo")
    reports = [tvm_tirx.explain(schedule.for_rank(rank), "sm_90a") for rank in (0, 3)]
    assert [x.plan.start_m + x.plan.start_n for x in reports] == [0, 768]
    assert "+ 6, 8)" in reports[1].ir_after("distribute").script()
    with pytest.raises(ScheduleError, match="for_rank"):
        tvm_tirx.explain(schedule.func, "sm_90a")


@pytest.mark.parametrize(
    "func, axis, reason",
    [
        (matmul(64, 72, 64), "n", "static extent that 16 devices divide"),
        (matmul(64, 64, 256, epilogue=lambda x: x + 1), "k", "at most scales and casts"),
    ],
)
def test_what_cannot_be_sharded_is_refused(func, axis, reason):
    with pytest.raises(ScheduleError, match=f"step 2, .*{reason}"):
        sharded(func, axis, devices=16)


def test_a_table_longer_than_the_axis_is_refused():
    a, b, table = (te.placeholder((rows, 64), "float16") for rows in (64, 64, 512))
    product = topi.matmul(a, b)
    total = te.compute((64, 64), lambda i, j: product[i, j] + table[i, j])
    with pytest.raises(ScheduleError, match="longer than the axis"):
        sharded(te.create_prim_func([a, b, table, total]), "m")


def test_two_ranks_over_gloo(tmp_path):
    pytest.importorskip("torch")
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, __file__, str(tmp_path / "meeting")]
    ranks = [subprocess.Popen([*command, str(rank)], env=variables) for rank in (0, 1)]
    try:
        assert [rank.wait(timeout=180) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def run_rank(meeting, rank):
    import torch
    from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

    import tvm_tirx.torch as ops

    torch.distributed.init_process_group("gloo", f"file://{meeting}", world_size=2, rank=rank)
    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    shapes = (2, 5, 16), (32, 16), (32, 16), (16, 32), (16,)
    whole = [torch.randn(shape, requires_grad=True) for shape in shapes]
    places = Replicate(), Shard(0), Shard(0), Shard(1), Replicate()
    spread = [distribute_tensor(x, mesh, [at]) for x, at in zip(whole, places, strict=True)]

    hidden = ops.gated_linear(*spread[:3])
    y = ops.linear(hidden, *spread[3:])
    assert hidden.placements[0].is_shard(2) and y.placements[0].is_partial()
    x, gate, up, down, bias = whole
    expected = (torch.nn.functional.silu(x @ gate.T) * (x @ up.T)) @ down.T + bias
    torch.testing.assert_close(y.full_tensor(), expected, rtol=1e-5, atol=1e-4)
    y.full_tensor().sum().backward()
    expected.sum().backward()
    for ours, theirs in zip(spread, whole, strict=True):
        torch.testing.assert_close(ours.grad.full_tensor(), theirs.grad, rtol=1e-5, atol=1e-3)

    y = ops.mlp(spread[0], *spread[2:4], activation="silu").full_tensor()
    silu = torch.nn.functional.silu(x @ up.T) @ down.T
    ours, theirs = torch.autograd.grad(y.sum(), spread[2]), torch.autograd.grad(silu.sum(), up)
    torch.testing.assert_close(ours[0].full_tensor(), theirs[0], rtol=1e-5, atol=1e-3)

    with torch.no_grad():  # An activation needs the whole sum first.
        for activation, active in ((None, expected), ("relu", expected.relu())):
            y = ops.linear(hidden, *spread[3:], activation, spread[0]).full_tensor()
            torch.testing.assert_close(y, active + x, rtol=1e-5, atol=1e-4)

    a, b, one = *(torch.randint(-2, 3, (16, 32)).half() for _ in "ab"), torch.tensor(1.0)

    def on_mesh(tensor, dim=None):
        return distribute_tensor(tensor, mesh, [Replicate() if dim is None else Shard(dim)])

    for along_a, along_b in ((None, 0), (1, 1)):
        narrow = (on_mesh(*x).to(torch.float8_e4m3fn) for x in ((a, along_a), (b, along_b)))
        scaled = ops.scaled_matmul(*narrow, on_mesh(one), on_mesh(one), torch.float32)
        sizes = on_mesh(torch.tensor([16]))
        grouped = ops.grouped_matmul(on_mesh(a, along_a), on_mesh(b[None], along_b + 1), sizes)
        for product in (scaled, grouped):
            assert not product.placements[0].is_replicate()
            assert torch.equal(product.full_tensor().float(), a.float() @ b.float().T)

    experts = [torch.randint(-1, 2, x).half() for x in ((8, 8), *[(2, 16, 8)] * 2, (2, 8, 16))]
    counts, gradients = torch.tensor([3, 5]), []
    for *tensors, sizes in (
        [*experts, counts],
        [*map(on_mesh, experts, (None, 1, 1, 2)), on_mesh(counts)],
    ):
        tensors = [tensor.requires_grad_() for tensor in tensors]
        y = ops.grouped_matmul(
            ops.gated_grouped_matmul(*tensors[:3], sizes, "relu"), tensors[3], sizes
        )
        gradients.append(torch.autograd.grad(y.sum(), tensors))
    assert all(torch.equal(x, y.full_tensor()) for x, y in zip(*gradients, strict=True))

    schedule = sharded(matmul(16, 16, 32, "float16", "float32"), "k", mesh)
    *inputs, output = (place.to_torch() for place in schedule.placements.values())
    own = (
        distribute_tensor(x, mesh, [at]).to_local() for x, at in zip((a, b), inputs, strict=True)
    )
    part = on_cpu(schedule.for_rank(rank), *own, np.full((16, 16), np.nan, "float32"))
    total = DTensor.from_local(torch.from_numpy(part), mesh, [output]).full_tensor()
    assert torch.equal(total, a.float() @ b.float().T)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    run_rank(sys.argv[1], int(sys.argv[2]))
