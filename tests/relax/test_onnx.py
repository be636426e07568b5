"""Models that PyTorch writes as ONNX, through TVM's frontend."""

import copy
import io

import pytest
import torch
import transformers
from machines import RARELY
from relax_models import built, launches_of, on_each_device
from tiny_models import WORDS, model_of
from torch import nn

onnx = pytest.importorskip("onnx")
pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning"
)


class First(nn.Module):
    """A model of `transformers` with one result."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x)[0]


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.layers = (
            nn.LayerNorm(256),
            nn.ModuleList(nn.Linear(256, 256) for _ in "qkvo"),
        )

    def forward(self, x):
        h, (*layers, out) = self.norm(x), self.layers
        q, k, v = (f(h).view(len(x), -1, 4, 64).transpose(1, 2) for f in layers)
        mixed = (q @ k.transpose(2, 3) / 8).softmax(-1) @ v
        return x + out(mixed.transpose(1, 2).flatten(2))


def resnet():
    config = transformers.ResNetConfig(depths=[1], hidden_sizes=[64], embedding_size=16)
    return First(transformers.ResNetModel(config)).half()


MODELS = {  # the model, its input for a batch, and whether the batch is symbolic
    "attention": (lambda: Attention().half(), lambda n: torch.randn(n, 200, 256).half(), False),
    "resnet": (resnet, lambda n: torch.randn(n, 3, 32, 32).half(), True),
    "bert": (
        lambda: First(model_of("bert", 64)).float(),
        lambda n: torch.randint(WORDS, (n, 20)),
        True,
    ),
}


def imported(model, x, is_symbolic=False):
    from tvm.relax.frontend.onnx import from_onnx

    file, axes = io.BytesIO(), {"x": {0: "batch"}} if is_symbolic else None
    options = {"opset_version": 17, "input_names": ["x"], "dynamic_axes": axes}
    torch.onnx.export(model.eval(), (x,), file, dynamo=False, **options)
    return from_onnx(onnx.load_from_string(file.getvalue()))


@on_each_device
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_a_model_matches_pytorch(name, device):
    torch.manual_seed(0)
    make, input_of, is_symbolic = MODELS[name]
    main = built(imported(model := make(), input_of(2), is_symbolic), device)
    for x in map(input_of, [2, 3][: 1 + is_symbolic]):
        truth = copy.deepcopy(model).double()(x.double() if x.is_floating_point() else x)
        room = 2 * (model(x) - truth).abs().max().item()  # twice PyTorch's own worst error
        torch.testing.assert_close(main(x)[0].double(), truth, rtol=0, atol=room)


@RARELY
def test_written_out_attention_is_one_kernel():
    kinds = launches_of(imported(Attention().half(), torch.randn(16, 512, 256).half()))
    assert kinds == [
        "stream",
        "stream",
        "product",
    ]  # The first is the norm with three merged layers.
