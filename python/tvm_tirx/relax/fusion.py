"""Corrects TVM's analyses of which PrimFuncs may fuse into a product, and which are views.

with_op_patterns:         add(X[0, j], bias[j]) is a broadcast   ->   is elementwise
with_reshapes_merged:     reshape(reshape(x, a), b)              ->   reshape(x, b)
with_reshapes_as_views:   call_tir(reshape, x)                   ->   relax.reshape(x), a view
"""

import tvm
from tvm import IRModule, ir, relax, tirx
from tvm_ffi import structural_equal

from .graphs import is_tensor, producer, rewritten
from .steps import Flow, Step, with_flows_edited

ELEMENTWISE, _BROADCAST, OPAQUE = 0, 1, 8  # TVM's patterns. Nothing fuses with the last.


def with_op_patterns(mod: IRModule) -> IRModule:
    """Annotate each PrimFunc's pattern, as elementwise if it keeps the shape of an input.

    TVM takes index 0 of an axis of size one for a broadcast, which fuses into no product. It also
    overwrites a pattern that is given as elementwise.
    """

    def annotated(func: tirx.PrimFunc) -> tirx.PrimFunc:
        if "op_pattern" in func.attrs:
            return func
        func = relax.transform.AnnotateTIROpPattern()(IRModule({"main": func}))["main"]
        if func.attrs.get("op_pattern") != _BROADCAST:
            return func
        *inputs, output = filter(tirx.is_buffer_var, func.params)
        keeps_shape = any(structural_equal(x.shape, output.shape) for x in inputs)
        return func.with_attr("op_pattern", ELEMENTWISE) if keeps_shape else func

    return tirx.transform.Apply(annotated)(mod)


def with_reshapes_merged(mod: IRModule) -> IRModule:
    """Merge two reshapes in a row, which would fuse into a kernel where one is a view."""

    def merged(builder: relax.BlockBuilder, call: relax.Call) -> ir.Expr:
        inner = producer(builder, call.args[0], "reshape")
        if inner is None:
            return call
        is_undone = call.ty.shape is not None and structural_equal(inner.args[0].ty, call.ty)
        return inner.args[0] if is_undone else relax.op.reshape(inner.args[0], call.args[1])

    return rewritten(mod, "reshape", merged)


def with_reshapes_as_views(mod: IRModule) -> IRModule:
    """Run TVM's `RewriteDataflowReshape`, hiding the bodies that its analysis fails on."""
    mod = with_flows_edited(mod, _bind_views_within)
    functions = ((name, f) for name, f in mod.functions_items() if isinstance(f, tirx.PrimFunc))
    hidden = {name: func for name, func in functions if not _is_analysable(func)}
    mod = mod.clone()
    mod.update({name: func.with_body(tirx.Evaluate(0)) for name, func in hidden.items()})
    mod = relax.transform.RewriteDataflowReshape()(mod)
    mod.update(hidden)
    return mod


def _bind_views_within(_: relax.BlockBuilder, flow: Flow) -> None:
    """Bind a block's reshaped result within it first, if nothing else has that tensor's memory.

    TVM copies every reshape that leaves a block, lest it share its memory with an argument.
    """
    for step in flow.steps:
        out = step.results[0]
        if isinstance(out, relax.DataflowVar) or not (step.func and is_view(step.func)):
            continue
        makers = (flow.maker(x) for x in step.arguments if is_tensor(x))
        if all(
            x and x.func and not is_view(x.func) and flow.serves_only(x, [step]) for x in makers
        ):
            view = relax.DataflowVar("view", out.ty)
            bindings = relax.VarBinding(view, step.bindings[0].value), relax.VarBinding(out, view)
            flow.replace([step], Step(bindings, [out]))


def is_view(func: tirx.PrimFunc) -> bool:
    """Whether it only reshapes a tensor, and so needs no kernel."""
    return _is_analysable(func) and relax.analysis.has_reshape_pattern(func)


def _is_analysable(func: tirx.PrimFunc) -> bool:
    try:
        relax.analysis.has_reshape_pattern(func)
    except (tvm.error.InternalError, ValueError):  # on transposes of `n - 1` or 2^31 elements
        return False
    return True
