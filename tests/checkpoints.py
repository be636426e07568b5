"""Random layers in each format of checkpoint, packed as the format's description says."""

from typing import NamedTuple

import torch

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64, device="cpu")
E2M1 = torch.cat([E2M1, -E2M1])
FORMATS = "awq", "gptq", "gptq_v2", "compressed-tensors", "mxfp4", "nvfp4"


class Checkpoint(NamedTuple):
    """`exact` is the weight in float64. `is_integer` weights are rounded before they are used."""

    format: str
    tensors: dict
    exact: torch.Tensor

    def weight(self, dtype):
        return self.exact if "fp4" in self.format else self.exact.to(dtype).double()


def in_words(codes, axis, order=range(8)):
    """Eight codes along the axis to an int32. Its nibble `i` holds number `order[i]`."""
    codes = codes.movedim(axis, -1).long()
    eights = torch.nn.functional.pad(codes, (0, -codes.shape[-1] % 8)).unflatten(-1, (-1, 8))
    words = sum(eights[..., column] << 4 * i for i, column in enumerate(order))
    return (words - (words >> 31 << 32)).int().movedim(-1, axis).contiguous()


def in_bytes(codes):
    return (codes[..., ::2] + 16 * codes[..., 1::2]).byte()


def checkpoint(
    format, n, k, group=128, experts=(), dtype=torch.float16, act_order=False, symmetric=False
):
    codes = torch.randint(16, (*experts, n, k))
    if "fp4" in format:
        return (mxfp4 if format == "mxfp4" else nvfp4)(codes)
    size = (*experts, n, -(-k // group))
    scales = ((0.5 + torch.rand(size)) * torch.randn(size).sign() / (6 * k**0.5)).to(dtype)
    zeros = torch.full(size, 8) if symmetric else torch.randint(16, size) + (format == "gptq")
    steps = torch.rand(*experts, k).argsort() if act_order else torch.arange(k).expand(*experts, k)
    groups = (steps // group)[..., None, :].expand(codes.shape)
    exact = (codes - zeros.gather(-1, groups)) * scales.double().gather(-1, groups)
    indices = (steps // group).int()
    if format == "awq":
        qweight, qzeros = (in_words(x.mT, -1, (0, 2, 4, 6, 1, 3, 5, 7)) for x in (codes, zeros))
        tensors = {"qweight": qweight, "qzeros": qzeros, "scales": scales.mT.contiguous()}
    elif format == "compressed-tensors":
        tensors = {"weight_packed": in_words(codes, -1), "weight_scale": scales}
        tensors |= {"weight_shape": torch.tensor([n, k])}
        tensors |= {} if symmetric else {"weight_zero_point": in_words(zeros, -2)}
        tensors |= {"weight_g_idx": indices} if act_order else {}
    else:
        qzeros = in_words(zeros.mT - int(format == "gptq"), -1)
        tensors = {"qweight": in_words(codes.mT, -2), "qzeros": qzeros, "g_idx": indices}
        tensors |= {"scales": scales.mT.contiguous()}
    return Checkpoint(format, tensors, exact)


def mxfp4(codes):
    size = *codes.shape[:-1], codes.shape[-1] // 32
    scales = torch.randint(116, 123, size, dtype=torch.uint8)
    exact = E2M1[codes] * (2 ** (scales.double() - 127)).repeat_interleave(32, -1)
    return Checkpoint("mxfp4", {"blocks": in_bytes(codes).view(*size, 16), "scales": scales}, exact)


def nvfp4(codes):
    """Its scales are any finite e4m3: zero, subnormal and negative ones too."""
    size = *codes.shape[:-1], codes.shape[-1] // 16
    bits = torch.randint(127, size) + 128 * torch.randint(2, size)
    scales, second = bits.byte().view(torch.float8_e4m3fn), (1 + torch.rand(size[:-2])) / 4096
    exact = E2M1[codes] * scales.double().repeat_interleave(16, -1) * second[..., None, None]
    tensors = {"weight": in_bytes(codes), "weight_scale": scales, "weight_scale_2": second}
    return Checkpoint("nvfp4", tensors, exact)
