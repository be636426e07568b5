"""The table of conversions, and the three ways to write one.

A conversion takes the type of its result, a `Result` or a list of them, and then the operator's
arguments in the order of its schema. It raises `Unsupported` for an argument that it cannot honour.

| Decorator | Tensors arrive as | The function |
|---|---|---|
| `converts` | Relax values, after the block builder | returns Relax operators |
| `computes` | TE tensors | returns a TE tensor, or a function from an index to an element |
| `loops` | buffers, the result too | writes statements with the module `loops` |
"""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

from tvm import ir, relax, te, tirx

from ...compat.pytorch import tree_leaves, tree_map_only
from ...ir import seq
from ...relax.fusion import OPAQUE
from .loops import block
from .scalars import cast

type Conversion = Callable[..., Any]
type Decorator = Callable[[Conversion], Conversion]

CONVERSIONS: dict[Any, Conversion] = {}


class Result(NamedTuple):
    shape: list[ir.Expr]
    dtype: str


def converts(*ops: Any) -> Decorator:
    def register(conversion: Conversion) -> Conversion:
        CONVERSIONS.update(dict.fromkeys(ops, conversion))
        return conversion

    return register


def computes(*ops: Any) -> Decorator:
    return lambda function: converts(*ops)(partial(emit_compute, function))


def loops(*ops: Any) -> Decorator:
    return lambda function: converts(*ops)(partial(emit_loops, function))


def emit_compute(
    function: Conversion, builder: relax.BlockBuilder, out: Any, *args: Any, attrs: Any = None
) -> ir.Expr:
    results = out if isinstance(out, list) else [out]

    def stages(shapes: list[list[ir.Expr]], *args: Any) -> list[te.Tensor]:
        # The function has variables of its own for symbolic sizes.
        own = [Result(shape, x.dtype) for shape, x in zip(shapes, results, strict=True)]
        made = function(own, *args) if isinstance(out, list) else [function(*own, *args)]
        return [
            x if isinstance(x, te.Tensor) else compute(result, x)
            for x, result in zip(made, own, strict=True)
        ]

    shapes, name = [x.shape for x in results], function.__name__.strip("_")
    return builder.emit_te(stages, shapes, *args, primfunc_name_hint=name, primfunc_attrs=attrs)


def emit_as_defined(family: ModuleType, builder: relax.BlockBuilder, call: relax.Call) -> ir.Expr:
    """Emits our own definition of a Relax operator, so that no pipeline can put TVM's there."""
    define = family.LEGALISERS[call.op.name.removeprefix("relax.")]
    return builder.emit(define(builder, builder.normalize(call)))


def compute(result: Result, element: Callable[..., Any]) -> te.Tensor:
    return te.compute(result.shape, lambda *index: cast(element(*index), result.dtype))


def emit_loops(function: Conversion, builder: relax.BlockBuilder, out: Any, *args: Any) -> ir.Expr:
    def extern(out: Any, *args: Any) -> Any:
        results = out if isinstance(out, list) else [out]
        inputs = [x for x in tree_leaves(args) if isinstance(x, te.Tensor)]
        sources = [tirx.decl_buffer(x.shape, x.dtype, "input", layout=None) for x in inputs]
        targets = [tirx.decl_buffer(*x, "output", layout=None) for x in results]
        remaining = iter(sources)
        buffers = tree_map_only(te.Tensor, lambda _: next(remaining), args)
        with block() as body:
            function(targets if isinstance(out, list) else targets[0], *buffers)
        shapes = [tuple(x.shape) for x in results]
        made = te.extern(
            shapes, inputs, lambda *_: seq(body), in_buffers=sources, out_buffers=targets
        )
        return tree_leaves(made) if isinstance(out, list) else made

    extern.__name__ = function.__name__
    return emit_compute(extern, builder, out, *args, attrs={"op_pattern": OPAQUE})
