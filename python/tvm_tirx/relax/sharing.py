"""Makes each equal call of a dataflow block once, such as the mask that every layer converts.

TVM's own pass would read all the weights, since it compares constants by their contents.
"""

from collections.abc import Hashable

import tvm_ffi
from tvm import IRModule, ir, relax

from .graphs import graphs, is_call

_SHARED = "call_tir", "permute_dims", "reshape", "broadcast_to"


def without_repetition(mod: IRModule) -> IRModule:
    canonical = relax.transform.CanonicalizeBindings()
    mod = canonical(mod).clone()
    for name, func in graphs(mod).items():
        mod[name] = tvm_ffi.structural_map(func, (relax.DataflowBlock, _shared))
    return canonical(mod)


def _shared(block: relax.DataflowBlock) -> relax.DataflowBlock:
    made: dict[Hashable, ir.Var] = {}
    firsts: dict[ir.Var, ir.Var] = {}

    def key_of(x: ir.Expr) -> Hashable:
        if isinstance(x, relax.Tuple):
            return tuple(map(key_of, x.fields))
        if isinstance(x, ir.Var | ir.GlobalVar) or (isinstance(x, ir.GenericConst) and x.ty.ndim):
            return firsts.get(x, x).__chandle__()
        return tvm_ffi.StructuralKey(x)

    def shared(binding: relax.Binding) -> relax.Binding:
        var, call = binding.var, binding.value
        if not (isinstance(binding, relax.VarBinding) and any(is_call(call, x) for x in _SHARED)):
            return binding
        key = tvm_ffi.StructuralKey([call.op, call.attrs, call.ty_args]), *map(key_of, call.args)
        first = made.setdefault(key, var)
        if first.same_as(var) or not isinstance(var, relax.DataflowVar):  # Results stay apart.
            return binding
        firsts[var] = first
        return relax.VarBinding(var, first)

    return relax.DataflowBlock(list(map(shared, block.bindings)))
