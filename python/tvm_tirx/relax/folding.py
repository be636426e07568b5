"""Evaluates what depends only on constants, such as a filter's transpose, with one llvm build.

    w = call_tir(transpose, constant); y = conv(x, w)      ->      y = conv(x, transposed_constant)

It folds a function only if a few passes over its tensors compute it, and its result is small or
no larger than its arguments. So quantised weights stay quantised, and no product runs on the CPU.
What a function returns is still made in each call, since the caller may change it.
"""

import math
from collections.abc import Callable, Sequence

import tvm
from tvm import IRModule, ir, relax, tirx
from tvm_ffi import WalkResult, structural_walk

from ..driver import NAME
from ..ir import collect, variables
from .graphs import bindings, graphs, is_call, rewritten
from .inlining import joined
from .ops import LEGALISERS
from .steps import Flow, is_plain

_SMALL_BYTES = 1 << 20
_MOST_BYTES = 1 << 30  # of a tensor that is computed only to be looked at
_MOST_PASSES = 4


def fold_constants(mod: IRModule) -> IRModule:
    returned = variables([func.body.body for func in graphs(mod).values()])
    for binding in reversed(list(bindings(mod))):
        if binding.var in returned and not isinstance(binding.value, ir.Call):
            returned |= variables(binding.value)
    results = {
        x.value.args[0].name_hint
        for x in bindings(mod)
        if x.var in returned and is_call(x.value, "call_tir")
    }
    known: set[ir.Var] = set()
    functions: dict[str, tirx.PrimFunc] = {}

    def is_constant(x: ir.Expr) -> bool:
        return isinstance(x, ir.GenericConst) or x in known

    for binding in bindings(mod):
        call = binding.value
        on_constants = is_call(call, "call_tir") and all(map(is_constant, call.args[1].fields))
        name = on_constants and call.args[0].name_hint
        if name and name not in results and _is_worth_folding(call, mod[name]):
            known.add(binding.var)
            functions[name] = mod[name].with_attr("global_symbol", name)
    if not functions:
        return mod
    library = tirx.build(IRModule(functions), "llvm", pipeline=NAME)

    def fold(builder: relax.BlockBuilder, call: relax.Call) -> ir.Expr:
        name, given = call.args[0].name_hint, call.args[1].fields
        values = [builder.lookup_binding(x) if isinstance(x, ir.Var) else x for x in given]
        if name not in functions or not all(isinstance(x, ir.GenericConst) for x in values):
            return call
        if not _is_worth_folding(call, mod[name]):
            return call
        return relax.const(_result(library[name], values, call.ty))

    return relax.transform.CanonicalizeBindings()(rewritten(mod, "call_tir", fold))


def value_of(mod: IRModule, x: ir.Expr) -> tvm.runtime.Tensor | None:
    """One of the module's tensors, even a large one, if it is cheap to make from constants."""
    if not isinstance(x, ir.Var):
        return _on_cpu(x.value) if isinstance(x, ir.GenericConst) else None
    needed, kept = {x}, list[relax.VarBinding]()
    for binding in reversed(list(bindings(mod))):
        if binding.var in needed:
            needed = (needed - {binding.var}) | variables(binding.value)
            kept.insert(0, binding)
    if needed or not 0 < _size_bytes(x.ty) <= _MOST_BYTES:
        return None
    out = relax.Var("out", x.ty)
    block = relax.DataflowBlock([*kept, relax.VarBinding(out, x)])
    part = IRModule({name: f for name, f in mod.functions_items() if name not in graphs(mod)})
    part["main"] = relax.Function([], relax.SeqExpr([block], out), x.ty)
    part = relax.transform.CanonicalizeBindings()(relax.transform.LegalizeOps(LEGALISERS)(part))
    body = part["main"].body
    steps = [step for block in body.blocks for step in Flow(block, part).steps]
    if not steps or not all(_is_linear(step.func) for step in steps):
        return None
    func, constants = joined(steps, [body.body])
    library = tirx.build(func.with_attr("global_symbol", "main"), "llvm", pipeline=NAME)
    return _result(library["main"], constants, x.ty)


def _result(
    func: Callable[..., None], constants: Sequence[ir.GenericConst], ty: relax.TensorType
) -> tvm.runtime.Tensor:
    out = tvm.runtime.empty([int(size) for size in ty.shape], str(ty.dtype))
    func(*(_on_cpu(x.value) for x in constants), out)
    return out


def _on_cpu(tensor: tvm.runtime.Tensor) -> tvm.runtime.Tensor:
    return tensor if tensor.device == tvm.cpu() else tensor.copyto(tvm.cpu())


def _is_worth_folding(call: relax.Call, func: ir.BaseFunc) -> bool:
    sizes = [_size_bytes(x.ty) for x in (call, *call.args[1].fields)]
    most = max(sum(sizes[1:]), _SMALL_BYTES)  # The VM cannot load a constant with no elements.
    return math.inf not in sizes and 0 < sizes[0] <= most and _is_linear(func)


def _is_linear(func: ir.BaseFunc) -> bool:
    """Whether no loop nest of it takes many more steps than its tensors have elements."""
    if not is_plain(func) or collect(func.body, (tirx.While, tirx.Evaluate)):
        return False
    shapes = [x.shape for x in func.params if tirx.is_buffer_var(x)]
    elements = sum(math.prod(getattr(size, "value", 0) for size in shape) for shape in shapes)
    return _steps(func.body) <= _MOST_PASSES * elements


def _steps(node: tirx.Stmt) -> float:
    def of(loop: tirx.For) -> float:
        is_known = isinstance(loop.extent, tirx.IntImm) and loop.kind == tirx.ForKind.SERIAL
        return loop.extent.value * _steps(loop.body) if is_known else math.inf

    return max(map(of, _outer_loops(node)), default=1)


def _outer_loops(node: tirx.Stmt) -> list[tirx.For]:
    found: list[tirx.For] = []

    def visit(loop: tirx.For) -> WalkResult:
        found.append(loop)
        return WalkResult.SKIP

    structural_walk(node, (tirx.For, visit), order="pre")
    return found


def _size_bytes(ty: ir.Type) -> float:
    """The size of a tensor with a static shape. That of anything else is infinite."""
    shape = ty.shape if isinstance(ty, relax.TensorType) else None
    if not isinstance(shape, relax.ShapeExpr) or not all(isinstance(x, tirx.IntImm) for x in shape):
        return math.inf
    return math.prod(map(int, shape)) * tvm.DataType(str(ty.dtype)).bits / 8
