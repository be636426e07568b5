"""Two-layer models from `transformers`, with random weights and their default settings."""

import copy
import re

import pytest
import torch
import tvm
from exports import build
from machines import RARELY
from relax_models import launches_of, with_tile_programs
from tiny_models import PATCH, WORDS, model_of
from torch.utils._pytree import tree_leaves
from transformers.integrations.executorch import register_dynamic_cache_export_support

from tvm_tirx.relax import attention
from tvm_tirx.torch import to_relax

register_dynamic_cache_export_support()  # `torch.export` needs it to return a cache.


def inputs_of(name, length, is_masked):
    """An image's length is its width in patches."""
    if name == "vit":
        inputs = {"pixel_values": torch.randn(2, 3, 8 * PATCH, length * PATCH).bfloat16()}
        length = 8 * length + 1
    else:
        inputs = {"input_ids": torch.randint(WORDS, (2, length))}
    if is_masked:
        inputs["attention_mask"] = torch.ones(2, length, dtype=torch.int64)
        inputs["attention_mask"][0, -3:] = inputs["attention_mask"][1, :2] = 0
    return inputs


@pytest.mark.parametrize(
    "name, most",
    [("llama", 19), *(pytest.param(*x, marks=RARELY) for x in (("bert", 16), ("vit", 18)))],
)
def test_a_model_has_few_kernels_and_no_fallback(name, most):
    options = {"use_cache": False} if name == "llama" else {}
    program = torch.export.export(model_of(name, 256), (), inputs_of(name, 8, False) | options)
    kinds = launches_of(to_relax(program))
    assert "fallback" not in kinds and len(kinds) <= most


def check(name, is_masked, is_dynamic, device, width):
    model, lengths, options, shapes = model_of(name, width), [8], {}, None
    if is_dynamic:
        lengths = [8, 5, 11] if name == "vit" else [8, 5, 137]
        options = {"interpolate_pos_encoding": True} if name == "vit" else {}
        lengths[0] += name == "vit"  # At the size it was made for, it would not interpolate.
    example = inputs_of(name, lengths[0], is_masked)
    if is_dynamic:
        shapes = {key: {x.ndim - 1: torch.export.Dim.DYNAMIC} for key, x in example.items()}
        shapes |= dict.fromkeys(options)
    program = torch.export.export(model, (), example | options, dynamic_shapes=shapes)
    main, exact = build(to_relax(program), device), copy.deepcopy(model).double()
    for length in lengths:
        inputs = inputs_of(name, length, is_masked)
        wide = {key: x.double() if x.is_floating_point() else x for key, x in inputs.items()}
        with torch.no_grad():
            theirs, truths = model(**inputs, **options), exact(**wide, **options)
        outputs = main(*inputs.values())
        for got, given, truth in zip(outputs, *map(tree_leaves, (theirs, truths)), strict=True):
            assert (got.dtype, got.shape) == (given.dtype, given.shape)
            # Each element is within twice PyTorch's own worst error in bf16.
            room = 2 * (given - truth).abs().max().item()
            torch.testing.assert_close(got.double(), truth, rtol=0, atol=room)


def test_a_tiny_model_on_the_cpu():
    check("gpt2", is_masked=False, is_dynamic=False, device="cpu", width=32)


@pytest.mark.parametrize(
    "name", ["llama", *(pytest.param(x, marks=RARELY) for x in ("qwen3", "gpt2", "bert", "vit"))]
)
def test_a_masked_model_runs_our_attention(name, monkeypatch):
    def fused(kernels, target, mod):
        found.append(tvm.relax.transform.DeadCodeElimination()(fuse(kernels, target, mod)))
        return found[0]

    found, fuse = [], attention.with_attention_fused
    with_tile_programs(monkeypatch)
    monkeypatch.setattr("tvm_tirx.relax.passes.with_attention_fused", fused)
    check(name, is_masked=True, is_dynamic=True, device="cpu", width=32)
    main = found[0]["main"].script()
    assert main.count("tvm_tirx_attention_0") == 2
    assert not re.search(r"\(2, 2, 2, \w+, 8\)", main)  # Keys are not repeated for their group.


@pytest.mark.gpu
@pytest.mark.parametrize("is_dynamic", [False, True], ids=["fixed", "dynamic"])
@pytest.mark.parametrize("is_masked", [False, True], ids=["unmasked", "masked"])
@pytest.mark.parametrize("name", ["llama", "qwen3", "gpt2", "bert", "vit"])
def test_a_model_matches_pytorch(name, is_masked, is_dynamic):
    check(name, is_masked, is_dynamic, "cuda", width=256)
