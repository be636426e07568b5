"""Imported operators mean what PyTorch says, on the inputs that its database leaves out."""

import math

import pytest
import torch
import torch.nn.functional as F
import tvm
from exports import compiled, export, imported, in_float64, on_each_device
from relax_models import with_tile_programs
from torch.export import Dim
from torch.utils._pytree import tree_leaves

from tvm_tirx.torch import to_relax

EDGES = torch.tensor([-math.inf, -2.5, -0.0, math.nan, 0.5, 3.0, math.inf, 1.0])


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def check(function, device, *inputs, main=None, roundings=2):
    """Every element is within a few of its type's roundings of its result's largest."""
    outputs = (main or imported(function, device, *inputs))(*inputs)
    references = tree_leaves(function(*inputs)), in_float64(function, *inputs)
    for at, (got, given, exact) in enumerate(zip(outputs, *references, strict=True)):
        got, given, exact = map(torch.as_tensor, (got, given, exact))
        assert (got.dtype, got.shape) == (given.dtype, given.shape), at
        room = 0
        if got.is_floating_point() and got.numel():
            largest = exact.nan_to_num(0, 0, 0).abs().max().item()
            room = roundings * torch.finfo(got.dtype).eps / 2 * largest
        torch.testing.assert_close(
            got.double(),
            exact.double(),
            rtol=0,
            atol=room,
            equal_nan=True,
            msg=f"{at}: {{}}".format,
        )


@on_each_device
def test_indices_factors_and_types(device):
    def function(h, numbers):
        mask = numbers != 0
        return (
            h[:, -1] * 2,
            h[-2:, numbers[0] - 5],
            torch.add(h, h, alpha=2),
            numbers * 0.5,
            numbers // -2,
            mask.cumsum(-1),
            mask + mask,
            numbers.to(torch.uint8) - 7,
        )

    check(function, device, normal(3, 5, 16), torch.tensor([[5, 6, 7, 0, 8, 9]]))


@on_each_device
def test_nan_and_infinity_go_through(device):
    def function(x):
        image = x.view(1, 2, 4)
        return (
            *(x.relu(), x.clamp(-1, 1), F.relu6(x), x.maximum(x.flip(0)), x * 0, x / 0),
            *(x.clamp(max=x[5]), x.clamp(x.flip(0), x.roll(1))),
            *(x != x, ~(x > 0), x.bool(), x.view(2, 4).amax(1), x.argmin()),
            *(*F.max_pool2d(image, 2, return_indices=True), F.adaptive_max_pool2d(image, 1)),
            *(F.avg_pool2d(image, 2), *x.sort(), *x.cummax(0), x.median()),
        )

    check(function, device, EDGES)


@on_each_device
def test_ordinary_layers_in_bf16(device):
    def function(x):
        norms = F.layer_norm(x, (16,)), F.instance_norm(x), F.group_norm(x, 2)
        return *norms, x.norm(dim=1), x.amax(1), *x.min(1)

    check(function, device, normal(2, 8, 16, 16))


@on_each_device
def test_a_long_sum_in_16_bits(device):
    check(lambda x: (x.sum((1, 2, 3)), x.mean(), x.var()), device, normal(4, 64, 96, 96).abs())


@on_each_device
def test_norms_far_from_zero(device):
    x = normal(2, 8, 64, dtype=torch.float32) + 1e4
    check(lambda x: (F.group_norm(x, 2), F.layer_norm(x, (64,)), x.std(1)), device, x, roundings=16)


@on_each_device
def test_norms_over_a_negative_axis_of_one_element(device):
    def function(x):
        return (
            *(x.norm(dim=-1), x.norm(3, -1, True), x.norm(dim=-1).unsqueeze(-1) * x),
            *(torch.linalg.vector_norm(x[None], 1, (0, -1)), torch.cdist(x[:0], x, math.inf)),
            *(torch.cdist(x, x[:3], 1.5), F.pdist(x)),
        )

    check(function, device, normal(5, 1, dtype=torch.float32), roundings=4)


@on_each_device
def test_sampling_far_along_the_axes_of_a_volume(device):
    def function(x, grid):
        paddings = "zeros", "border", "reflection"
        return [F.grid_sample(x, grid, padding_mode=way, align_corners=False) for way in paddings]

    x, grid = (
        normal(*shape, dtype=torch.float32) for shape in ((1, 2, 3, 50, 999), (1, 4, 5, 6, 3))
    )
    check(function, device, x, grid, roundings=4)


def test_attention_copies_no_keys_to_group_or_transpose_them():
    q, k = normal(2, 8, 3, 64), normal(2, 2, 50, 64)
    program = export(lambda *x: F.scaled_dot_product_attention(*x, enable_gqa=True), q, k, k + 1)
    with tvm.target.Target({"kind": "cuda", "arch": "sm_90a"}):
        main = tvm.relax.get_pipeline("tvm_tirx")(to_relax(program))["main"].script()
    assert "tvm_tirx_attention" in main and "broadcast" not in main
    assert "transpose" not in main


@on_each_device
def test_attention_keeps_nan_and_the_least_float(device, monkeypatch):
    """A row of the least float is a mean, one that is hidden is zero, and a hidden NaN spreads."""

    def function(q, k, v, seen):
        filled = q.new_zeros(seen.shape).masked_fill(~seen, torch.finfo(q.dtype).min)
        return [F.scaled_dot_product_attention(q, k, v, x, enable_gqa=True) for x in (seen, filled)]

    if device == "cpu":
        with_tile_programs(monkeypatch)
    q, k, v = normal(3, 4, 140, 16), normal(3, 2, 200, 16), normal(3, 2, 200, 16).roll(1, -1)
    seen = torch.ones(3, 1, 140, 200, dtype=torch.bool).tril(-2)
    k[1, 0, 199, 3] = v[2, 1, 199, 5] = q[0, 1, 0, 0] = math.nan
    check(function, device, q, k, v, seen, roundings=4)


@on_each_device
def test_attention_with_negative_scores_shared_heads_and_a_mask(device):
    def function(q, k, v, mask):
        attend = F.scaled_dot_product_attention
        return (
            attend(q.abs(), -2 * k.abs(), v, is_causal=True, enable_gqa=True),
            attend(q, k, v[..., :32], enable_gqa=True),
            attend(q[0, :2], k[0], v[0], mask, scale=0.3),
        )

    q, k, v = (
        normal(1, heads, 5, 96, dtype=torch.float16).roll(i, -1)
        for i, heads in enumerate((4, 2, 2))
    )
    check(function, device, q, k, v, torch.ones(5, 5).tril(-1).bool(), roundings=4)


@on_each_device
def test_an_index_out_of_range_stays_inside_its_tensor(device):
    def function(table, places):
        written = table.index_put([places], -table[:4])
        return F.embedding(places, table), table[:, 0].gather(0, places), written

    table, places = normal(6, 8), torch.tensor([-1, 6, -(2**40), 2**40])
    rows, elements, written = imported(function, device, table, places % 6)(table, places)
    assert torch.equal(rows, table[[5, 5, 0, 5]])
    assert torch.equal(elements, table[[5, 5, 0, 5], 0])
    assert torch.equal(written, torch.cat([table[:5], -table[:1]]))


@on_each_device
def test_sizes_that_are_symbolic(device):
    def function(x, doubled):
        n, image = x.shape[0], x.T[None, :, :, None].expand(1, 4, -1, 3)
        return (
            *(x[-1], x[1::2] * n**-0.5, torch.cat([x, doubled]).flatten().cumsum(0)),
            *(x.topk(2, 0), x.softmax(0), x.var(0), torch.arange(n) - n // 2, n + 1),
            F.conv2d(image, doubled[:3].reshape(1, 4, 3, 1), stride=2, padding=1).relu(),
            F.max_pool2d(image, 2).flatten(1),
        )

    length = Dim("length", min=6, max=500)
    example = normal(8, 4, dtype=torch.float32), normal(16, 4, dtype=torch.float32)
    main = imported(function, device, *example, dynamic=({0: Dim.DYNAMIC}, {0: Dim.DYNAMIC}))
    for n in (6, 301):
        inputs = (normal(size, 4, dtype=torch.float32) for size in (n, 2 * n))
        check(function, device, *inputs, main=main, roundings=16)

    main = imported(lambda x: x.view(-1, 8).sum(0), device, example[1], dynamic=({0: 2 * length},))
    check(lambda x: x.view(-1, 8).sum(0), device, example[1][:12], main=main, roundings=4)
    for size in (10, 13, 1002):
        with pytest.raises(ValueError, match=r"axis 0 of .* was exported as 2\*"):
            main(torch.zeros(size, 4))


@on_each_device
def test_sizes_and_branches_that_depend_on_data(device):
    def function(x):
        branch = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
        picked = x[x > 0]
        return (
            branch,
            picked,
            picked.sum(),
            x[: (x < 0).sum().item() - 9 : 2],
            x * x.min().item(),
            x.long().unique(),
        )

    x = normal(9, dtype=torch.float32) * 2
    main = imported(function, device, x)
    for values in (x + 1, -x.abs()):
        check(function, device, values, main=main, roundings=4)


def test_an_assertion_is_checked_at_run_time():
    def function(x):
        torch._assert_async(x.min() > 0, "not positive")
        return x.log()

    main = imported(function, "cpu", torch.ones(3))
    assert main(torch.ones(3))[0].tolist() == [0, 0, 0]
    with pytest.raises(ValueError, match="not positive"):
        main(-torch.ones(3))


@on_each_device
def test_an_input_is_updated_in_place(device):
    def function(cache, row, place):
        before = cache.clone()
        return before, cache.index_copy_(0, place, row.relu_()).sum(0)

    inputs = normal(4, 8), normal(1, 8), torch.tensor([2])
    ours, theirs = ([x.to(where, copy=True) for x in inputs] for where in (device, "cpu"))
    main = compiled(to_relax(export(function, *(x.clone() for x in inputs))), device)
    outputs = main(*map(tvm.runtime.from_dlpack, ours))
    got = [x.cpu() for x in (*map(torch.from_dlpack, outputs), *ours)]
    torch.testing.assert_close(got, [*function(*theirs), *theirs])
