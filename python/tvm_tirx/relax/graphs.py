"""Helpers that read and rewrite the Relax functions of a module."""

from collections.abc import Callable, Iterator, Mapping

from tvm import IRModule, ir, relax

from ..ir import collect

type Rewrite = Callable[[relax.BlockBuilder, relax.Call], ir.Expr]


def graphs(mod: IRModule) -> dict[ir.GlobalVar, relax.Function]:
    return {name: f for name, f in mod.functions_items() if isinstance(f, relax.Function)}


def bindings(mod: IRModule) -> Iterator[relax.VarBinding]:
    """The bindings of every function, in the order in which it runs them."""
    for func in graphs(mod).values():
        yield from collect(func.body, relax.VarBinding)


def is_call(value: object, name: str) -> bool:
    """Whether it calls the operator `relax.<name>`."""
    op = value.op if isinstance(value, ir.Call) else None
    return isinstance(op, ir.Op) and op.name == f"relax.{name}"


def is_tensor(x: ir.Expr) -> bool:
    """Whether it is a tensor whose sizes are known, if only as symbols."""
    return isinstance(x.ty, relax.TensorType) and isinstance(x.ty.shape, relax.ShapeExpr)


def producer(builder: relax.BlockBuilder, x: ir.Expr, name: str) -> relax.Call | None:
    """The call of `relax.<name>` that gives `x`, if its first argument is still in scope."""
    value = builder.lookup_binding(x) if isinstance(x, ir.Var) else None
    if value is None or not is_call(value, name):
        return None
    is_local = isinstance(value.args[0], relax.DataflowVar)
    return None if is_local and not isinstance(x, relax.DataflowVar) else value


def transposed(builder: relax.BlockBuilder, x: ir.Expr) -> tuple[ir.Expr, list[int]]:
    """The tensor that `x` is a `permute_dims` of, and its axes. Else `x`, and its own in order."""
    value, rank = producer(builder, x, "permute_dims"), x.ty.ndim
    if value is None:
        return x, list(range(rank))
    axes = reversed(range(rank)) if value.attrs.axes is None else value.attrs.axes
    return value.args[0], [int(axis) % rank for axis in axes]


def rewritten(mod: IRModule, name: str, rewrite: Rewrite) -> IRModule:
    """The module with each call of the operator `relax.<name>` replaced, in order."""
    return rewritten_by(mod, {name: rewrite})


def rewritten_by(mod: IRModule, rewrites: Mapping[str, Rewrite]) -> IRModule:
    """As `rewritten`, for several operators. Each rewrite sees what all have done before it."""

    def rewrite_of(value: ir.Expr) -> Rewrite | None:
        return next((rewrites[name] for name in rewrites if is_call(value, name)), None)

    @relax.expr_functor.mutator
    class Rewriter(relax.PyExprMutator):
        def visit_call_(self, call: relax.Call) -> ir.Expr:
            call = self.builder_.normalize(self.visit_expr_post_order(call))
            return rewrite(self.builder_, call) if (rewrite := rewrite_of(call)) else call

    if not any(rewrite_of(binding.value) for binding in bindings(mod)):
        return mod
    rewriter = Rewriter(mod)
    for var, func in graphs(mod).items():
        rewriter.builder_.update_func(var, rewriter.visit_expr(func))
    return rewriter.builder_.get()
