"""The steps of a recurrent layer, as one loop over time whatever the length of the sequence."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from tvm import ir, tirx

from ....relax.ops.elementwise import maximum
from ..loops import allocate, grid, loop, store
from ..registry import loops
from ..scalars import cast, dtype_of, load, opmath, select, widened

type Values = Sequence[ir.Expr]

# Every tensor starts with an axis of directions. The results are the states after each step.
torch.library.define(
    "tvm_tirx_own::recur",
    "(str cell, Tensor inputs, Tensor[] starts, Tensor weight, Tensor bias, Tensor? projection)"
    " -> Tensor[]",
)
recur = torch.ops.tvm_tirx_own.recur.default


@torch.library.register_fake(recur)
def _histories(cell: str, inputs: Tensor, starts: list[Tensor], *weights: Any) -> list[Tensor]:
    return [x.new_empty([*inputs.shape[:3], x.shape[2]]) for x in starts]


def _lstm(inputs: Values, hidden: Values, memory: ir.Expr) -> Values:
    admit, keep, new, show = (x + h for x, h in zip(inputs, hidden, strict=True))
    memory = tirx.sigmoid(keep) * memory + tirx.sigmoid(admit) * tirx.tanh(new)
    return tirx.sigmoid(show) * tirx.tanh(memory), memory


def _gru(inputs: Values, hidden: Values, state: ir.Expr) -> Values:
    reset, keep = (tirx.sigmoid(inputs[gate] + hidden[gate]) for gate in (0, 1))
    new = tirx.tanh(inputs[2] + reset * hidden[2])
    return [new + keep * (state - new)]


# The new states, from each gate's terms of the input and of the hidden state, and the last state.
CELLS: dict[str, Callable[[Values, Values, ir.Expr], Values]] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda x, h, _: [tirx.tanh(x[0] + h[0])],
    "rnn_relu": lambda x, h, state: [maximum(x[0] + h[0], cast(0, dtype_of(state)))],
}


def _multiply(out: tirx.Buffer, weight: tirx.Buffer, rows: Callable[..., ir.Expr]) -> None:
    """`out = rows @ weight.T`, for each direction."""
    with grid(out.shape) as at:
        store(out, at, 0)
        with loop(weight.shape[2]) as k:
            term = rows(*at[:2], k) * widened(load(weight, [at[0], at[2], k]))
            store(out, at, load(out, at) + term)


@loops(recur)
def _recur(outs: Any, cell: str, inputs: Any, starts: Any, *weights: Any) -> None:
    (weight, bias, projection), wide = weights, opmath(dtype_of(inputs))
    (directions, steps, batch, width), size = inputs.shape, starts[-1].shape[2]
    products = allocate([directions, batch, width], wide)
    if projection is not None:
        whole, projected = (allocate(x.shape, wide) for x in starts[::-1])

    def before(state: int, way: ir.Expr, *at: ir.Expr) -> ir.Expr:
        earlier = load(outs[state], [way, step - 1, *at])
        return widened(select(step > 0, earlier, load(starts[state], [way, *at])))

    with loop(steps) as step:
        _multiply(products, weight, lambda *at: before(0, *at))
        with grid(starts[-1].shape) as (way, row, column):
            gates = [column + first for first in range(0, int(width), int(size))]
            given = [widened(load(inputs, [way, step, row, x])) for x in gates]
            own = [load(products, [way, row, x]) + widened(load(bias, [way, x])) for x in gates]
            states = CELLS[cell](given, own, before(-1, way, row, column))
            for out, value in zip(outs, states, strict=True):
                if out is outs[0] and projection is not None:
                    store(whole, [way, row, column], value)
                else:
                    store(out, [way, step, row, column], value)
        if projection is not None:
            _multiply(projected, projection, lambda *at: load(whole, at))
            with grid(projected.shape) as at:
                store(outs[0], [at[0], step, *at[1:]], load(projected, at))
