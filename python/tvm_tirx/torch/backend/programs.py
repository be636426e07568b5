"""Writes a region as one function of plain loops, by the conversions that `to_relax` uses."""

from collections.abc import Container, Hashable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import free_symbols
from tvm import relax, tirx

from ...compat.inductor import detect_fake_mode
from ...errors import Unsupported
from ...relax.inlining import as_one_function
from ..importing.conversions.views import copy
from ..importing.decompositions import decompositions
from ..importing.graph import GraphImporter
from ..importing.refusals import objection
from ..importing.scalars import integer
from ..importing.sizes import Sizes
from ..kernels import dtype_of
from .nodes import prims, tensors_of, value_of
from .regions import Region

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


def program_of(region: Region, known: Container[Any]) -> tirx.PrimFunc:
    """It takes the region's symbols, its tensor inputs and its outputs.

    It raises `Unsupported` for a step with no conversion, or a symbol that is not `known`.
    """
    if not tensor_inputs(region):
        raise Unsupported("it reads no tensor")
    if not all(x in known for x in symbols_of(region)):
        raise Unsupported("the graph gives one of its sizes only within a tensor")
    module, importer = _decomposed(region), GraphImporter({})
    for node in module.graph.nodes:
        if reason := objection(node, ()):
            raise Unsupported(f"{node.target}: {reason.partition('. ')[0]}")
    builder, sizes = importer.block_builder, importer.sizes
    symbols = [sizes.declare_symbol(x) for x in symbols_of(region)]
    tensors = {
        x: relax.Var("x", relax.TensorType(sizes.shape(value_of(x)), dtype_of(value_of(x))))
        for x in tensor_inputs(region)
    }
    for node, x in zip(module.graph.find_nodes(op="placeholder"), region.inputs, strict=True):
        importer.env[node] = tensors[x] if x in tensors else sizes.number(value_of(x))
    with builder.function("main", [*symbols, *tensors.values()]):
        builder.emit_func_output([copy(builder, x) for x in importer.convert(module)])
    inputs = [_buffer(f"x{n}", value_of(x), sizes) for n, x in enumerate(tensors)]
    outputs = [_buffer(f"y{n}", value_of(x), sizes) for n, x in enumerate(region.outputs)]
    return as_one_function(builder.get(), [*symbols, *inputs], outputs)


def _buffer(name: str, x: torch.Tensor, sizes: Sizes) -> tirx.Buffer:
    strides = None if x.is_contiguous() else [integer(sizes.number(n)) for n in x.stride()]
    return tirx.decl_buffer(sizes.shape(x), dtype_of(x), name, strides=strides)


def _decomposed(region: Region) -> GraphModule:
    graph = Graph()
    copies = {x: graph.placeholder(x.name) for x in region.inputs}
    for node in region.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[x] for x in region.outputs])
    examples = [value_of(x) for x in region.inputs]
    with detect_fake_mode(examples), torch.no_grad():
        module = make_fx(GraphModule({}, graph), decompositions() | _OF_INDUCTOR)(*examples)
    module.graph.eliminate_dead_code()
    return module
