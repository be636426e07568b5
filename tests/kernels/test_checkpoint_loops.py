"""4-bit checkpoints, read as they lie by plain loops. Each spelling is one fused kernel."""

from types import SimpleNamespace

import numpy as np
import pytest
from binaries import assert_lean
from machines import ALL_CHECKERS, GPU, assert_rounded, mostly_on_the_gpu, poison, product_of
from programs import arguments
from quantised_programs import E4M3, E8M0, f32
from tvm import te, tirx

import tvm_tirx

F16, BF16 = "float16", "bfloat16"
NUMPY = SimpleNamespace(Select=np.where, exp2=np.exp2)


def awq(shift, weight=lambda code, zero, scale: (code - zero).astype(F16) * scale):
    def tensors(n, k):
        groups = k // 128
        return [((k, n // 8), "int32"), ((groups, n // 8), "int32"), ((groups, n), F16), ((8,), 8)]

    def formula(f, j, r, q, z, s, order):
        code, zero = (
            x[at, j // 8] >> shift(f, j % 8, order) & 15 for x, at in [(q, r), (z, r // 128)]
        )
        return weight(code, zero, s[r // 128, j])

    return F16, tensors, formula


def gptq(group, act_order=False, dtype=F16):
    def tensors(n, k):
        groups = k // group
        return [
            ((k // 8, n), "int32"),
            ((groups, n // 8), "int32"),
            ((groups, n), F16),
            ((k,), groups),
        ]

    def formula(f, j, r, q, z, s, g_idx):
        g = g_idx[r] if act_order else r // group
        steps = (q[r // 8, j] >> r % 8 * 4 & 15) - ((z[g, j // 8] >> j % 8 * 4 & 15) + 1)
        return steps.astype(dtype) * s[g, j].astype(dtype)

    return F16, tensors, formula


def in_blocks(scale_dtype, *others):
    return lambda n, k: [((n, k // 32, 16), "uint8"), ((n, k // 32), scale_dtype), *others]


def q4_0(f, j, r, q, s):
    return ((q[j, r // 32, r % 16].astype("int32") >> r % 32 // 16 * 4 & 15) - 8).astype(F16) * s[
        j, r // 32
    ]


def looked_up(f, j, r, q, s, values):
    code = q[j, r // 32, r % 32 // 2].astype("int32") >> r % 2 * 4 & 15
    return (f32(values[code]) * f.exp2(f32(s[j, r // 32] % 4) - 4)).astype(BF16)


def fp4(group, scale_dtype, dtype):
    def formula(f, j, r, q, s):
        return q[j, r].astype(dtype) * s[j, r // group].astype(dtype)

    return BF16, lambda n, k: [((n, k), "float4_e2m1fn"), ((n, k // group), scale_dtype)], formula


def by_digits(f, column, order):
    return (column // 2 + column % 2 * 4) * 4


SPELLINGS = {
    "awq": awq(by_digits),
    "awq by a table": awq(lambda f, column, order: order[column] * 4),
    "awq by a constant": awq(lambda f, column, order: (0x73625140 >> column * 4 & 15) * 4),
    "awq by a choice": awq(lambda f, j, order: f.Select(j % 2 == 0, j * 2, j * 2 + 14)),
    "awq in halves": awq(by_digits, lambda q, z, s: (q.astype(F16) - z.astype(F16)) * s),
    "awq in float32": awq(by_digits, lambda q, z, s: f32(q - z) * f32(s)),
    "gptq": gptq(128),
    "gptq in float32, in groups of 32": gptq(32, dtype="float32"),
    "gptq with act-order": gptq(32, act_order=True),
    "q4_0": (F16, in_blocks(F16), q4_0),
    "mxfp4 by a table": (BF16, in_blocks("uint8", ((16,), BF16)), looked_up),
    "mxfp4": fp4(32, E8M0, "float32"),
    "nvfp4": fp4(16, E4M3, "float32"),
    "nvfp4 in halves": fp4(16, E4M3, BF16),
}


def layer(name, m, n, k):
    """A dtype that is a number stands for int32s below it."""
    dtype, tensors, formula = SPELLINGS[name]
    x = te.placeholder((m, k), dtype, "X")
    stored = [
        te.placeholder(shape, "int32" if isinstance(kind, int) else kind, f"T{number}")
        for number, (shape, kind) in enumerate(tensors(n, k))
    ]
    w, r = (
        te.compute((k, n), lambda r, j: formula(tirx, j, r, *stored)),
        te.reduce_axis((0, k), "r"),
    )
    y = te.compute((m, n), lambda i, j: te.sum(f32(x[i, r]) * f32(w[r, j]), r), "Y")
    return te.create_prim_func([x, *stored, y])


def check(machine, name, m, n, k):
    func, (_, tensors, formula), random = (
        layer(name, m, n, k),
        SPELLINGS[name],
        np.random.default_rng(0),
    )
    x, *stored, y = args = arguments(func)
    for array, (shape, kind) in zip(stored, tensors(n, k), strict=True):
        if isinstance(kind, int) or "int" in kind:
            array[...] = random.integers(
                kind if isinstance(kind, int) else 2**32, size=shape
            ).astype(array.dtype)
        elif kind == "float4_e2m1fn":
            array[...] = random.uniform(-6, 6, shape)
        else:
            array[...] = random.uniform(1 / 64, 1 / 16, shape)
    poison(y)
    machine.run(func, args, ALL_CHECKERS)
    assert_rounded(y, product_of(x, formula(NUMPY, *np.ogrid[:n, :k], *stored)), k)


@mostly_on_the_gpu
@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_is_right(name, machine):
    for shape in [(16, 1056, 1152), (300, 288, 384)] if machine is GPU else [(8, 160, 384)]:
        check(machine, name, *shape)


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_is_one_product(name):
    report = tvm_tirx.explain(layer(name, 16, 4096, 4096), "sm_90a")
    assert all(plan.swap and not plan.threads for plan in report.plans)
    assert repr(report).count("sum over") == 1 and "stands for" in repr(report)


@pytest.mark.sampled
@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_assembles(name, arch):
    assert_lean(tvm_tirx.explain(layer(name, 200, 4096, 4096), arch))
