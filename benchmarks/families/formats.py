"""Products `A @ B.T` of fp8, tf32, integer and 2:4 sparse operands."""

from functools import partial
from itertools import combinations

import torch
from torch.nn import functional
from tvm import te
from tvm.script import tirx as T

import tvm_tirx.torch as ops
from tvm_tirx import tile
from tvm_tirx.formats import sparse_index

from ..cases import Case, Draw, kind, normal
from ..contenders import Contender, eager, kernel, operators, pytorch
from ..programs import (
    DTYPE,
    FP8,
    block_scaled,
    contraction,
    f32,
    function,
    linear,
    placeholders,
    product,
)

_LAYER = 4096, 14336, 4096
_FP8_TOLERANCE = 2**-7  # Hopper's MMA keeps about 14 bits of a sum.


def _fp8(rows, columns):
    return (64 * normal(rows, columns)).clamp(-448, 448).to(torch.float8_e4m3fn)


def _scaled_mm(a, b, scale_a, scale_b):
    return torch._scaled_mm(a, b.T, scale_a, scale_b.T, out_dtype=torch.bfloat16)


@kind(
    (*_LAYER, "tensor"),
    (*_LAYER, "row"),
    draw=lambda draw: (*draw.mnk(16), draw.choice(["tensor", "row"])),
)
def fp8(m, n, k, scales):
    rows = (m, n) if scales == "row" else (1, 1)

    def program():
        a, b = placeholders(FP8, A=(m, k), B=(n, k))
        sa, sb = placeholders("float32", SA=(rows[0], 1), SB=(rows[1], 1))

        def scaled(total, i, j):
            return total * sa[i, 0] * sb[j, 0] if scales == "row" else total * sa[0, 0] * sb[0, 0]

        return function([a, b, sa, sb], linear(a, b), scaled)

    def reference(a, b, sa, sb):
        return (a * sa) @ (b * sb).T

    inputs = [_fp8(m, k), _fp8(n, k), *((1 + torch.rand(count, 1)) / 64 for count in rows)]
    ours = {"tvm.compile": kernel(program), **operators(ops.scaled_matmul)}
    return Case(inputs, reference, ours, {"torch._scaled_mm": eager(_scaled_mm)}, _FP8_TOLERANCE)


def block_scaled_tiles(M, N, K):
    @T.prim_func
    def main(
        A: T.Buffer((M, K), FP8),
        B: T.Buffer((N, K), FP8),
        SA: T.Buffer((M, K // 128), "float32"),
        SB: T.Buffer((N // 128, K // 128), "float32"),
        C: T.Buffer((M, N), DTYPE),
    ):
        for m in T.parallel(T.ceildiv(M, 128)):
            for n in T.parallel(N // 128):
                total = tile.zeros((128, 128), "float32")
                for k in range(K // 128):
                    a = tile.load(A, [m * 128, k * 128], (128, 128))
                    b = tile.load(B, [n * 128, k * 128], (128, 128))
                    sa = tile.reshape(tile.load(SA, [m * 128, k], (128, 1)), (128,))
                    total += tile.dot(a, b.T) * sa[:, None] * SB[n, k]
                tile.store(C, [m * 128, n * 128], total)

    return main


def block_scaled_dots(M, N, K):
    """`dot_scaled` takes the bits of e8m0 scales, and for B too a scale for each row."""

    @T.prim_func
    def main(
        A: T.Buffer((M, K), FP8),
        B: T.Buffer((N, K), FP8),
        SA: T.Buffer((M, K // 128), "uint8"),
        SB: T.Buffer((N, K // 128), "uint8"),
        C: T.Buffer((M, N), DTYPE),
    ):
        for m in T.parallel(T.ceildiv(M, 128)):
            for n in T.parallel(N // 128):
                total = tile.zeros((128, 128), "float32")
                for k in range(K // 128):
                    a = tile.load(A, [m * 128, k * 128], (128, 128))
                    b = tile.load(B, [n * 128, k * 128], (128, 128))
                    sa = tile.load(SA, [m * 128, k], (128, 1))
                    sb = tile.load(SB, [n * 128, k], (128, 1))
                    total = tile.dot_scaled(a, sa, b.T, sb, total)
                tile.store(C, [m * 128, n * 128], total)

    return main


def _draw_blocks(draw):
    """cuBLAS needs these multiples."""
    return draw.size(1, 16384, 4), draw.mnk(128)[1], draw.size(512, 16384, 512)


@kind(_LAYER, (128, 7168, 2048), draw=_draw_blocks)
def fp8_blocks(m, n, k):
    """1 x 128 scales on A and 128 x 128 on B. They are powers of two, which e8m0 holds too."""

    def reference(a, b, sa, sb):
        sb = sb.repeat_interleave(128, 0)
        return (a * sa.repeat_interleave(128, 1)) @ (b * sb.repeat_interleave(128, 1)).T

    def as_e8m0(a, b, sa, sb):
        scales = sa, sb.repeat_interleave(128, 0)
        return a, b, *((x.view(torch.int32) >> 23).byte() for x in scales)

    scales = [2.0 ** torch.randint(-8, -4, (rows, k // 128)) for rows in (m, n // 128)]
    ours = {
        "tvm.compile": kernel(block_scaled, m, n, k),
        **operators(ops.scaled_matmul),
        "tiles": kernel(block_scaled_tiles, m, n, k),
        "tiles, dot_scaled": kernel(block_scaled_dots, m, n, k).on(as_e8m0),
    }
    peer = eager(_scaled_mm).on(lambda a, b, sa, sb: (a, b, sa.T.contiguous().T, sb))
    inputs = [_fp8(m, k), _fp8(n, k), *scales]
    return Case(inputs, reference, ours, {"torch._scaled_mm": peer}, _FP8_TOLERANCE)


@kind(_LAYER, draw=Draw.mnk)
def tf32(m, n, k):
    def matmul(a, b):
        torch.set_float32_matmul_precision("high")
        try:
            return a @ b.T
        finally:
            torch.set_float32_matmul_precision("highest")

    ours = kernel(lambda: product(m, n, k, "float32").with_attr("tvm_tirx.allow_tf32", True))
    inputs = [normal(rows, k, dtype="float32") for rows in (m, n)]
    return Case(inputs, functional.linear, {"tvm.compile": ours}, {"eager": eager(matmul)}, 2**-6)


@kind(_LAYER, draw=lambda draw: (draw.size(32, 8192), *draw.mnk(16)[1:]))
def int8(m, n, k):
    def program():
        a, b = placeholders("int8", A=(m, k), B=(n, k))
        c = contraction(m, n, k, lambda i, j, r: a[i, r].astype("int32") * b[j, r].astype("int32"))
        return te.create_prim_func([a, b, c])

    inputs = [torch.randint(-128, 128, (rows, k), dtype=torch.int8) for rows in (m, n)]
    ours, peers = {"tvm.compile": kernel(program)}, pytorch(lambda a, b: torch._int_mm(a, b.T))
    return Case(inputs, lambda a, b: a.double() @ b.double().T, ours, peers, tolerance=0)


@kind((16, 14336, 4096), draw=lambda draw: (draw.size(1, 256), *draw.mnk(128)[1:]))
def int4_weights(m, n, k):
    """A byte holds two weights plus 8, the first in its low bits. Each 128 share a scale."""

    def program():
        x, scales = placeholders(X=(m, k), S=(n, k // 128))
        (packed,) = placeholders("uint8", packed=(n, k // 2))

        def weight(j, r):
            code = (packed[j, r // 2].astype("int32") >> (r % 2 * 4)) & 15
            return (code - 8).astype(DTYPE) * scales[j, r // 128]

        return function([x, packed, scales], linear(x, te.compute((n, k), weight, "W")))

    def dequantised(x, packed, scales):
        codes = torch.stack([packed & 15, packed >> 4], -1).flatten(1).to(x.dtype)
        return x, (codes - 8) * scales.repeat_interleave(128, 1)

    def repacked(x, packed, scales):
        weights = torch._convert_weight_to_int4pack(packed << 4 | packed >> 4, 8)
        return x, weights, 128, torch.stack([scales.T, torch.zeros_like(scales.T)], -1)

    # With five bits in a scale, bfloat16 holds each weight exactly.
    scales = (torch.randint(8, 32, (n, k // 128)) * 2.0**-12).bfloat16()
    inputs = [normal(m, k), torch.randint(256, (n, k // 2), dtype=torch.uint8), scales]
    peers = {
        "eager, in bf16": eager(functional.linear).on(dequantised),
        "torch._weight_int4pack_mm": eager(torch._weight_int4pack_mm).on(repacked),
    }
    ours = {"tvm.compile": kernel(program)}
    return Case(inputs, lambda *inputs: functional.linear(*dequantised(*inputs)), ours, peers)


@kind(_LAYER, draw=lambda draw: tuple(draw.size(512, 8192, 64) for _ in "mnk"))
def sparse(m, n, k):
    """A is 2:4 sparse, and comes as its kept values and their positions."""

    def program():
        values, b = placeholders(A=(m, k // 2), B=(n, k))
        (positions,) = placeholders("uint8", positions=(m, k // 8))

        def term(i, j, r):
            return f32(values[i, r]) * f32(b[j, sparse_index(positions[i, r // 4], r)])

        return function([values, positions, b], contraction(m, n, k // 2, term))

    def dense(values, positions, b):
        places = torch.stack([positions >> shift & 3 for shift in (0, 2, 4, 6)], -1)
        groups = values.new_zeros(m, k // 4, 4)
        return groups.scatter(2, places.view(m, -1, 2).long(), values.view(m, -1, 2)).flatten(1), b

    def compressed(*inputs):
        a, b = dense(*inputs)
        return torch._cslt_compress(a), b.T

    def cusparselt(by_columns, *example):
        # Unlike `torch._cslt_sparse_mm_search`, this also gives the algorithm's split of K.
        options = None, None, None, by_columns
        options += tuple(torch._C._cusparselt.mm_search(*example, *options)[:3])
        return lambda a, b: torch._cslt_sparse_mm(a, b, *options).transpose(0, int(by_columns))

    pairs = torch.tensor([first | second << 2 for first, second in combinations(range(4), 2)])
    low, high = pairs[torch.randint(len(pairs), (2, m, k // 8))]
    inputs = [normal(m, k // 2), (low | high << 4).byte(), normal(n, k)]
    peers = {
        "eager, dense": eager(functional.linear).on(dense),
        "cuSPARSELt": Contender(partial(cusparselt, False), compressed, tunes=True),
        "cuSPARSELt, by columns": Contender(partial(cusparselt, True), compressed, tunes=True),
    }
    ours = {"tvm.compile": kernel(program)}
    return Case(inputs, lambda *inputs: functional.linear(*dense(*inputs)), ours, peers)
