"""Helpers for the tests of `torch.compile`, which make it claim on the CPU as on a GPU."""

from copy import deepcopy

import ml_dtypes
import pytest
import torch
from machines import SIMULATOR
from relax_models import normal
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

from tvm_tirx import explain
from tvm_tirx.torch.backend import Report, claim_regions, claims, launches, replace


@pytest.fixture(scope="module", autouse=True)
def claiming_the_cpu():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(claims, "device_objection", lambda _: None)
        yield


@pytest.fixture(autouse=True)
def afresh():
    torch.compiler.reset()
    with torch._inductor.config.patch(fx_graph_cache=False):
        yield


def claimed(function, *inputs, mode="fake"):
    """The function's ATen graph with our regions in it, which runs with no code of Inductor's."""
    module, report = make_fx(function, select_decomp_table(), mode)(*inputs), Report()
    view_to_reshape(module)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(replace, "build_all", lambda programs: [None] * len(programs))
        claim_regions(module.graph, report)
    module.graph.lint()
    module.recompile()
    return module, report


def kernels_of(module):
    texts = [
        x.args[0] if x.target is launches.REGION else x.kwargs.get("program")
        for x in module.graph.nodes
    ]
    return [explain(launches._from_text(None, x), "sm_90a") for x in texts if x]


def steps_of(report):
    return [" ".join(x for x in y.operators if x != "convert_element_type") for y in report.claimed]


def assert_as_close_as_eager(actual, function, *inputs):
    """`function` is a module, or takes only tensors."""
    wide = deepcopy(function).double() if isinstance(function, torch.nn.Module) else function
    exact = wide(*(x.double() if x.is_floating_point() else x for x in inputs))
    results = map(tree_leaves, (actual, function(*inputs), exact))
    for ours, theirs, right in zip(*results, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        rounding = torch.finfo(ours.dtype).eps * right.abs().max()
        assert (ours - right).abs().max() <= 2 * (theirs - right).abs().max() + rounding


def tensors(*shapes, device="cpu", dtype=torch.bfloat16):
    made = (normal(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes))
    return [(x * (x.shape[-1] ** -0.5 if at else 1)).to(device) for at, x in enumerate(made)]


def rms_norm(x, gain):
    wide = x.float() if x.element_size() < 4 else x
    return (wide * torch.rsqrt(wide.square().mean(-1, True) + 1e-5)).to(x.dtype) * gain


def simulated(program, options, *arguments):
    """In the place of `launches.launch`."""
    arguments = [x.view(-1).view(x.shape) if x.is_contiguous() else x for x in arguments]
    arrays = [
        x.view(torch.int16).numpy().view(ml_dtypes.bfloat16) if x.is_floating_point() else x.numpy()
        for x in arguments
    ]
    SIMULATOR.run(program(None, *options), arrays, check=True)
