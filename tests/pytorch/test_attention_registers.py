"""No kernel of attention spills, on Hopper or on Blackwell."""

import pytest
import torch
from binaries import assert_lean
from machines import RARELY
from test_torch_attention import launches

import tvm_tirx
import tvm_tirx.torch as ops
from tvm_tirx.target import resolve_target
from tvm_tirx.torch.kernels import memo_for

LENGTH = 4096
DOCUMENT, TABLE = torch.zeros(LENGTH, dtype=torch.int32), torch.zeros(8, 257)
OPTIONS = {
    "causal": {"is_causal": True},
    "cap": {"score_mod": lambda x, *_: 30 * torch.tanh(x / 30), "is_causal": True},
    "documents": {"mask_mod": lambda b, h, i, j: (DOCUMENT[i] == DOCUMENT[j]) & (i >= j)},
    "table": {"score_mod": lambda x, b, h, i, j: x + TABLE[h, (i - j).clamp(-128, 128) + 128]},
    "blocks": {
        "score_mod": lambda x, b, h, i, j: x + TABLE[h, 0] * (j - i),
        "mask_mod": lambda b, h, i, j: TABLE[i // 512, j // 128] > DOCUMENT[i] - DOCUMENT[j],
    },
    "dropout": {"dropout_p": 0.1},
    "booleans": {"attn_mask": torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool)},
}


def inputs(size, dtype=torch.bfloat16):
    return [torch.empty(2, 8, LENGTH, size, dtype=dtype, requires_grad=True) for _ in "qkv"]


def batched(size, name, dtype=torch.bfloat16):
    ops.attention(*inputs(size, dtype), **OPTIONS[name]).sum().backward()


def packed(size):
    cuts, tokens = torch.tensor([0, LENGTH]), (x[0].transpose(0, 1) for x in inputs(size))
    ops.varlen_attention(*tokens, cuts, cuts, is_causal=True).sum().backward()


def decode(size, value_size, dtype=torch.bfloat16):
    q, k = torch.empty(2, 16, 1, size, dtype=dtype), torch.empty(2, 1, LENGTH, size, dtype=dtype)
    ops.attention(q, k, k[..., :value_size])


def paged(dtype):
    q, pages = torch.empty(2, 8, 1, 128).bfloat16(), torch.empty(512, 2, 16, 128, dtype=dtype)
    table = torch.zeros(2, 256, dtype=torch.int32)
    ops.paged_attention(q, pages, pages, table, table[:, 0])


CALLS = {
    **{f"{name}-128": (batched, 128, name) for name in OPTIONS},
    **{f"{name}-64": (batched, 64, name) for name in ("cap", "table", "blocks")},
    **{f"packed-{size}": (packed, size) for size in (64, 128, 256)},
    **{f"decode-{sizes[0]}": (decode, *sizes) for sizes in ((128, 128), (256, 256), (576, 512))},
    "causal-256": (batched, 256, "causal"),
    "paged": (paged, torch.bfloat16),
    "paged-fp8": (paged, torch.float8_e4m3fn),
    "float32-64": (batched, 64, "causal", torch.float32),
    "float32-decode": (decode, 128, 128, torch.float32),
}
ALWAYS = ("sm_90a", "packed-256"), ("sm_90a", "cap-64"), ("sm_100a", "decode-576")
CASES = [(arch, name) for arch in ("sm_90a", "sm_100a") for name in CALLS]
CALLS["float32-128"] = batched, 128, "causal", torch.float32
CASES.append(("sm_90a", "float32-128"))  # Blackwell has no backward pass for these.


@pytest.mark.parametrize(
    "arch, name", [x if x in ALWAYS else pytest.param(*x, marks=RARELY) for x in CASES]
)
def test_no_kernel_spills(monkeypatch, arch, name):
    def assembled(program, options, *_):
        reports.append(tvm_tirx.explain(program(resolve_target(arch), *options), arch))

    reports, (call, *arguments) = [], CALLS[name]
    monkeypatch.setattr(launches, "launch", assembled)
    monkeypatch.setattr(launches, "target_of", lambda _: resolve_target(arch))
    memo_for.cache_clear()
    try:
        call(*arguments)
    finally:
        memo_for.cache_clear()
    assert reports
    for report in reports:
        assert_lean(report)
