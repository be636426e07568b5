"""Merges the matmuls of one input, whose constant weights it concatenates as the model is built.

q = f(x @ Q); k = f(x @ K)      ->      both = f(x @ concat(Q, K)); q = both[..., :n]; k = ...
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import tvm
from tvm import IRModule, ir, relax, s_tir, te, tirx
from tvm_ffi import StructuralKey, structural_equal, structural_map

from ..backend.cuda.hardware import TMA
from ..fallback.syntax import perfect_nest
from ..ir import collect, simplify, variables
from .graphs import is_call, is_tensor
from .ops.definition import Index, bits_of, broadcast, dtype_of, tensor
from .steps import Flow, Step, calling, with_flows_edited


class _Layer(NamedTuple):
    """A matmul by a constant, and the elementwise steps that alone read its result, in turn."""

    product: Step
    weight: ir.GenericConst
    is_transposed: bool
    epilogue: list[Step]

    @property
    def result(self) -> ir.Var:
        return [self.product, *self.epilogue][-1].results[0]


def with_weights_merged(mod: IRModule) -> IRModule:
    """Merge the layers that have one input and equal epilogues, but for their constant vectors."""

    def edit(builder: relax.BlockBuilder, flow: Flow) -> None:
        families: dict[Hashable, list[_Layer]] = defaultdict(list)
        for layer in filter(None, (_layer_of(step, flow) for step in flow.steps)):
            families[_form_of(layer)].append(layer)
        for layers in (x for x in families.values() if x[1:]):
            _merge(builder, flow, layers)

    return with_flows_edited(mod, edit)


def _constant(array: np.ndarray) -> ir.GenericConst:
    return relax.const(tvm.runtime.tensor(array))


def _layer_of(step: Step, flow: Flow) -> _Layer | None:
    """None if its epilogue could take in more, or if a slice of a wider result needed a copy."""
    call = step.bindings[0].value
    if not (is_call(call, "matmul") and is_tensor(call) and call.args[1].ty.ndim == 2):
        return None
    weight, source = call.args[1], flow.maker(call.args[1])
    turn: relax.Call = source.bindings[0].value if source else weight
    is_transposed = is_call(turn, "permute_dims") and [*(turn.attrs.axes or (1, 0))] == [1, 0]
    layer = _Layer(step, turn.args[0] if is_transposed else weight, is_transposed, [])
    if not isinstance(layer.weight, ir.GenericConst):
        return None
    while isinstance(layer.result, relax.DataflowVar):
        readers = flow.readers(layer.result)
        maps = [x for x in readers if _formula_of(x, layer.result) is not None]
        if not maps:
            row_bits = int(call.ty.shape[-1]) * bits_of(layer.result)
            return layer if readers and row_bits % (TMA.alignment_bytes * 8) == 0 else None
        others = (x for x in maps[0].arguments if not x.same_as(layer.result))
        if readers[1:] or not all(isinstance(x, ir.GenericConst) for x in others):
            return None
        layer.epilogue.append(maps[0])
    return None


def _formula_of(step: Step, x: ir.Var) -> ir.Expr | None:
    """If the step is elementwise in `x`, the value of an element. Its loads say where they are."""
    if (
        not step.func
        or step.results[1:]
        or not structural_equal(step.results[0].ty.shape, x.ty.shape)
    ):
        return None
    is_rooted = isinstance(step.func.body, s_tir.SBlockRealize)
    _, realize = perfect_nest(step.func.body.block.body if is_rooted else step.func.body)
    store = realize.block.body if isinstance(realize, s_tir.SBlockRealize) else None
    if not isinstance(store, tirx.BufferStore) or realize.block.init is not None:
        return None
    loads = collect(store.value, ir.TensorLoad)
    is_aligned = all(
        structural_equal(index, own) or (size == 1 and structural_equal(simplify(index), size - 1))
        for load in loads
        for index, own, size in zip(
            *map(reversed, (load.indices, store.indices, load.source.shape)), strict=False
        )
    )
    bare = structural_map(store.value, (ir.TensorLoad, lambda y: tirx.const(1, dtype_of(y))))
    is_plain = is_aligned and not variables(bare) and all(map(is_tensor, step.arguments))
    return store.value if is_plain else None


def _resized(step: Step, source: ir.Var, width: int) -> tirx.PrimFunc:
    """An elementwise step's function, for rows of another width."""
    value, params = _formula_of(step, source), list(step.func.params)
    old = int(source.ty.shape[-1])

    def shape_of(x: tirx.Buffer) -> list[ir.Expr]:
        return [*x.shape[:-1], tirx.const(width, "int64")] if _is_row(x.shape, old) else [*x.shape]

    inputs = [te.placeholder(shape_of(x), str(x.dtype), "x") for x in params[:-1]]
    own = dict(zip(params, inputs, strict=False))

    def element(at: Index) -> ir.Expr:
        def load(y: ir.TensorLoad) -> ir.Expr:
            return own[y.source](*broadcast(own[y.source].shape, at))

        return structural_map(value, (ir.TensorLoad, load))

    func = te.create_prim_func([*inputs, tensor(shape_of(params[-1]), element, "result")])
    return func.without_attr("global_symbol")


def _is_row(shape: Sequence[ir.Expr], width: int) -> bool:
    return len(shape) > 0 and isinstance(shape[-1], tirx.IntImm) and shape[-1].value == width


def _form_of(layer: _Layer) -> Hashable:
    """What layers share if they can be merged."""
    call, forms = layer.product.bindings[0].value, []
    for before, step in pairwise([layer.product, *layer.epilogue]):
        (source,), width = before.results, int(call.ty.shape[-1])
        places = tuple(x.same_as(source) for x in step.arguments)
        shared = [x for x in step.arguments if not _is_row(x.ty.shape, width)]
        forms.append((places, StructuralKey([_resized(step, source, 2), shared])))
    types = dtype_of(call), dtype_of(layer.weight)
    return call.args[0].__chandle__(), layer.is_transposed, types, *forms


def _merge(builder: relax.BlockBuilder, flow: Flow, layers: list[_Layer]) -> None:
    first, widths = layers[0], [int(x.result.ty.shape[-1]) for x in layers]
    call, steps = first.product.bindings[0].value, list[Step]()

    def bound(value: ir.Expr, var: ir.Var | None = None) -> ir.Var:
        value = builder.normalize(value)
        var = relax.DataflowVar("merged", value.ty) if var is None else var
        steps.append(Step([relax.VarBinding(var, value)], [var]))
        return var

    def concatenated(parts: Sequence[ir.GenericConst], axis: int) -> ir.GenericConst:
        return _constant(np.concatenate([x.value.numpy() for x in parts], axis))

    weight = concatenated([x.weight for x in layers], 0 if first.is_transposed else 1)
    weight = bound(relax.op.permute_dims(weight, [1, 0])) if first.is_transposed else weight
    whole = bound(relax.Call(call.op, [call.args[0], weight], call.attrs))
    for at, (before, step) in enumerate(pairwise([first.product, *first.epilogue])):
        (source,), arguments = before.results, []
        for parts in zip(*(x.epilogue[at].arguments for x in layers), strict=True):
            if parts[0].same_as(source):
                arguments.append(whole)
            else:
                is_row = _is_row(parts[0].ty.shape, widths[0])
                arguments.append(concatenated(parts, -1) if is_row else parts[0])
        ty = relax.TensorType(whole.ty.shape, dtype_of(step.results[0]), whole.ty.vdevice)
        whole, func = relax.DataflowVar("merged", ty), _resized(step, source, sum(widths))
        steps.append(calling(builder, func, step.name, arguments, [whole]))
    for layer, (start, end) in zip(layers, pairwise([0, *accumulate(widths)]), strict=True):
        bound(relax.op.strided_slice(whole, [whole.ty.ndim - 1], [start], [end]), layer.result)
    flow.replace([step for x in layers for step in (x.product, *x.epilogue)], *steps)
