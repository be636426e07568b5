"""Layers of 4-bit checkpoints, against cuBLAS on the same weights in 16 bits.

A layer has 50 M weights or more. Integers have groups of 128, and AWQ and GPTQ are in float16, as
their checkpoints are. `act-order` is GPTQ with shuffled groups. The others are in bfloat16.
"""

import torch
from torch.nn import functional
from tvm import te

import tvm_tirx.torch as ops

from ..cases import Case, kind, normal
from ..contenders import eager, kernel, operators
from ..programs import linear
from .experts import _peer, _reference, _sizes, _with_ends

FORMATS = "awq", "gptq", "act-order", "compressed-tensors", "mxfp4", "nvfp4"


def _packed(codes, count, order=None):
    """So many codes of the last axis to an integer. Its nibble `i` holds number `order[i]`."""
    parts = codes.unflatten(-1, (-1, count))
    words = sum(parts[..., at].int() << 4 * i for i, at in enumerate(order or range(count)))
    return words.byte() if count == 2 else words


def _integers(format, codes):
    """With four bits in a scale, 16 bits hold each weight exactly."""
    *stack, n, k = codes.shape
    dtype = torch.bfloat16 if format == "compressed-tensors" else torch.float16
    scales = (torch.randint(8, 16, (*stack, n, k // 128)) * 2.0**-12).to(dtype)
    is_symmetric = format == "compressed-tensors"
    zeros = torch.randint(*(8, 9) if is_symmetric else (1, 16), scales.shape, dtype=torch.uint8)
    groups = (torch.randperm(k) if format == "act-order" else torch.arange(k)) // 128
    weight = (codes.to(dtype) - zeros[..., groups]) * scales[..., groups]
    if is_symmetric:
        return weight, {"weight_packed": _packed(codes, 8), "weight_scale": scales}
    if format == "awq":
        qweight, qzeros = (_packed(x.mT, 8, (0, 2, 4, 6, 1, 3, 5, 7)) for x in (codes, zeros))
        return weight, {"qweight": qweight, "qzeros": qzeros, "scales": scales.mT}
    tensors = {"qweight": _packed(codes, 8).mT, "qzeros": _packed(zeros.mT - 1, 8)}
    return weight, tensors | {"scales": scales.mT, "g_idx": groups.expand(*stack, k)}


def _floats(format, codes):
    group, packed = 32 if format == "mxfp4" else 16, _packed(codes, 2)
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.bfloat16)
    values = torch.cat([magnitudes, -magnitudes])[codes.int()].unflatten(-1, (-1, group))
    if format == "mxfp4":
        bits = torch.randint(117, 121, values.shape[:-1], dtype=torch.uint8)
        scales, tensors = 2 ** (bits - 127.0), {"blocks": packed.unflatten(-1, (-1, 16))}
        tensors["scales"] = bits
    else:
        bits = (64 + 384 * torch.rand(values.shape[:-1])).to(torch.float8_e4m3fn)
        scales, tensors = bits.float() * 2**-15, {"weight": packed, "weight_scale": bits}
        tensors["weight_scale_2"] = torch.tensor(2.0**-15)
    return (values * scales.bfloat16()[..., None]).flatten(-2), tensors


def _layer(format, *shape):
    """A weight in 16 bits, and the same as `load_quantised` gives it."""
    codes = torch.randint(16, shape, dtype=torch.uint8)
    weight, tensors = (_floats if "fp4" in format else _integers)(format, codes)
    return weight, ops.load_quantised(format.replace("act-order", "gptq"), **tensors)


def _case(m, layers, reference, peers, sizes=()):
    """The inputs are `x`, any sizes and the packed tensors, so those are what exceeds L2."""
    weights, modules = zip(*layers, strict=True)
    x = normal(m, weights[0].shape[-1]).to(weights[0].dtype)
    packed = [buffer for module in modules for buffer in module.buffers()]

    def as_modules(x, *rest):
        copies, tensors = [ops.QuantisedWeight() for _ in modules], iter(rest[len(sizes) :])
        for copy, module in zip(copies, modules, strict=True):
            copy.layout = module.layout
            for name, _ in module.named_buffers():
                setattr(copy, name, next(tensors))
        return x, rest[0] if sizes else None, *copies

    def ours(x, sizes, weight, up=None):
        return ops.quantised_linear(x, weight, None, "silu" if up else None, up=up, sizes=sizes)

    def in_16_bits(x, *rest):
        given = x, *(weight.clone() for weight in weights), *rest[: len(sizes)]
        return _with_ends(*given) if sizes else given

    def exact(x, *rest):
        return reference(x, *(weight.double() for weight in weights), *rest[: len(sizes)])

    contenders = {name: x.on(as_modules) for name, x in operators(ours).items()}
    peers = {name: eager(peer).on(in_16_bits) for name, peer in peers.items()}
    return Case([x, *sizes, *packed], exact, contenders, peers)


def _draw(draw, least, most):
    """From 50 M to 300 M weights, with N / K from 1 / 4 to 8."""
    weights, aspect = draw.size(50_000_000, 300_000_000), draw.size(4, 128) / 16
    k = round((weights / aspect) ** 0.5 / 128) * 128
    return draw.choice(FORMATS), draw.size(least, most), -int(-weights // k // 128) * 128, k


def _linear(format, m, n, k):
    peers = {"cuBLAS in 16 bits": functional.linear}
    return _case(m, [_layer(format, n, k)], functional.linear, peers)


@kind(*((x, 16, 14336, 4096) for x in FORMATS), draw=lambda draw: _draw(draw, 1, 16))
def decode(format, m, n, k):
    return _linear(format, m, n, k)


@kind(
    *((x, m, 14336, 4096) for x in ("awq", "nvfp4") for m in (128, 4096)),
    draw=lambda draw: _draw(draw, 17, 8192),
)
def prefill(format, m, n, k):
    return _linear(format, m, n, k)


@kind(("awq", 16, 14336, 4096), ("awq", 2048, 14336, 4096), draw=lambda draw: _draw(draw, 1, 8192))
def gated(format, m, n, k):
    def layer(x, gate, up):
        return functional.silu(functional.linear(x, gate)) * functional.linear(x, up)

    return _case(m, [_layer(format, n, k) for _ in "gu"], layer, {"cuBLAS in 16 bits": layer})


@kind(
    *((x, m, 14336, 4096) for x in FORMATS[:3] for m in (16, 2048)),
    draw=lambda draw: (draw.choice(FORMATS[:3]), draw.size(1, 8192), *draw.mnk(128)[1:]),
)
def loops(format, m, n, k):
    """Plain loops that read the checkpoint's tensors as they lie."""
    weight, stored = _integers(format, torch.randint(16, (n, k), dtype=torch.uint8))
    tensors = [
        x.contiguous() if x.is_floating_point() else x.int().contiguous() for x in stored.values()
    ]

    def program():
        forms = ((x.shape, str(x.dtype).removeprefix("torch.")) for x in tensors)
        x, (q, z, s, *order) = (
            te.placeholder((m, k), "float16"),
            (te.placeholder(*y) for y in forms),
        )

        def weight(j, r):
            g = order[0][r] if format == "act-order" else r // 128
            if format == "awq":
                shift = (j % 8 // 2 + j % 2 * 4) * 4
                code, zero = q[r, j // 8] >> shift & 15, z[g, j // 8] >> shift & 15
            else:
                code, zero = q[r // 8, j] >> r % 8 * 4 & 15, (z[g, j // 8] >> j % 8 * 4 & 15) + 1
            return (code - zero).astype("float16") * s[g, j]

        total = linear(x, te.compute((n, k), weight, "W"))
        y = te.compute((m, n), lambda i, j: total[i, j].astype("float16"), "Y")
        return te.create_prim_func([x, q, z, s, *order, y])

    peers = {"cuBLAS in 16 bits": eager(functional.linear).on(lambda x, *_: (x, weight.clone()))}
    inputs, ours = [normal(m, k, dtype="float16"), *tensors], {"tvm.compile": kernel(program)}
    return Case(inputs, lambda x, *_: functional.linear(x, weight.double()), ours, peers)


def _draw_experts(draw):
    groups = draw.size(8, 64, 8)
    sizes = groups * draw.size(1, 512), *(draw.size(256, 4096, 128) for _ in "nk")
    return draw.choice(["compressed-tensors", "mxfp4", "nvfp4"]), groups, *sizes


@kind(("mxfp4", 32, 64, 5760, 2880), ("mxfp4", 32, 8192, 5760, 2880), draw=_draw_experts)
def experts(format, groups, rows, n, k):
    sizes, peers = [_sizes(groups, rows, "choices")], {"torch._grouped_mm in 16 bits": _peer}
    return _case(rows, [_layer(format, groups, n, k)], _reference, peers, sizes)
