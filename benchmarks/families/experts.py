"""Grouped products of a mixture of experts, in bf16 unless they are scaled.

With `routing=cuts` the rows are cut at random places, so sizes are very uneven. With `choices` each
row picks a group at random, as under a router that balances its load.
"""

from functools import partial

import torch
from torch.nn import functional

import tvm_tirx.torch as ops
from tvm_tirx import workloads

from ..cases import Case, kind, normal
from ..contenders import compiled, eager, kernel, operators
from .formats import _FP8_TOLERANCE
from .training import step

_MOST_ROWS, _MOST_WEIGHTS = 1 << 16, 1 << 30


def _draw(draw):
    groups = draw.size(8, 256, 8)
    rows, k = groups * draw.size(1, min(4096, _MOST_ROWS // groups)), draw.size(256, 4096, 64)
    n = draw.size(256, min(4096, _MOST_WEIGHTS // groups // k), 64)
    return groups, rows, n, k, draw.choice(["cuts", "choices"])


def _sizes(groups, rows, routing):
    if routing == "choices":
        return torch.randint(groups, (rows,)).bincount(minlength=groups).int()
    cuts = torch.randint(rows + 1, (groups - 1,)).sort().values
    return cuts.diff(prepend=torch.tensor([0]), append=torch.tensor([rows])).int()


def _reference(x, w, sizes):
    return torch.cat([*map(functional.linear, x.split(sizes.tolist()), w)])


def _peer(x, w, ends):
    return torch._grouped_mm(x, w.mT, ends)


def _with_ends(*inputs):
    """PyTorch takes the end of each group, which is summed outside the timing."""
    return *inputs[:-1], inputs[-1].cumsum(0, dtype=torch.int32)


@kind(
    (8, 16384, 4096, 4096, "cuts"),
    (128, 8192, 1536, 2048, "cuts"),
    (64, 16384, 1408, 2048, "choices"),
    (256, 256, 1024, 4096, "choices"),
    draw=_draw,
)
def grouped(groups, rows, n, k, routing="cuts"):
    inputs = [normal(rows, k), normal(groups, n, k), _sizes(groups, rows, routing)]
    tiles = kernel(partial(workloads.grouped_matmul, rows=rows), groups, n, k)
    ours = {"tiles": tiles, **operators(ops.grouped_matmul)}
    return Case(inputs, _reference, ours, {"torch._grouped_mm": eager(_peer).on(_with_ends)})


@kind((8, 16384, 4096, 4096, "cuts"), draw=_draw)
def gathered(groups, rows, n, k, routing="cuts"):
    """Each token goes to two experts, and the kernel gathers the rows."""

    def layer(product):
        return lambda x, w, tokens, sizes: product(x.index_select(0, tokens), w, sizes)

    inputs = [normal(-(-rows // 2), k), normal(groups, n, k), (torch.randperm(rows) // 2).int()]
    tiles = kernel(partial(workloads.expert_layer, rows=rows), groups, n, k)
    ours = {"tiles": tiles.on(lambda x, w, tokens, sizes: (x, w, sizes, tokens))}
    peers = {"index_select, torch._grouped_mm": eager(layer(_peer)).on(_with_ends)}
    return Case([*inputs, _sizes(groups, rows, routing)], layer(_reference), ours, peers)


@kind((128, 16384, 768, 2048, "choices"), draw=_draw)
def gated(groups, rows, n, k, routing):
    """The gate and the up projection are halves of one tensor, which PyTorch takes in one call."""

    def layer(product, x, both, sizes):
        gate, up = product(x, both, sizes).chunk(2, 1)
        return functional.silu(gate) * up

    def ours(x, both, sizes):
        return ops.gated_grouped_matmul(x, *both.chunk(2, 1), sizes)

    inputs = [normal(rows, k), normal(groups, 2 * n, k) * k**-0.5, _sizes(groups, rows, routing)]
    peers = {"torch._grouped_mm, compiled": compiled(partial(layer, _peer)).on(_with_ends)}
    return Case(inputs, partial(layer, _reference), operators(ours), peers)


@kind((32, 16384, 4096, 7168, "choices"), draw=_draw)
def scaled(groups, rows, n, k, routing):
    """fp8 with block scales. PyTorch has none for groups on Hopper, so its operands are bf16."""

    def widened(x, w, of_x, of_w, sizes, dtype=torch.float64):
        of_x, of_w = (scales.repeat_interleave(128, -1)[..., :k] for scales in (of_x, of_w))
        of_w = of_w.repeat_interleave(128, 1)[:, :n]
        return x.to(dtype) * of_x.to(dtype), w.to(dtype) * of_w.to(dtype), sizes

    inputs = [normal(*shape).to(torch.float8_e4m3fn) for shape in [(rows, k), (groups, n, k)]]
    blocks = (rows, -(-k // 128)), (groups, -(-n // 128), -(-k // 128))
    inputs += [0.5 + torch.rand(shape) for shape in blocks] + [_sizes(groups, rows, routing)]
    peer = eager(_peer).on(lambda *x: _with_ends(*widened(*x, dtype=torch.bfloat16)))
    ours, peers = operators(ops.scaled_grouped_matmul), {"torch._grouped_mm in bf16": peer}
    return Case(inputs, lambda *x: _reference(*widened(*x)), ours, peers, _FP8_TOLERANCE)


@kind((8, 16384, 4096, 4096, "cuts"), (64, 16384, 1408, 2048, "choices"), draw=_draw)
def backward(groups, rows, n, k, routing):
    """The product, and both of its gradients."""
    inputs = [normal(rows, n), normal(rows, k), normal(groups, n, k), _sizes(groups, rows, routing)]
    ours = {"operators": eager(partial(step, ops.grouped_matmul))}
    peers = {"torch._grouped_mm": eager(partial(step, _peer)).on(_with_ends)}
    return Case(inputs, partial(step, _reference), ours, peers)
