"""Writes a region as one function of plain loops, by the conversions that `to_relax` uses."""

from collections.abc import Callable, Container, Hashable
from itertools import count
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import free_symbols
from tvm import relax, tirx
from tvm.target import Target

from ...compat.inductor import detect_fake_mode
from ...compat.pytorch import tree_leaves
from ...errors import Unsupported
from ...relax.inlining import as_one_function
from ...target import architecture
from ..importing.conversions import CONVERSIONS
from ..importing.conversions.views import copy
from ..importing.decompositions import decompositions
from ..importing.graph import GraphImporter
from ..importing.refusals import objection
from ..importing.registry import Result
from ..importing.scalars import integer
from ..importing.sizes import Sizes
from ..kernels import dtype_of, target_of
from ..programs import for_tiles
from .nodes import aten, prims, tensors_of, value_of
from .parts import Parts, equal_parts, is_stored_at_once
from .regions import Region
from .writes import Write, values_and_places, with_writes

_OF_INDUCTOR = {prims.fma.default: lambda a, b, c: a * b + c}


def key_of(region: Region) -> Hashable:
    """What regions share if they have the same program, as the layers of a model do."""
    names = {x: f"%{number}" for number, x in enumerate([*region.inputs, *region.nodes])}

    def form(node: Node) -> Any:
        forms = [(x.shape, x.stride(), x.dtype, x.device) for x in tensors_of(node)]
        return forms or value_of(node)

    calls = [(x.target, map_arg((x.args, x.kwargs), names.get)) for x in region.nodes]
    edges = [(names[x], form(x)) for x in (*region.inputs, *region.outputs)]
    return repr((calls, edges))


def tensor_inputs(region: Region) -> list[Node]:
    return [x for x in region.inputs if tensors_of(x)]


def symbols_of(region: Region) -> list[Any]:
    """Those of its sizes and strides."""
    values = [value_of(x) for x in (*region.inputs, *region.nodes)]
    return sorted(free_symbols(values), key=str)


def program_of(region: Region, known: Container[Any]) -> tuple[tirx.PrimFunc, Parts | None]:
    """It takes the region's symbols, its tensor inputs and its outputs, which may be in parts.

    It raises `Unsupported` for a step with no conversion, or a symbol that is not `known`.
    """
    if not tensor_inputs(region):
        raise Unsupported("it reads no tensor")
    if not all(x in known for x in symbols_of(region)):
        raise Unsupported("the graph gives one of its sizes only within a tensor")
    whole = _decomposed(_module(region), region)
    target = target_of(value_of(region.outputs[0]).device)
    if parts := equal_parts([value_of(x) for x in whole.graph.output_node().args[0]]):
        module = _decomposed(lambda *x: [y.split(*parts) for y in whole(*x)], region)
        func = _function(region, module, parts, target)
        if region.writes or is_stored_at_once(func, architecture(for_tiles(target))):
            return func, parts
    return _function(region, whole, None, target), None


def _function(
    region: Region, module: GraphModule, parts: Parts | None, target: Target
) -> tirx.PrimFunc:
    importer = GraphImporter({})
    for node in module.graph.nodes:
        if reason := objection(node, ()):
            raise Unsupported(f"{node.target}: {reason.partition('. ')[0]}")
    builder, sizes = importer.block_builder, importer.sizes
    symbols = [sizes.declare_symbol(x) for x in symbols_of(region)]

    def typed(x: torch.Tensor) -> Result:
        return Result(sizes.shape(x), dtype_of(x))

    tensors = {
        x: relax.Var("x", relax.TensorType(*typed(region.declared(x))))
        for x in tensor_inputs(region)
    }
    with builder.function("main", [*symbols, *tensors.values()]):
        for node, x in zip(module.graph.find_nodes(op="placeholder"), region.inputs, strict=True):
            given, example = tensors.get(x), value_of(x)
            if given is None:
                given = sizes.number(example)
            elif region.declared(x) is not example:
                given = builder.emit(
                    CONVERSIONS[aten.view.default](builder, typed(example), given, None)
                )
            importer.env[node] = given
        builder.emit_func_output([copy(builder, x) for x in importer.convert(module)])
    inputs = [_buffer(f"x{n}", region.declared(x), sizes) for n, x in enumerate(tensors)]
    outputs, writes = _outputs(region, parts, sizes)
    func = as_one_function(builder.get(), [*symbols, *inputs], outputs)
    return with_writes(func, writes, target) if writes else func


def _outputs(
    region: Region, parts: Parts | None, sizes: Sizes
) -> tuple[list[tirx.Buffer], dict[tirx.Buffer, Write]]:
    """One for each part of an output. A write has two outputs: its values, and their places."""
    names, outputs = (f"y{n}" for n in count()), []
    writes: dict[tirx.Buffer, Write] = {}

    def buffers(x: torch.Tensor) -> list[tirx.Buffer]:
        return [_buffer(next(names), y, sizes) for y in (x.split(*parts) if parts else [x])]

    for node in region.outputs:
        if node not in region.writes:
            outputs += buffers(region.declared(node))
            continue
        with (x := value_of(node)).fake_mode:
            values, places = map(
                buffers, values_and_places(x.shape, *map_arg(node.args[1:3], value_of))
            )
        tensor = _buffer(next(names), x, sizes)
        writes |= {y: Write(tensor, z) for y, z in zip(values, places, strict=True)}
        outputs += values + places
    return outputs, writes


def _buffer(name: str, x: torch.Tensor, sizes: Sizes) -> tirx.Buffer:
    strides = None if x.is_contiguous() else [integer(sizes.number(n)) for n in x.stride()]
    return tirx.decl_buffer(sizes.shape(x), dtype_of(x), name, strides=strides)


def _module(region: Region) -> GraphModule:
    graph = Graph()
    copies = {x: graph.placeholder(x.name) for x in region.inputs}
    for node in region.nodes:
        if node in region.writes:
            given = tuple(value_of(node).shape), *map_arg(node.args[1:3], copies.__getitem__)
            copies[node] = graph.call_function(values_and_places, given)
        else:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    for node in region.outputs:
        if (x := region.declared(node)) is not value_of(node):
            copies[node] = graph.call_function(
                aten.reshape.default, (copies[node], [-1, x.shape[1]])
            )
    graph.output([copies[x] for x in region.outputs])
    _restore_sigmoids(graph)
    return GraphModule({}, graph)


def _restore_sigmoids(graph: Graph) -> None:
    """Inductor divides by `1 + exp(-x)`, which takes an epilogue many times longer."""
    for node in [x for x in graph.nodes if x.target in (aten.div.Tensor, aten.reciprocal.default)]:
        *factors, x = node.args
        for target, rest in (aten.add.Tensor, (1,)), (aten.exp.default, ()), (aten.neg.default, ()):
            is_step = getattr(x, "target", None) is target and x.args[1:] == rest and not x.kwargs
            x = x.args[0] if is_step and value_of(x).dtype == torch.float32 else None
        if x is not None:
            with graph.inserting_before(node):
                new = graph.call_function(aten.sigmoid.default, (x,))
                new = graph.call_function(aten.mul.Tensor, (new, *factors)) if factors else new
            node.replace_all_uses_with(new)


def _decomposed(function: Callable[..., Any], region: Region) -> GraphModule:
    """The graph of a function of the region's inputs, with its results in one list."""
    examples, table = [value_of(x) for x in region.inputs], decompositions() | _OF_INDUCTOR
    with detect_fake_mode(examples), torch.no_grad():
        module = make_fx(lambda *x: tree_leaves(function(*x)), table)(*examples)
    module.graph.eliminate_dead_code()
    module.recompile()
    return module
