"""The maths of each operator. Each takes a target, and then what its kernel is specialised on."""

import math
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from tvm import ir, te, tirx
from tvm.target import Target

from .. import tile, workloads
from ..ir import substitute
from ..plan import Plan
from ..schedule import define_function, define_tensor
from ..target import architecture, is_accelerated
from ..workloads.column_sums import column_sums as sums_program
from ..workloads.grouped import grouped_program
from ..workloads.grouped_plans import GroupedShape
from ..workloads.hidden_gradients import hidden_gradients as hidden_program
from .kernels import Layout

type Size = int | str
type Pair[T] = tuple[T, T]

# `f` is `tirx` for scalars, and `tile` for tiles.
ACTIVATIONS: dict[str | None, Callable[[ModuleType, Any], Any]] = {
    None: lambda f, x: x,
    "relu": lambda f, x: _unless(x < 0, x),
    "silu": lambda f, x: x * f.sigmoid(x),
    "gelu": lambda f, x: 0.5 * x * (1 + f.erf(_times(math.sqrt(0.5), x))),
    "gelu_tanh": lambda f, x: x * f.sigmoid(_odd_cubic(x, 1)),
}


def _odd_cubic(x: Any, factor: int) -> Any:
    """What `gelu_tanh` takes the sigmoid of, or with a `factor` of 3, `x` times its slope."""
    scale = 2 * math.sqrt(2 / math.pi)
    return x * (_times(factor * 0.044715 * scale, x * x) + _like(scale, x))


def _through(activation: str | None, f: ModuleType, gradient: Any, x: Any) -> Any:
    """The gradient of `x`, given that of its activation."""
    if activation == "relu":
        return _unless(x <= 0, gradient)
    if activation == "gelu":
        density = _times(1 / math.sqrt(2 * math.pi), f.exp(-0.5 * x * x))
        return gradient * (0.5 * (1 + f.erf(_times(math.sqrt(0.5), x))) + x * density)
    if not activation:
        return gradient
    inner, outer = (x, x) if activation == "silu" else (_odd_cubic(x, 1), _odd_cubic(x, 3))
    return gradient * (gate := f.sigmoid(inner)) * (1 + outer * (1 - gate))


def _layer(activation: str | None, f: ModuleType, z: Any, *up: Any) -> list[Any]:
    """A layer's result, and then what it keeps for a backward pass."""
    activated = ACTIVATIONS[activation](f, z)
    if not up:
        return [activated, _through(activation, f, _like(1, z), z)]
    return [activated * up[0], _through(activation, f, up[0], z), activated]


def linear(
    _: Target,
    sizes: tuple[Size, int, Size],
    layouts: tuple[Layout, ...],
    activation: str | None,
    has_bias: bool,
    has_residual: bool,
    keeps: bool,
) -> tirx.PrimFunc:
    """A linear layer. `layouts` are those of the input, the weight and any second weight.

    With `keeps`, it has a further output for each weight, as `activations.py` says.
    """
    (m, n, k), dtype = sizes, layouts[0].dtype
    x = _matrix("x", m, k, layouts[0])
    named = zip(("weight", "up"), layouts[1:], strict=False)
    weights = [_matrix(name, n, k, layout) for name, layout in named]
    bias = [define_tensor((n,), dtype, "bias")] * has_bias
    residual = [define_tensor((m, n), dtype, "residual")] * has_residual
    total, *up = (_product(x, weight) for weight in weights)

    def elements(i: ir.Var, j: ir.Var) -> list[ir.Expr]:
        z = sum((_wide(b[j]) for b in bias), _wide(total[i, j]))
        value, *kept = _layer(activation, tirx, z, *(_wide(u[i, j]) for u in up))
        return [sum((_wide(r[i, j]) for r in residual), value), *kept]

    names = ["out", "kept", "up_kept"][: 1 + len(weights) * keeps]
    outputs = _outputs(names, total.shape, dtype, elements)
    return define_function(x, *weights, *bias, *residual, *outputs)


def hidden_gradients(
    _: Target, k: int, n: int, dtype: str, activation: str | None, gated: bool, summed: bool
) -> tirx.PrimFunc:
    """`activations.from_kept` of a product, or with `k` of 0 of a gradient in memory."""

    def of_first(gradient: Any, *kept: Any) -> Any:
        return (_unless(kept[-1] == 0, gradient) if activation == "relu" else gradient) * kept[0]

    through = [of_first, lambda gradient, _, slope: gradient * slope]
    return hidden_program(k, n, dtype, through[: 1 + gated], summed)


def column_sums(_: Target, n: int, dtype: str, out_dtype: str) -> tirx.PrimFunc:
    return sums_program(n, dtype, out_dtype)


def gated_input_gradient(_: Target, k: int, n: int, dtype: str) -> tirx.PrimFunc:
    """`d_gate @ gate + d_up @ up`. It takes the transposes of the weights."""
    gradients = [define_tensor(("m", k), dtype, name) for name in ("d_gate", "d_up")]
    weights = [_matrix(name, n, k, Layout(dtype, True, True)) for name in ("gate", "up")]
    of_gate, of_up = map(_product, gradients, weights)
    dx = te.compute(of_gate.shape, lambda i, j: (of_gate[i, j] + of_up[i, j]).astype(dtype), "dx")
    return define_function(*gradients, *weights, dx)


def scaled_matmul(
    _: Target, n: int, k: int, layouts: Pair[Layout], blocks: Pair[Pair[int]], dtype: str
) -> tirx.PrimFunc:
    """An fp8 product. A block is the rows and the steps of K that share a scale, or 0 for all."""
    operands = _matrix("a", "m", k, layouts[0]), _matrix("b", n, k, layouts[1])
    scales = [
        define_tensor((-1 if rows else 1, -(-k // (steps or k))), "float32", f"scale_{name}")
        for name, (rows, steps) in zip("ab", blocks, strict=True)
    ]
    r = te.reduce_axis((0, k), "k")

    def scaled(side: int, row: ir.Var) -> ir.Expr:
        place = (at // size if size else 0 for at, size in zip((row, r), blocks[side], strict=True))
        return _wide(operands[side][row, r]) * scales[side][tuple(place)]

    shape = operands[0].shape[0], n
    total = te.compute(shape, lambda i, j: te.sum(scaled(0, i) * scaled(1, j), r), "total")
    out = te.compute(shape, lambda i, j: total[i, j].astype(dtype), "out")
    return define_function(*operands, *scales, out)


def grouped_matmul(
    target: Target,
    shape: GroupedShape,
    activation: str | None,
    plan: Plan,
    strides: tuple[tuple[int, ...], ...],
) -> tirx.PrimFunc:
    """`strides` are those of each weight, which may be a view of a larger one."""
    epilogue = partial(_layer, activation, tile)
    func = grouped_program(shape, epilogue, plan, architecture(for_tiles(target)))
    weights = zip(func.params[1:], strides, strict=False)
    strided = {w: tirx.decl_buffer(w.shape, w.dtype, w.name, strides=x) for w, x in weights if x}
    return substitute(func, strided)


def grouped_weight_gradient(_: Target, *options: Any) -> tirx.PrimFunc:
    return workloads.grouped_weight_gradient(*options)


def for_tiles(target: Target) -> Target | str:
    return target if is_accelerated(target) else "sm_90a"


def _matrix(name: str, rows: Size, columns: Size, layout: Layout) -> te.Tensor:
    adjoins = True, layout.dense
    matrix = partial(define_tensor, (rows, columns), layout.dtype, name)
    if layout.by_columns:
        return matrix(contiguity=adjoins, stride_order=(0, 1))
    return matrix(contiguity=adjoins[::-1])


def _product(x: te.Tensor, weight: te.Tensor) -> te.Tensor:
    r, shape = te.reduce_axis((0, x.shape[1]), "k"), (x.shape[0], weight.shape[0])
    return te.compute(shape, lambda i, j: te.sum(_wide(x[i, r]) * _wide(weight[j, r]), r), "total")


def _outputs(
    names: list[str], shape: Any, dtype: str, elements: Callable[[ir.Var, ir.Var], list[ir.Expr]]
) -> list[te.Tensor]:
    """A matrix for each name, of the first of the `elements`, the second and so on."""

    def output(at: int, name: str) -> te.Tensor:
        return te.compute(shape, lambda i, j: elements(i, j)[at].astype(dtype), name)

    return [output(*named) for named in enumerate(names)]


def _unless(condition: Any, x: Any) -> Any:
    """Zero where the condition holds, and elsewhere `x`."""
    if isinstance(x, tile.Tile):
        return tile.where(condition, 0.0, x)
    return tirx.Select(condition, tirx.const(0, x.ty.dtype), x)


def _wide(value: te.TensorSlice | ir.Expr) -> ir.Expr:
    value = tirx.convert(value)
    return value.astype("float64" if str(value.ty) == "float64" else "float32")


def _times(number: float, x: Any) -> Any:
    return x * _like(number, x)


def _like(number: float, x: Any) -> Any:
    """The number in the precision of `x`. `tirx` would round a literal to float32."""
    return tirx.const(number, str(x.ty.dtype)) if isinstance(x, ir.Expr) else number
