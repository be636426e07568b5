"""The maths of a quantised layer. Each takes a target, and then what it is specialised on."""

from functools import partial
from typing import Any, NamedTuple

from tvm import ir, te, tirx
from tvm.target import Target

from ... import tile
from ...arithmetic.number_formats import decode
from ...formats import tiled_scale_index
from ...formats.four_bit import Coding, place_of
from ...plan import Plan
from ...schedule import define_function, define_tensor
from ...target import architecture, is_accelerated
from ...tile_ir.mma import E4M3, E8M0
from ...tile_ir.tensors import FP4
from ...workloads.grouped_plans import GroupedShape
from ...workloads.permutation import permuted_columns
from ...workloads.quantised_experts import Projection, experts_program
from ..programs import ACTIVATIONS, _wide, for_tiles

SCALE_DTYPES = {"mxfp4": E8M0, "nvfp4": E4M3}


class Form(NamedTuple):
    """A layer: one projection or a gated pair, their `inputs` of `dtype`, and an epilogue.

    Attributes:
        inputs: 2 if the projections differ in act-order.
        narrow: The dtype of an input that comes with block scales.
    """

    projections: tuple[Projection, ...]
    dtype: str
    activation: str | None
    has_residual: bool
    inputs: int = 1
    narrow: str = ""

    def result(self, f: Any, z: Any, *up: Any) -> Any:
        activated = ACTIVATIONS[self.activation](f, z)
        return activated * up[0] if up else activated


def linear(_: Target, form: Form) -> tirx.PrimFunc:
    """It takes the inputs, each weight's tensors and any bias, any residual, and the output."""
    first, dtype = form.projections[0].coding, form.dtype
    inputs = [define_tensor(("m", first.k), form.narrow or dtype, "x") for _ in range(form.inputs)]
    blocks = "m", first.k // first.group
    of_x = [define_tensor(blocks, SCALE_DTYPES[first.kind], "x_scales")] if form.narrow else []
    params, sums = [*inputs, *of_x], []
    for projection, x in zip(form.projections, inputs * 2, strict=False):
        coding, forms = projection.coding, projection.tensors(dtype)
        if coding.is_plain:
            forms["codes"] = (coding.n, coding.k), FP4
            forms["scales"] = forms["scales"][0], SCALE_DTYPES[coding.kind]
        tensors = {name: define_tensor(*declared, name) for name, declared in forms.items()}
        params += tensors.values()
        sums.append(partial(_finished, coding, tensors, _product(coding, tensors, x, *of_x), dtype))
    residual = [define_tensor(("m", first.n), dtype, "residual")] * form.has_residual

    def element(i: ir.Var, j: ir.Var) -> ir.Expr:
        value = form.result(tirx, *(total(i, j) for total in sums))
        return sum((_wide(x[i, j]) for x in residual), value).astype(dtype)

    out = te.compute((inputs[0].shape[0], first.n), element, "out")
    return define_function(*params, *residual, out)


def _product(
    coding: Coding, tensors: dict[str, te.Tensor], x: te.Tensor, *of_x: te.Tensor
) -> te.Tensor:
    k, codes, dtype = te.reduce_axis((0, coding.k), "k"), tensors["codes"], str(x.dtype)

    def term(i: ir.Var, j: ir.Var) -> ir.Expr:
        group, step = k // coding.group, k.var
        if not coding.is_plain:
            shared = (tensors[name][group, j] for name in ("scales", "zeros") if name in tensors)
            word = codes[j, place_of(step)[0]].asobject()
            return _wide(x[i, k]) * _wide(
                coding.weight(dtype, step, word, *(y.asobject() for y in shared))
            )
        scale = _wide(tensors["scales"][tiled_scale_index(j, group, coding.k // coding.group)])
        weight = _wide(codes[j, k]) * scale
        if of_x:
            return _wide(x[i, k]) * _wide(of_x[0][i, group]) * weight
        return _wide(x[i, k]) * _wide(weight.astype(dtype))

    return te.compute((x.shape[0], coding.n), lambda i, j: te.sum(term(i, j), k), "total")


def _finished(
    coding: Coding,
    tensors: dict[str, te.Tensor],
    total: te.Tensor,
    dtype: str,
    i: ir.Var,
    j: ir.Var,
) -> ir.Expr:
    value = total[i, j].asobject()
    if "factors" in tensors:
        value = value * coding.factor(dtype, tensors["factors"][j].asobject())
    return value + _wide(tensors["bias"][j]) if "bias" in tensors else value


def experts(target: Target, form: Form, shape: GroupedShape, plan: Plan) -> tirx.PrimFunc:
    """As `linear`, with the groups' sizes before the output."""
    arch, result = architecture(for_tiles(target)), partial(form.result, tile)
    return experts_program(
        shape, form.projections, result, form.inputs, form.has_residual, plan, arch
    )


def reordered(_: Target, k: int, dtype: str) -> tirx.PrimFunc:
    """The columns of `x` in a weight's act-order."""
    x, order = define_tensor(("m", k), dtype, "x"), define_tensor((k,), "int32", "order")
    return define_function(x, order, te.compute(x.shape, lambda i, j: x[i, order[j]], "out"))


def reordered_by_rows(target: Target, k: int, dtype: str) -> tirx.PrimFunc:
    """The same, with a CTA for each row, wherever tile programs run."""
    has_tiles = target.kind.name != "cuda" or is_accelerated(target)
    return permuted_columns(k, dtype) if has_tiles else reordered(target, k, dtype)


def widened(_: Target, coding: Coding, dtype: str) -> tirx.PrimFunc:
    """A narrow input times its block scales, both given as bytes. bfloat16 holds each product."""
    count = 2 if dtype.startswith(FP4) else 1
    x = define_tensor(("m", coding.k // count), "uint8", "x")
    scales = define_tensor(("m", coding.k // coding.group), "uint8", "x_scales")

    def element(i: ir.Var, j: ir.Var) -> ir.Expr:
        code = x[i, j // count].astype("int32") >> (j % count * 4).astype("int32")
        value = decode(dtype.removesuffix("_x2"), code & 2 ** (8 // count) - 1)
        scale = decode(SCALE_DTYPES[coding.kind], scales[i, j // coding.group].astype("int32"))
        return (value * scale).astype("bfloat16")

    return define_function(x, scales, te.compute((x.shape[0], coding.k), element, "out"))
