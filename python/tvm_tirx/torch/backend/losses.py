"""Joins a linear layer to its cross-entropy in Dynamo's graph, so that no pass keeps the logits."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true
from torch.nn import functional

from ..cross_entropy import linear_cross_entropy
from ..kernels import HALVES
from . import claims
from .nodes import are_plain, typical, value_of
from .report import Report

_LEAST_LOGITS = 1 << 25  # Fewer stay in L2, and take little memory.
_KEEPING = "float", "to", "contiguous", "view", "reshape", "flatten"  # the elements and their order


def claim_losses(module: GraphModule, report: Report) -> None:
    graph = module.graph
    for node in graph.find_nodes(op="call_function", target=functional.cross_entropy):
        bound = inspect.signature(functional.cross_entropy).bind(*node.args, **node.kwargs)
        bound.apply_defaults()
        given = bound.arguments
        path = _back_from(given["input"])
        if path[-1].target is not functional.linear or not are_plain(
            [*path[-1].all_input_nodes, *node.all_input_nodes]
        ):
            continue
        report.add("loss", [path[-1], node], reason := _objection(given, path, node))
        if reason:
            continue
        tensors = *_layer(path[-1]), given["target"]
        options = {x: given[x] for x in ("ignore_index", "reduction", "label_smoothing")}
        node.target, node.kwargs = _loss, options
        node.args = *tensors, value_of(path[-1]).dtype, value_of(node).dtype
        for x in path:
            graph.erase_node(x)


def _loss(*arguments: Any, **options: Any) -> Tensor:
    x, weight, bias, target, dtype, result_dtype = arguments
    x, weight, bias = x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    with torch.autocast(x.device.type, enabled=False):
        loss = linear_cross_entropy(x.reshape(-1, x.shape[-1]), weight, target, bias, **options)
    return loss.to(result_dtype)


def _layer(linear: Node) -> list[Any]:
    names = "input", "weight", "bias"
    given = dict(zip(names, linear.args, strict=False)) | linear.kwargs
    return list(map(given.get, names))


def _back_from(node: Node) -> list[Node]:
    is_kept = node.op == "call_method" and node.target in _KEEPING
    return [node, *_back_from(node.args[0])] if is_kept else [node]


def _objection(given: dict[str, Any], path: list[Node], loss: Node) -> str | None:
    logits, scores, target = map(value_of, (path[-1], path[0], given["target"]))
    if reason := claims.device_objection(logits.device):
        return reason
    if logits.dtype not in HALVES or value_of(loss).dtype not in (logits.dtype, torch.float32):
        return "it is not in 16 bits"
    weight, bias = map(value_of, _layer(path[-1])[1:])
    if weight.ndim != 2 or not (bias is None or bias.shape == weight.shape[:1]):
        return "its layer broadcasts"
    if has_free_unbacked_symbols(logits) or not isinstance(logits.shape[-1], int):
        return "its sizes depend on data, or its classes are dynamic"
    if typical(logits.numel()) < _LEAST_LOGITS:
        return "its logits are few"
    if any(len(x.users) > 1 for x in path):
        return "its logits are read elsewhere"
    kinds = {(value_of(x).dtype, value_of(x).device) for x in path}
    is_kept = kinds <= {(x, logits.device) for x in (logits.dtype, torch.float32)}
    is_kept = is_kept and not any(
        torch.dtype in map(type, x.args) for x in path if x.target == "view"
    )
    is_matrix = scores.ndim == 2 and statically_known_true(scores.shape[1] == logits.shape[-1])
    if not (is_kept and is_matrix) or target.is_floating_point():
        return "it does not take one class for each row of the layer"
    numbers = given["ignore_index"], given["label_smoothing"]
    others = given["weight"], given["size_average"], given["reduce"]
    if any(isinstance(x, Node) for x in numbers) or others != (None, None, None):
        return "it has weights, or options that are deprecated or dynamic"
    if _may_change_between(path[-1], loss):
        return "its layer's inputs may change before it"
    return None


def _may_change_between(linear: Node, loss: Node) -> bool:
    """Whether a step switches gradients, or reads the memory of one of the layer's tensors."""
    storages = {value_of(x).untyped_storage() for x in linear.all_input_nodes}
    node = linear
    while (node := node.next) is not loss:
        read = (x for x in map(value_of, node.all_input_nodes) if torch.is_tensor(x))
        if "grad" in str(node.target) or any(x.untyped_storage() in storages for x in read):
            return True
    return False
