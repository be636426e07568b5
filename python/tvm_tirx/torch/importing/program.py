"""Turns an exported program's inputs, weights and outputs into those of a Relax function."""

from collections.abc import Iterator
from typing import Any

import torch
import tvm
from torch.export.graph_signature import InputKind
from torch.fx import Node
from tvm import IRModule, ir, relax

from .conversions.creation import zeros
from .conversions.views import copy, overwrite, piece, written_slice
from .graph import CustomConverters, GraphImporter, shared
from .refusals import check_graph, check_updates
from .registry import Result
from .scalars import DTYPES, integer
from .tracing import Traced, trace

aten = torch.ops.aten

_PARTIAL_WRITES = (
    *(aten.slice_scatter.default, aten.index_copy.default, aten.index_put.default),
    aten.scatter.src,
)
_PIECES = aten.select.int, aten.slice.Tensor
_MOST_PIECES = 64  # of one tensor, that each get a kernel of their own


def to_relax(
    program: torch.export.ExportedProgram,
    *,
    keep_params_as_input: bool = False,
    unwrap_unit_return_tuple: bool = True,
    no_bind_return_tuple: bool = False,
    custom_convert_map: CustomConverters | None = None,
    run_ep_decomposition: bool = True,
) -> IRModule:
    """A Relax module whose `main` computes what `program` does.

    The options are those of TVM's `from_exported_program`, but that the program is decomposed
    whatever `run_ep_decomposition` says. What cannot be converted raises `NotImplementedError`.

    The buffers that the program updates, such as a cache, are its state. `main` takes them after
    its inputs and updates them in place, and `new_state` returns them as they were exported.
    """
    custom = custom_convert_map or {}
    traced = trace(program, custom)
    updated = traced.updates.values()
    changed = {x: spec for x, spec in traced.inputs if x in updated}
    check_updates(x.target for x, spec in changed.items() if spec.kind == InputKind.PARAMETER)
    check_graph(traced.module, custom)

    importer = GraphImporter(custom)
    stored = {**program.state_dict, **program.constants}
    inputs, weights = _declare_inputs(traced, stored, importer, keep_params_as_input)
    state = {x: stored[y.target] for x, y in changed.items() if y.kind != InputKind.USER_INPUT}
    for node in state:
        importer.env[node] = importer.sizes.declare(changed[node].arg.name, node.meta["val"])
        inputs.append(importer.env[node])
    slices = (x for x in _partial_writes(traced) if x.target is aten.slice_scatter.default)
    importer.variants |= dict.fromkeys(slices, written_slice)
    importer.variants |= dict.fromkeys(_many_pieces(traced), piece)
    builder, params, is_pure = importer.block_builder, [*inputs, *weights], not updated
    with builder.function("main", params, {"relax.force_pure": True} if is_pure else {}, is_pure):
        try:
            importer.sizes.check_inputs(program.range_constraints, traced.guards)
            results = importer.convert(traced.module)
        except NotImplementedError:
            builder._end_block()  # TVM would warn of a block left open.
            raise
        held = [*params, *(results[at] for at in traced.updates)]
        outputs = [_as_output(builder, results[at], held) for at in traced.outputs]
        values = [_as_output(builder, results[at], params) for at in traced.updates]
        for placeholder, value in zip(updated, values, strict=True):
            overwrite(builder, importer.env[placeholder], value)
        is_bare = unwrap_unit_return_tuple and len(outputs) == 1
        builder.emit_func_output(outputs[0] if is_bare else relax.Tuple(outputs))
    if state:
        with builder.function("new_state", []):
            builder.emit_func_output([_made_anew(builder, x) for x in state.values()])

    mod = relax.transform.ConvertToDataflow(1)(builder.get())
    mod = relax.transform.DeadCodeElimination()(mod)
    main = mod["main"].with_attrs(importer.sizes.bounds(program.range_constraints))
    if isinstance(main.body.body, relax.Tuple) and not no_bind_return_tuple:
        main = _with_bound_result(main)
    if keep_params_as_input:
        main = main.with_attrs({"num_input": len(inputs), "params": list(weights.values())})
    mod["main"] = main
    return mod


def _declare_inputs(
    traced: Traced, stored: dict[str, torch.Tensor], importer: GraphImporter, keep_params: bool
) -> tuple[list[ir.Var], dict[ir.Var, tvm.runtime.Tensor]]:
    """Gives each placeholder its value. Returns the user's inputs, and the weights to pass in."""
    inputs, weights = [], {}
    importer.env |= dict.fromkeys(traced.module.graph.find_nodes(op="placeholder"))
    for node, spec in traced.inputs:
        example = node.meta.get("val")
        if spec.kind == InputKind.TOKEN or not isinstance(example, torch.Tensor | torch.SymInt):
            continue  # Tracing has put its value in the graph.
        if spec.kind == InputKind.USER_INPUT:
            inputs.append(value := importer.sizes.declare(spec.arg.name, example))
        elif spec.kind == InputKind.PARAMETER and keep_params:
            value = importer.sizes.declare(spec.arg.name, example)
            weights[value] = shared(stored[spec.target])
        else:
            value = stored[spec.target]
        importer.env[node] = value
    return inputs, weights


def _partial_writes(traced: Traced) -> set[Node]:
    """The steps that lead from an updated tensor to its new value, each writing a part of it."""
    found, results = set[Node](), traced.module.graph.output_node().args[0]
    for at, placeholder in traced.updates.items():
        chain = [results[at]]
        while chain[-1].target in _PARTIAL_WRITES:
            chain.append(chain[-1].args[0])
        found.update(chain[:-1] if chain[-1] is placeholder else ())
    return found


def _many_pieces(traced: Traced) -> Iterator[Node]:
    """The steps that take a tensor apart, as a loop in Python does with a sequence."""
    for node in traced.module.graph.nodes:
        pieces = [x for x in node.users if x.target in _PIECES and x.args[2:]]
        if len(pieces) > _MOST_PIECES:
            places = ((x, (*x.args[1:], *node.meta["val"].shape[x.args[1] :][:1])) for x in pieces)
            yield from (x for x, numbers in places if all(type(n) is int for n in numbers))


def _made_anew(builder: relax.BlockBuilder, tensor: torch.Tensor) -> ir.Expr:
    """A copy of the tensor. One of zeros, such as an empty cache, takes no room in the module."""
    if tensor.contiguous().flatten().view(torch.uint8).any():
        return copy(builder, relax.const(shared(tensor)))
    return zeros(builder, Result(list(map(integer, tensor.shape)), DTYPES[tensor.dtype]))


def _as_output(builder: relax.BlockBuilder, value: Any, params: list[ir.Var]) -> ir.Expr:
    """Copies a constant or one of `params`, which the caller could change through the output."""
    if value is None:
        return builder.emit(relax.op.null_value())
    if isinstance(value, str):
        return ir.StringImm(value)
    if not isinstance(value, ir.Expr) or ir.is_prim_expr(value):
        return builder.emit(relax.prim_value(value))
    is_given = not isinstance(value, ir.Var) or any(value.same_as(param) for param in params)
    return copy(builder, value) if is_given else value


def _with_bound_result(func: relax.Function) -> relax.Function:
    result = relax.Var("outputs", func.body.body.ty)
    block = relax.BindingBlock([relax.VarBinding(result, func.body.body)])
    body = relax.BlockBuilder().normalize(relax.SeqExpr([*func.body.blocks, block], result))
    return relax.Function(func.params, body, func.ret_ty, func.is_pure, func.attrs)
