"""Sorts the nodes of an ATen graph by the part that each can play in a region."""

import math
import operator
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import has_free_symbols, size_hint

from ...compat.inductor import FakeTensor, detect_fake_mode
from ...compat.pytorch import schema_of, tree_leaves
from ..kernels import define

aten, prims = torch.ops.aten, torch.ops.prims


def _left_weight_gradient(dy: Any, x: Any, weight: Any, *geometry: Any) -> torch.Tensor:
    *window, groups = geometry
    options = *window, False, [0] * len(window[0]), groups, [False, True, False]
    return torch.empty_like(weight).copy_(
        aten.convolution_backward(dy, x, weight, None, *options)[1]
    )


# Of a convolution. Where no region takes it, PyTorch computes it.
WEIGHT_GRADIENT = define(
    "weight_gradient(Tensor dy, Tensor x, Tensor weight, int[] stride, int[] padding, "
    "int[] dilation, int groups) -> Tensor",
    _left_weight_gradient,
    lambda dy, x, weight, *_: torch.empty_like(weight),
)
CONVOLUTIONS = aten.convolution, aten.convolution_backward, WEIGHT_GRADIENT.overloadpacket
PRODUCTS = aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.convolution, CONVOLUTIONS[-1]
RESHAPES = aten.view, aten.reshape, aten.squeeze, aten.unsqueeze, aten.alias
_VIEWS = aten.permute, aten.expand, aten.slice, aten.select, aten.split, aten.split_with_sizes
_CONSTANTS = aten.full, aten.scalar_tensor, prims.iota
_REDUCTIONS = aten.sum, aten.mean, aten.amax, aten.amin, aten.var, aten.var_mean
_MOVES = aten.cat, aten.constant_pad_nd, aten.slice_scatter
_UNKNOWN = 1024
_MOST_WRITTEN = 1 << 17  # elements of a write by indices, which threads store one by one


def is_call(node: Any, *packets: Any) -> bool:
    """Whether it calls an overload of one of the operators, or takes a result of such a call."""
    if isinstance(node, Node) and node.target is operator.getitem:
        node = node.args[0]
    return getattr(getattr(node, "target", None), "overloadpacket", None) in packets


def value_of(node: Any) -> Any:
    """Its example, in an ATen graph or in Dynamo's."""
    if not isinstance(node, Node):
        return node
    return node.meta["val"] if "val" in node.meta else node.meta.get("example_value")


def tensors_of(node: Node) -> list[torch.Tensor]:
    return [x for x in tree_leaves(value_of(node)) if isinstance(x, torch.Tensor)]


def are_plain(nodes: Iterable[Node]) -> bool:
    """Whether none in Dynamo's graph is a subclass, as a DTensor is, or is under `vmap`."""
    return all(type(x) is FakeTensor for node in nodes for x in tensors_of(node))


def operands_of(node: Node) -> list[Node]:
    """Its inputs, but for sizes."""
    return [x for x in node.all_input_nodes if tensors_of(x)]


def arguments_of(node: Node) -> dict[str, Any]:
    """All those of an operator's call, by their names."""
    defaults = {x.name: x.default_value for x in schema_of(node.target).arguments}
    return defaults | dict(zip(defaults, node.args, strict=False)) | node.kwargs


def typical(size: int | torch.SymInt) -> int:
    """Its value in the call that is being compiled, or a guess if it depends on data."""
    return size_hint(size, _UNKNOWN)


def memory_order(x: torch.Tensor) -> list[int]:
    """Its axes, from the one with the longest stride."""
    return sorted(range(x.ndim), key=lambda axis: -typical(x.stride(axis)))


def size_bytes(node: Node) -> int:
    return sum(typical(x.numel()) * x.element_size() for x in tensors_of(node))


def is_view(node: Node) -> bool:
    return is_call(node, *RESHAPES, *_VIEWS) and node.target is not aten.view.dtype


def is_ours(node: Node) -> bool:
    """Whether it calls an operator of ours, perhaps by way of Inductor's wrapper for updates."""
    spaces = (str(getattr(x, "namespace", "")) for x in (node.target, *node.args[:1]))
    return any(x.startswith("tvm_tirx") for x in spaces)


def is_update(node: Node) -> bool:
    """Whether it changes a tensor in place."""
    return hasattr(node.target, "overloadpacket") and schema_of(node.target).is_mutable


def is_free(node: Node) -> bool:
    """Whether each reader can work it out at no cost: a view, a constant, or a widening cast."""
    if is_call(node, prims.convert_element_type):
        old, new = value_of(node.args[0]), value_of(node)
        return old.element_size() < new.element_size()
    return is_view(node) or is_call(node, *_CONSTANTS)


def is_pointwise(node: Node) -> bool:
    is_tagged = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return is_tagged or is_call(node, prims.convert_element_type)


def is_reduction(node: Node) -> bool:
    return is_call(node, *_REDUCTIONS)


def is_fusible(node: Node) -> bool:
    """Whether it may be a step of a row kernel or of an epilogue."""
    devices = {x.device for part in (node, *node.all_input_nodes) for x in tensors_of(part)}
    is_known = is_pointwise(node) or is_reduction(node) or is_call(node, *_MOVES)
    return is_known and len(devices) == 1 and not node.is_impure()


def is_write(node: Node) -> bool:
    """Whether it puts a few elements into an input, in place of which the graph then has it."""
    if node.target is not aten.index_put.default or arguments_of(node)["accumulate"]:
        return False
    base, indices, _ = node.args[:3]
    others = set(base.users) - {node}
    is_own = base.op == "placeholder" and all(x.args == (base, node) for x in others)
    values = [value_of(x) for x in node.all_input_nodes]
    if not is_own or has_free_symbols(values) or len({x.device for x in values}) > 1:
        return False
    x, given = value_of(base), {axis: value_of(y) for axis, y in enumerate(indices) if y}
    if not (x.is_contiguous() and 0 < x.numel() < 2**31):
        return False
    if not given or any(y.dtype not in (torch.int32, torch.int64) for y in given.values()):
        return False
    places = torch.broadcast_shapes(*(y.shape for y in given.values())).numel()
    count = places * math.prod(n for axis, n in enumerate(x.shape) if axis not in given)
    # Of two values for one place, either may stay.
    is_free_to_race = places == 1 or not torch.are_deterministic_algorithms_enabled()
    return is_free_to_race and 0 < count <= _MOST_WRITTEN


def path_to(node: Node) -> list[Node]:
    """The node, and then those that it is freely made of, up to the first that is not free."""
    return [node, *path_to(x[0])] if is_free(node) and (x := operands_of(node)) else [node]


def sources_of(node: Node) -> list[Node]:
    """What it reads, directly or through free nodes."""
    return [x for x in (path_to(x)[-1] for x in operands_of(node)) if not is_free(x)]


def readers_of(node: Node) -> Iterator[Node]:
    """What reads its elements, directly or through free nodes."""
    for user in node.users:
        if is_free(user):
            yield from readers_of(user)
        elif not is_call(user, aten.sym_size, aten.sym_numel):
            yield user


def call(graph: Graph, function: Any, *args: Any, **kwargs: Any) -> Node:
    return evaluated(graph.call_function(function, args, kwargs))


def evaluated(node: Node) -> Node:
    """The node, with its example value, and with the examples whose strides Inductor must keep."""
    if "val" not in node.meta:
        args, kwargs = map_arg((node.args, node.kwargs), lambda x: value_of(evaluated(x)))
        with detect_fake_mode(tree_leaves((args, kwargs))) or nullcontext():
            node.meta |= {"val": node.target(*args, **kwargs), "eager_input_vals": (args, kwargs)}
    return node
