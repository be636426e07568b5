"""Recurrent networks are right, and their modules do not grow with the sequence."""

from functools import reduce

import pytest
import torch
from exports import build, export, on_each_device
from relax_models import assert_close, launches_of, normal
from torch import nn
from torch.utils._pytree import tree_leaves

from tvm_tirx.torch import to_relax

NETWORKS = {
    "lstm": lambda: nn.LSTM(4, 70),
    "projected": lambda: nn.LSTM(4, 6, 2, bidirectional=True, batch_first=True, proj_size=3),
    "projected without biases": lambda: nn.LSTM(4, 6, bias=False, proj_size=3),
    "gru": lambda: nn.GRU(4, 3, 2, bidirectional=True, dropout=0.5),
    "tanh": lambda: nn.RNN(4, 1, bias=False),
    "relu": lambda: nn.RNN(4, 3, nonlinearity="relu", batch_first=True),
}


@on_each_device
@pytest.mark.parametrize("name", NETWORKS)
def test_the_outputs_and_final_states(name, device):
    torch.manual_seed(0)
    model, x = NETWORKS[name]().eval(), normal(5, 17, 4, dtype=torch.float32)
    with torch.no_grad():
        inputs = x, model(x.flip(0))[1]
        outputs = build(to_relax(torch.export.export(model, inputs)), device)(*tree_leaves(inputs))
        torch.testing.assert_close(outputs, tree_leaves(model(*inputs)))


@on_each_device
def test_one_sequence_in_16_bits(device):
    torch.manual_seed(0)
    model, x = nn.GRU(4, 8).bfloat16().eval(), normal(6, 4)
    outputs = build(to_relax(torch.export.export(model, (x,))), device)(x)
    for got, exact in zip(outputs, model.double()(x.double()), strict=True):
        assert got.dtype == x.dtype
        assert_close(got, exact.detach(), roundings=4)


def test_the_steps_are_one_function():
    def launches(steps):
        x = normal(steps, 2, 4, dtype=torch.float32)
        return launches_of(to_relax(torch.export.export(nn.LSTM(4, 8).eval(), (x,))))

    assert launches(3) == launches(30)


def test_dropout_between_layers_is_refused_in_training():
    program = torch.export.export(nn.GRU(4, 3, 2, dropout=0.5), (torch.ones(2, 5, 4),))
    with pytest.raises(NotImplementedError, match="random numbers"):
        to_relax(program)


@on_each_device
@pytest.mark.parametrize(
    "pieces",
    [
        lambda x: [x[:, t] for t in range(-70, 0)],
        lambda x: x.unbind(-2),
        lambda x: [x[:, t : t + 4 : 2].sum(1) for t in range(-70, -4)],
    ],
)
def test_the_steps_of_a_loop_in_python_share_their_functions(pieces, device):
    def function(x):
        return reduce(lambda state, step: (state / 2 + step).cumsum(1).sin() / 4, pieces(x))

    mod = to_relax(export(function, x := normal(3, 70, 5, dtype=torch.float32)))
    assert len(mod.functions) < 12
    torch.testing.assert_close(*build(mod, device)(x), function(x))
