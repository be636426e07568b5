"""The maths of `linear_cross_entropy`. As in `programs.py`, each program takes a target first."""

import math
from collections.abc import Callable
from typing import NamedTuple

from tvm import ir, te, tirx
from tvm.target import Target

from ..ir import substitute
from ..problem.recognise import ADD_IN_MEMORY
from ..schedule import define_function, define_tensor
from .kernels import Layout
from .programs import Size, _like, _matrix, _product, _times, _wide

# The logits' gradients are stored times this. They are at most 1, and most are near one over the
# number of classes, where float16 has few bits or none.
GAIN = 2.0**15

type Element = Callable[[ir.Var, ir.Var], ir.Expr]


class Criterion(NamedTuple):
    ignore_index: int
    label_smoothing: float


class Chunk(NamedTuple):
    """The sizes and layouts for some of the tokens. Its methods declare their tensors."""

    tokens: Size
    classes: int
    features: int
    x_layout: Layout
    weight_layout: Layout
    logits_stride: int

    def x(self) -> te.Tensor:
        return _matrix("x", self.tokens, self.features, self.x_layout)

    def weight(self) -> te.Tensor:
        return _matrix("weight", self.classes, self.features, self.weight_layout)

    def bias(self, has_bias: bool) -> list[te.Tensor]:
        return [define_tensor((self.classes,), self.x_layout.dtype, "bias")] * has_bias

    def target(self) -> te.Tensor:
        return define_tensor((self.tokens,), "int64", "target")

    def logits(self) -> te.Tensor:
        shape, strides = (self.tokens, self.classes), (self.logits_stride, 1)
        return define_tensor(shape, self.x_layout.dtype, "logits", strides=strides)


class _Softmax:
    """The cross-entropy of each row of logits with its target, and its gradient."""

    def __init__(self, logit: Element, classes: int, target: te.Tensor, criterion: Criterion):
        self._logit, self._classes, self._target = logit, classes, target
        self._ignored, self._smoothing = criterion
        self._top = self._reduced(te.max, logit, "top")
        self._total = self._reduced(te.sum, self._exponential, "exponentials")

    def losses(self) -> te.Tensor:
        picked = self._reduced(
            te.sum, lambda i, j: self._at_target(i, j, self._logit(i, j)), "picked"
        )
        summed = self._reduced(te.sum, self._logit, "summed")

        def loss(i: ir.Var) -> ir.Expr:
            excess = self._top[i] - picked[i]
            if self._smoothing:
                over_mean = self._top[i] - _times(1 / self._classes, summed[i])
                excess = _times(1 - self._smoothing, excess) + _times(self._smoothing, over_mean)
            return self._if_counted(i, excess + te.log(self._total[i]))

        return te.compute(self._target.shape, loss, "losses")

    def gradient(self, i: ir.Var, j: ir.Var, factor: ir.Expr) -> ir.Expr:
        """That of row `i`'s loss in its logit `j`, times the factor."""
        factor = self._if_counted(i, factor)
        value = self._exponential(i, j) * (factor / self._total[i])
        if self._smoothing:
            value -= _times(self._smoothing / self._classes, factor)
        return value - self._at_target(i, j, _times(1 - self._smoothing, factor))

    def _exponential(self, i: ir.Var, j: ir.Var) -> ir.Expr:
        return te.exp(self._logit(i, j) - self._top[i])

    def _at_target(self, i: ir.Var, j: ir.Var, value: ir.Expr) -> ir.Expr:
        """Zero but in the target's column. No target is an index, so none can be out of bounds."""
        return tirx.Select(
            j.astype("int32") == self._target[i].astype("int32"), value, _like(0, value)
        )

    def _if_counted(self, i: ir.Var, value: ir.Expr) -> ir.Expr:
        """Zero where the target is ignored, and NaN where it is no class."""
        target = self._target[i]
        checked = tirx.Select(
            tirx.all(target >= 0, target < self._classes), value, _like(math.nan, value)
        )
        return tirx.Select(target == tirx.const(self._ignored, "int64"), _like(0, value), checked)

    def _reduced(self, reducer: Callable, term: Element, name: str) -> te.Tensor:
        j = te.reduce_axis((0, self._classes), "j")
        return te.compute(self._target.shape, lambda i: reducer(term(i, j.var), j), name)


def losses(_: Target, chunk: Chunk, has_bias: bool, criterion: Criterion) -> tirx.PrimFunc:
    """Each token's loss, from logits that are never rounded."""
    x, weight, bias, target = chunk.x(), chunk.weight(), chunk.bias(has_bias), chunk.target()
    softmax = _Softmax(_biased(_product(x, weight), bias), chunk.classes, target, criterion)
    return define_function(x, weight, *bias, target, softmax.losses())


def logits(_: Target, chunk: Chunk, has_bias: bool) -> tirx.PrimFunc:
    x, weight, bias = chunk.x(), chunk.weight(), chunk.bias(has_bias)
    return _overwriting(chunk.logits(), _biased(_product(x, weight), bias), x, weight, *bias)


def logit_gradients(
    _: Target, chunk: Chunk, is_weighted: bool, criterion: Criterion
) -> tirx.PrimFunc:
    """Gives each token's loss, and overwrites its logits with `GAIN` times their gradient."""
    z, target = chunk.logits(), chunk.target()
    softmax = _Softmax(lambda i, j: _wide(z[i, j]), chunk.classes, target, criterion)
    each = softmax.losses()
    weights = [define_tensor((chunk.tokens,), each.dtype, "weights")] * is_weighted

    def gradient(i: ir.Var, j: ir.Var) -> ir.Expr:
        gain = tirx.const(GAIN, each.dtype)
        return softmax.gradient(i, j, weights[0][i] * gain if weights else gain)

    return _overwriting(z, gradient, target, *weights, each)


def input_gradient(_: Target, chunk: Chunk, dtype: str) -> tirx.PrimFunc:
    """`dz @ weight`."""
    dz, weight, j = chunk.logits(), chunk.weight(), te.reduce_axis((0, chunk.classes), "j")
    dx = define_tensor((chunk.tokens, chunk.features), dtype, "dx")
    total = te.compute(dx.shape, lambda i, c: te.sum(_wide(dz[i, j]) * _wide(weight[j, c]), j))
    return _overwriting(dx, total, dz, weight)


def weight_gradient(_: Target, chunk: Chunk, dtype: str, adds: bool) -> tirx.PrimFunc:
    """Stores `dz.T @ x`, or `adds` it to what is there."""
    dz, x = chunk.logits(), chunk.x()
    dw = define_tensor((chunk.classes, chunk.features), dtype, "d_weight")
    i = te.reduce_axis((0, dz.shape[0]), "i")
    total = te.compute(dw.shape, lambda j, c: te.sum(_wide(dz[i, j]) * _wide(x[i, c]), i))
    func = _overwriting(dw, (lambda j, c: dw[j, c] + total[j, c]) if adds else total, dz, x)
    return func.with_attr(ADD_IN_MEMORY, True)


def bias_gradient(_: Target, chunk: Chunk, dtype: str, adds: bool) -> tirx.PrimFunc:
    """Stores the sums of the columns of `dz`, or `adds` them to what is there."""
    dz, db = chunk.logits(), define_tensor((chunk.classes,), dtype, "d_bias")
    i = te.reduce_axis((0, dz.shape[0]), "i")
    total = te.compute(db.shape, lambda j: te.sum(_wide(dz[i, j]), i))
    return _overwriting(db, (lambda j: db[j] + total[j]) if adds else total, dz)


def scaled(_: Target, dtype: str, factor_dtype: str, out_dtype: str) -> tirx.PrimFunc:
    """A vector times a number that is on the device, and over `GAIN`."""
    x, factor = define_tensor(("n",), dtype, "x"), define_tensor((1,), factor_dtype, "factor")
    out = define_tensor(("n",), out_dtype, "out")
    return _overwriting(out, lambda i: _times(1 / GAIN, _wide(x[i])) * factor[0], x, factor)


def _biased(total: te.Tensor, bias: list[te.Tensor]) -> Element:
    return lambda i, j: sum((_wide(b[j]) for b in bias), _wide(total[i, j]))


def _overwriting(
    tensor: te.Tensor, element: Callable[..., ir.Expr], *others: te.Tensor
) -> tirx.PrimFunc:
    """The function of `others` and then `tensor`, whose last stage stores `element` in `tensor`."""
    new = te.compute(tensor.shape, lambda *index: element(*index).astype(tensor.dtype), "new")
    func = define_function(*others, tensor, new)
    *params, last = func.params
    return substitute(tirx.PrimFunc(params, func.body, attrs=func.attrs), {last: params[-1]})
