"""Walks a decomposed FX graph, and emits each node's conversion."""

import operator
from collections.abc import Callable
from typing import Any

import torch
import tvm
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_symbols
from tvm import ir, relax
from tvm.relax.frontend.torch.base_fx_graph_translator import BaseFXGraphImporter

from ...compat.pytorch import schema_of
from ...errors import Unsupported
from .conversions import CONVERSIONS
from .conversions.creation import zeros
from .refusals import called, is_size, refusal
from .registry import Conversion, Result
from .scalars import DTYPES, is_zero
from .sizes import Sizes

aten = torch.ops.aten

type CustomConverters = dict[str, Callable[[Node, BaseFXGraphImporter], ir.Expr]]

# A result's type holds the first. A Relax function has dense tensors on one device.
_IMPLIED = {"dtype", "layout", "device", "pin_memory", "non_blocking", "memory_format"}
_SIZED_BY_DATA = aten.nonzero.default, aten._local_scalar_dense.default, aten.slice.Tensor


def shared(tensor: torch.Tensor) -> tvm.runtime.Tensor:
    """The tensor on the CPU, copied only if TVM cannot use its memory."""
    tensor = tensor.detach().cpu().contiguous()
    return tvm.runtime.from_dlpack(tensor.clone() if tensor.data_ptr() % 64 else tensor)


class GraphImporter(BaseFXGraphImporter):
    """Converts an FX graph. It extends TVM's importer for the helpers of custom converters."""

    def __init__(self, custom: CustomConverters) -> None:
        super().__init__()
        self.update_convert_map(custom)
        self.block_builder = relax.BlockBuilder()
        self.sizes = Sizes(self.block_builder)
        self.variants: dict[Node, Conversion] = {}  # in place of the operator's own conversion

    def create_convert_map(self) -> CustomConverters:
        return {}

    def convert(self, module: GraphModule) -> list[Any]:
        """The values of the graph's outputs. `env` holds those of its placeholders."""
        for node in module.graph.nodes:
            if node.op in ("placeholder", "get_attr"):
                value = self.env[node] if node.op == "placeholder" else getattr(module, node.target)
                self.env[node] = self._constant(value) if torch.is_tensor(value) else value
            elif node.op == "call_function":
                try:
                    self.env[node] = self._call(node)
                except Unsupported as reason:
                    raise NotImplementedError(refusal(str(reason), node)) from None
        return list(self.retrieve_args(module.graph.output_node())[0])

    def _call(self, node: Node) -> Any:
        target, example = called(node), node.meta.get("val")
        if target.__name__ in self.convert_map:
            return self._emit(self.convert_map[target.__name__](node, self))
        if is_size(node):
            return self._size(node)
        args, kwargs = self.retrieve_args(node), self._retrieve_args(dict(node.kwargs))
        if target is operator.getitem:
            return self._emit(args[0][args[1]])
        if target is torch.ops.higher_order.cond:
            return self._cond(*args)
        if target is not node.target:
            return None, self._operator(target, args[2:], kwargs, example[1])
        return self._operator(target, args, kwargs, example, self.variants.get(node))

    def _size(self, node: Node) -> Any:
        """The value of a node that computes a size.

        An offset into storage may depend on data. Our tensors have none, so checks of it just pass.
        """
        example = node.meta["val"]
        if set(free_symbols(example)) <= self.sizes.symbols:
            return self.sizes.number(example)
        if all(is_size(x) or x.target is aten._assert_scalar.default for x in node.users):
            return True
        raise Unsupported("its place in memory depends on data. Call clone() first.")

    def _operator(
        self, op: Any, args: tuple, kwargs: dict[str, Any], example: Any, convert: Any = None
    ) -> Any:
        given = dict(zip((x.name for x in schema_of(op).arguments), args, strict=False)) | kwargs
        values = [
            given.get(argument.name, argument.default_value)
            for argument in schema_of(op).arguments
            if argument.name not in _IMPLIED
        ]
        known = self.sizes.symbols
        result = self._result(example)
        is_new = self.sizes.symbols != known
        if is_new and op not in _SIZED_BY_DATA:
            raise Unsupported("its size depends on data. Bound it with torch._check.")
        parts = result if isinstance(result, list) else [result]
        if not is_new and all(isinstance(x, Result) and any(map(is_zero, x.shape)) for x in parts):
            empty = [zeros(self.block_builder, x) for x in parts]
            return empty if isinstance(result, list) else empty[0]
        return self._typed(
            (convert or CONVERSIONS[op])(self.block_builder, result, *values), result
        )

    def _result(self, example: Any) -> Any:
        if isinstance(example, list | tuple):
            return [self._result(part) for part in example]
        if isinstance(example, torch.Tensor):
            return Result(self.sizes.shape(example), DTYPES[example.dtype])
        return self.sizes.number(example)

    def _typed(self, value: Any, result: Any) -> Any:
        """Emits the value, with the shape that PyTorch gives it if Relax cannot work one out."""
        if isinstance(result, list):
            parts = self._emit(value)
            if isinstance(getattr(parts, "ty", None), relax.TensorType):  # A call's only result.
                parts = [parts]
            return [self._typed(parts[at], part) for at, part in enumerate(result)]
        value = self._emit(value)
        if isinstance(result, Result) and not isinstance(value.ty.shape, relax.ShapeExpr):
            return self.block_builder.match_cast(value, relax.TensorType(*result))
        return value

    def _constant(self, tensor: torch.Tensor) -> ir.Expr:
        """A constant, or zeros if it is empty, since the VM cannot load an empty constant."""
        if tensor.numel():
            return relax.const(shared(tensor))
        return zeros(self.block_builder, self._result(tensor))

    def _emit(self, value: Any) -> Any:
        is_step = isinstance(value, ir.Call | ir.TupleGetItem) and not ir.is_prim_expr(value)
        return self.block_builder.emit(value) if is_step else value

    def _cond(self, predicate: Any, then: GraphModule, otherwise: GraphModule, args: list) -> Any:
        def results(branch: GraphModule) -> list[Any]:
            self.env.update(zip(branch.graph.find_nodes(op="placeholder"), args, strict=True))
            return self.convert(branch)

        def body(branch: GraphModule) -> relax.SeqExpr:
            self.block_builder._begin_binding_block()
            outputs = self.block_builder.emit(relax.Tuple(results(branch)))
            return relax.SeqExpr([self.block_builder._end_block()], outputs)

        if isinstance(predicate, bool):
            return results(then if predicate else otherwise)
        if not ir.is_prim_expr(predicate):
            predicate = self._emit(relax.op.reshape(predicate, []))
        return self.block_builder.emit(relax.If(predicate, body(then), body(otherwise)))
